"""Changes to vLLM's protocol objects, for which it has no hooks."""

from dataclasses import replace
from typing import Any

from vllm.inputs import tokens_input
from vllm.renderers.hf import HfRenderer
from vllm.renderers.online_renderer import ResponsesRenderResult
from vllm.utils.async_utils import make_async

from memplane.engine.protocols.token_cache import SCOPE, TokenCache
from memplane.wire.fair_threads import FairThreads

OMIT_DEFERRED = "omit_deferred_tools"  # Among `chat_template_kwargs`.
SHORT_PROMPT_CHARS = 1024  # It takes less to tokenise than to hand to a thread.


def let_max_tokens_pass_the_context(serving: Any) -> None:
    """Of /v1/messages. As at Anthropic, the reply ends where the context does. Claude Code always asks for 128,000."""
    render = serving.render_chat_request

    async def render_chat_request(request: Any, tok_params: Any = None, **options: Any) -> Any:
        if tok_params is None and request.max_completion_tokens:
            shortest = request.model_copy(update={"max_completion_tokens": 1})
            tok_params = shortest.build_tok_params(serving.model_config)
        return await render(request, tok_params, **options)

    serving.render_chat_request = render_chat_request


def omit_deferred_tools(renderer: Any) -> None:
    """From the template's list, in a request that asks for it. The parser and the grammar still know them."""
    preprocess = renderer.preprocess_chat

    async def preprocess_chat(request: Any, *arguments: Any, tool_dicts: Any = None, **options: Any) -> Any:
        if tool_dicts and (request.chat_template_kwargs or {}).get(OMIT_DEFERRED):
            tool_dicts = [tool for tool in tool_dicts if not tool["function"].get("defer_loading")]
        return await preprocess(request, *arguments, tool_dicts=tool_dicts, **options)

    renderer.preprocess_chat = preprocess_chat


def take_given_tokens(renderer: Any) -> None:
    """A session gives vLLM its tokens. For gpt-oss, the Responses API would render the new items in their place."""
    render = renderer.render_responses

    async def render_responses(request: Any, **options: Any) -> Any:
        tokens = (request.kv_transfer_params or {}).get("prompt_token_ids")
        if not tokens:
            return await render(request, **options)
        request.input = ""
        result = await render(request, **options)
        if isinstance(result, ResponsesRenderResult):
            return replace(result, engine_input=tokens_input(tokens, cache_salt=request.cache_salt))
        return result

    renderer.render_responses = render_responses


def share_threads(renderer: Any) -> None:
    """vLLM renders and tokenises in one queue, and makes its threads anew after a template that never ends."""

    def renew() -> None:
        renderer._executor._inner = FairThreads("prompts", renderer.model_config.renderer_num_workers)

    renderer._executor.replace_inner = renew
    renew()


def cache_tokens(renderer: HfRenderer) -> None:
    tokenize_whole = renderer._tokenize_text_prompt_async
    encode = TokenCache(renderer.tokenizer).encode
    encode_on_thread = make_async(encode, executor=renderer._executor)

    async def tokenize(prompt: Any, params: Any) -> Any:
        is_plain = not params.add_special_tokens and params.truncate_prompt_tokens is None
        if (scope := SCOPE.get()) is None or not is_plain or renderer._wants_offsets(prompt, params):
            return await tokenize_whole(prompt, params)
        text = prompt["prompt"]
        tokens = encode(scope, text) if len(text) < SHORT_PROMPT_CHARS else await encode_on_thread(scope, text)
        most = params.get_encode_kwargs()["max_length"]
        if most is not None and len(tokens) > most:
            tokens = tokens[:most]
        # vLLM would copy the list, and so lose its array.
        return renderer._build_tokens_prompt((), prompt) | {"prompt_token_ids": tokens}, False

    renderer._tokenize_text_prompt_async = tokenize
