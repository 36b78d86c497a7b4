"""Keeps a tool parser from the replies to requests that offer no tools.

vLLM's newer parsers read every reply, and drop what looks like a call. For Llama, that is any JSON in a stream.
"""

from typing import Any

from starlette.datastructures import State
from vllm.parser.abstract_parser import DelegatingParser


def parse_calls_only_with_tools(state: State) -> None:
    """`state` is that of vLLM's application, once it has started. vLLM has no hook for this."""
    for serving in (state.openai_serving_chat, state.anthropic_serving_messages):
        serving.parser_cls = only_with_tools(serving.parser_cls)
    for serving in (state.openai_serving_responses, state.online_renderer):
        serving.parser = only_with_tools(serving.parser)


def only_with_tools(parser: Any) -> Any:
    if parser is None or parser.parse_delta is not DelegatingParser.parse_delta or not parser.tool_parser_cls:
        return parser

    class WithoutTools(parser):
        tool_parser_cls = None

    class WithTools(parser):
        def __new__(cls, tokenizer: Any, tools: Any = None, *args: Any, **kwargs: Any) -> Any:
            return super().__new__(cls) if tools else WithoutTools(tokenizer, tools, *args, **kwargs)

    return WithTools
