"""vLLM's own HTTP application, running without an engine: it renders prompts and replies, and replicas generate."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest, AnthropicMessagesRequest
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.outputs import RequestOutput
from vllm.renderers import renderer_from_config
from vllm.renderers.hf import HfRenderer
from vllm.sampling_params import SamplingParams
from vllm.utils.async_utils import make_async
from vllm.v1.engine.input_processor import InputProcessor

from memplane.engine.arguments import parse_arguments
from memplane.engine.channel.messages import Generation, Tokens
from memplane.engine.config import ModelConfig
from memplane.engine.protocols.token_cache import SCOPE, TokenCache
from memplane.wire.errors import ApiError

Send = Callable[[Generation], AsyncGenerator[Tokens | ApiError, None]]

# The application has other routes, which control the engine. Only these may be reached.
REQUEST_TYPES: dict[str, type[BaseModel]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": AnthropicMessagesRequest,
    "/v1/messages/count_tokens": AnthropicCountTokensRequest,
}


async def protocol_app(model: ModelConfig, send: Send) -> FastAPI:
    args = parse_arguments(model)
    engine = _RemoteEngine(AsyncEngineArgs.from_cli_args(args), send)
    app = build_app(args, ("generate",), engine.model_config)
    await init_app_state(engine, app.state, args, ("generate",))
    app.state.max_model_len = engine.model_config.max_model_len
    app.state.tokenizer = engine.renderer.tokenizer
    return app


def _cache_tokens(renderer: HfRenderer) -> None:
    """vLLM has no hook for this."""
    tokenize_whole = renderer._tokenize_text_prompt_async
    encode = make_async(TokenCache(renderer.tokenizer).encode, executor=renderer._executor)

    async def tokenize(prompt: Any, params: Any) -> Any:
        is_plain = not params.add_special_tokens and params.truncate_prompt_tokens is None
        if (scope := SCOPE.get()) is None or not is_plain or renderer._wants_offsets(prompt, params):
            return await tokenize_whole(prompt, params)
        tokens = await encode(scope, prompt["prompt"])
        return renderer._build_tokens_prompt(tokens[: params.get_encode_kwargs()["max_length"]], prompt), False

    renderer._tokenize_text_prompt_async = tokenize


class _RemoteEngine:
    """As much of EngineClient as the routes above use."""

    errored = False

    def __init__(self, args: AsyncEngineArgs, send: Send) -> None:
        self._send = send
        self.model_config = args.create_model_config()
        self.vllm_config = VllmConfig(
            model_config=self.model_config, structured_outputs_config=args.create_structured_outputs_config()
        )
        self.renderer = renderer_from_config(self.vllm_config)
        if type(self.renderer) is HfRenderer and self.renderer.tokenizer:
            _cache_tokens(self.renderer)
        self.input_processor = InputProcessor(self.vllm_config, self.renderer)

    def check_admission(self, n: int = 1, request_id: str | None = None) -> None:
        """The replica's engine checks its own queue."""

    async def add_lora(self, request: object) -> None:
        """Each replica loads the adapters as it starts."""

    async def generate(
        self, prompt: dict[str, Any], sampling_params: SamplingParams, request_id: str, **options: Any
    ) -> AsyncIterator[RequestOutput]:
        async with aclosing(self._send(Generation(prompt, sampling_params, request_id, options))) as messages:
            async for message in messages:
                if isinstance(message, ApiError):
                    if message.status == HTTPStatus.BAD_REQUEST:
                        raise VLLMValidationError(message.message, parameter=message.param)
                    raise GracefulHTTPError(message.message, HTTPStatus(message.status))
                message.output.prompt_token_ids = prompt.get("prompt_token_ids")
                yield message.output
