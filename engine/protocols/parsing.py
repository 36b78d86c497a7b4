"""Keeps parsers that nobody asked for from spoiling a reply. vLLM has no hook for this."""

from functools import partial
from typing import Any

from starlette.datastructures import State
from vllm.parser.abstract_parser import DelegatingParser

from memplane.engine.config import ModelConfig


def confine_parsers(model: ModelConfig, state: State) -> None:
    """`state` is that of vLLM's application, once it has started."""
    for serving in (state.openai_serving_chat, state.anthropic_serving_messages):
        serving.parser_cls = only_with_tools(serving.parser_cls)
    for serving in (state.openai_serving_responses, state.online_renderer):
        serving.parser = only_with_tools(serving.parser)
    if chosen_reasoning_parser(model, state):
        # Only /v1/completions does not say. Its grammar would wait for the end of thoughts that no template began.
        state.engine_client.generate = partial(state.engine_client.generate, reasoning_ended=True)


def chosen_reasoning_parser(model: ModelConfig, state: State) -> str:
    """Empty if there is none, or the operator named it."""
    return "" if model.names_reasoning_parser else state.args.reasoning_parser


def only_with_tools(parser: Any) -> Any:
    """vLLM's newer tool parsers read every reply, and drop what looks like a call: for Llama, any JSON in a stream."""
    if parser is None or parser.parse_delta is not DelegatingParser.parse_delta or not parser.tool_parser_cls:
        return parser

    class WithoutTools(parser):
        tool_parser_cls = None

    class WithTools(parser):
        def __new__(cls, tokenizer: Any, tools: Any = None, *args: Any, **kwargs: Any) -> Any:
            return super().__new__(cls) if tools else WithoutTools(tokenizer, tools, *args, **kwargs)

    return WithTools
