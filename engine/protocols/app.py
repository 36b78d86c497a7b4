"""vLLM's own protocol code, running without an engine: it renders prompts and replies, and replicas generate.

Its routes' functions are called directly. Their decorators, its middleware and FastAPI would parse the body again,
and lie in the way of every token.
"""

import asyncio
import inspect
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any, Self

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.responses import Response, StreamingResponse
from starlette.types import Scope, Send
from vllm.config import DeviceConfig, VllmConfig
from vllm.config.utils import config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest, AnthropicMessagesRequest
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.exception_handling.handlers.validation import validation_exception_handler
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.outputs import RequestOutput
from vllm.parser.abstract_parser import DelegatingParser
from vllm.renderers import renderer_from_config
from vllm.renderers.hf import HfRenderer
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import OutputProcessor

from memplane.engine.arguments import parse_arguments
from memplane.engine.channel.codec import api_error
from memplane.engine.channel.messages import Generation
from memplane.engine.config import ModelConfig
from memplane.engine.protocols import patches
from memplane.engine.protocols.grammars import check_grammar
from memplane.engine.protocols.paths import CHAT_PATH, COMPLETIONS_PATH, COUNT_PATH, MESSAGES_PATH, RESPONSES_PATH
from memplane.engine.protocols.shortcut import BodyWriter, TextShortcut
from memplane.wire.errors import ApiError
from memplane.wire.fair_threads import FairThreads

logger = logging.getLogger(__name__)
Generate = Callable[[Generation], AsyncGenerator[RequestOutput, None]]
"""Raises ApiError."""

MAX_PROBLEMS = 2000  # Describing each takes time.
_GRAMMAR_THREADS = FairThreads("grammars", 4)  # The default ones may all be waiting for the database.
_SHORTCUT: ContextVar[TextShortcut | None] = ContextVar("shortcut")

# vLLM has other routes, which control the engine. Only these may be reached.
REQUEST_TYPES: dict[str, type[BaseModel]] = {
    CHAT_PATH: ChatCompletionRequest,
    COMPLETIONS_PATH: CompletionRequest,
    RESPONSES_PATH: ResponsesRequest,
    MESSAGES_PATH: AnthropicMessagesRequest,
    COUNT_PATH: AnthropicCountTokensRequest,
}


class Protocols:
    """Of one model."""

    def __init__(self, model: ModelConfig) -> None:
        self._args = parse_arguments(model, with_weights=False)
        self._engine = _RemoteEngine(AsyncEngineArgs.from_cli_args(self._args))
        self.app: FastAPI = build_app(self._args, ("generate",), self._engine.model_config)
        self.tokenizer = self._engine.renderer.tokenizer
        self.output_processor = OutputProcessor(
            self.tokenizer,
            collect_stats=self._args.enable_per_request_metrics,
            stream_interval=self._args.stream_interval or 1,
        )
        routes: list[Any] = [route for route in self.app.routes if getattr(route, "path", None) in REQUEST_TYPES]
        self._handlers = {route.path: inspect.unwrap(route.endpoint) for route in routes}

    @property
    def max_tokens(self) -> int:
        return self._engine.model_config.max_model_len

    def set_max_tokens(self, max_tokens: int) -> None:
        """To what the replicas hold. vLLM's routes read it anew for each request."""
        self._engine.model_config.max_model_len = max_tokens

    async def start(self, generate: Generate) -> Self:
        self._engine.send = generate
        await init_app_state(self._engine, self.app.state, self._args, ("generate",))
        patches.take_given_tokens(self.app.state.online_renderer)
        patches.omit_deferred_tools(self.app.state.online_renderer)
        patches.let_max_tokens_pass_the_context(self.app.state.anthropic_serving_messages)
        return self

    async def answer(self, scope: Scope, body: dict[str, Any], send: Send, outlet: BodyWriter | None) -> None:
        """`body` is vLLM's to change. Plain text may go to `outlet`, and not through `send`. Raises ApiError."""
        shortcut = TextShortcut(outlet) if outlet and self._is_plain_text(scope["path"], body) else None
        _SHORTCUT.set(shortcut)
        response = await self._respond(scope, body)
        task = asyncio.current_task()
        if task and task.cancelling():  # vLLM has made an error response of that.
            raise asyncio.CancelledError
        await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
        if not isinstance(response, StreamingResponse):
            return await send({"type": "http.response.body", "body": response.body})
        source: Any = response.body_iterator
        async with aclosing(source) as events:
            async for text in events:
                if event := shortcut.pass_on(text.encode()) if shortcut else text.encode():
                    await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    async def _respond(self, scope: Scope, body: dict[str, Any]) -> Response:
        path = scope["path"]
        http = Request({"type": "http", "path": path, "headers": scope["headers"], "app": self.app, "state": {}})
        try:
            try:
                request = REQUEST_TYPES[path].model_validate(body)
            except ValidationError as error:
                if error.error_count() > MAX_PROBLEMS:
                    raise ApiError(
                        400, "Very many of the body's values are of the wrong kind. See /openapi.json."
                    ) from None
                problems = [{**each, "loc": ("body", *each["loc"])} for each in error.errors(include_url=False)]
                return await validation_exception_handler(http, RequestValidationError(problems))
            return await self._handlers[path](request, http)
        except Exception as error:
            refusal = api_error(error)
            if refusal.status == HTTPStatus.INTERNAL_SERVER_ERROR:
                logger.exception("A model request failed.")
            raise refusal from None

    def _is_plain_text(self, path: str, body: dict[str, Any]) -> bool:
        """Whether it is a stream of one prompt, each of whose tokens vLLM would only pass on."""
        if not body.get("stream") or (self._args.stream_interval or 1) > 1 or self._args.sse_keep_alive_interval:
            return False
        if body.get("return_token_ids"):  # One token can give two texts, and its id would then pass for the template's.
            return False
        if path == COMPLETIONS_PATH:
            prompt = body.get("prompt")
            is_one = isinstance(prompt, str) or (isinstance(prompt, list) and prompt[:1] and type(prompt[0]) is int)
            return bool(is_one) and not body.get("prompt_embeds")
        if self.app.state.openai_serving_responses.use_harmony:
            return False
        parser = self.app.state.openai_serving_chat.parser_cls
        if parser is None:
            return True
        # With no tools, OpenAI's protocols choose none, and then a tool parser of the usual kind is not consulted.
        is_usual = parser.parse_delta is DelegatingParser.parse_delta and parser.reasoning_parser_cls is None
        is_passive = is_usual and not parser.tool_parser_cls.engine_based_streaming
        return is_passive and path != MESSAGES_PATH and not body.get("tools") and "tool_choice" not in body


@config(config=ConfigDict(arbitrary_types_allowed=True))
class _RenderingConfig(VllmConfig):
    """Whether a model can run is for its replicas to say, which may have other hardware."""

    def __post_init__(self) -> None:
        self.try_verify_and_update_config()  # A model's own defaults, such as its reasoning parser.


class _RemoteEngine:
    """As much of EngineClient as the routes above use."""

    errored = False
    send: Generate

    def __init__(self, args: AsyncEngineArgs) -> None:
        args.enable_sleep_mode = args.enable_cumem_allocator = (
            False  # A model's config checks these against the device.
        )
        self.model_config = args.create_model_config()
        self.vllm_config = _RenderingConfig(
            model_config=self.model_config,
            device_config=DeviceConfig(device="cpu"),
            structured_outputs_config=args.create_structured_outputs_config(),
        )
        self.renderer = renderer_from_config(self.vllm_config)
        patches.share_threads(self.renderer)
        if type(self.renderer) is HfRenderer and self.renderer.tokenizer:
            patches.cache_tokens(self.renderer)
        self.input_processor = InputProcessor(self.vllm_config, self.renderer)

    def check_admission(self, n: int = 1, request_id: str | None = None) -> None:
        """The replica's engine checks its own queue."""

    async def add_lora(self, request: object) -> None:
        """Each replica loads the adapters as it starts."""

    async def generate(
        self, prompt: dict[str, Any], sampling_params: SamplingParams, request_id: str, **arguments: Any
    ) -> AsyncIterator[RequestOutput]:
        params = sampling_params
        if params.extra_args:  # A session gives vLLM its tokens there.
            params.extra_args.pop("kv_transfer_params", None)
        is_simple = params.n == 1 and not params.stop and params.logprobs is None and not params.stream_interval
        shortcut = _SHORTCUT.get() if is_simple else None
        try:
            if params.structured_outputs:
                loop = asyncio.get_running_loop()
                await loop.run_in_executor(_GRAMMAR_THREADS, check_grammar, params.structured_outputs)
            async with aclosing(self.send(Generation(prompt, params, arguments, shortcut=shortcut))) as outputs:
                async for output in outputs:
                    if not shortcut:
                        yield output
                        continue
                    for each in filter(None, (shortcut.missed_before(output), output)):
                        yield each
                        shortcut.note_done(each)
        except ApiError as error:
            if error.status == HTTPStatus.BAD_REQUEST:
                raise VLLMValidationError(error.message, parameter=error.param) from None
            raise GracefulHTTPError(error.message, HTTPStatus(error.status)) from None
