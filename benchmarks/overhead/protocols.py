"""The four protocols: how each asks for tokens, and how its reply says that they were all generated."""

from collections.abc import Callable
from typing import Any, NamedTuple

from memplane.benchmarks.conversations import Message

Json = dict[str, Any]


class Protocol(NamedTuple):
    name: str
    path: str
    fields: Callable[[list[Message], int], Json]
    """Of a request for these messages and at most this many tokens."""
    num_generated: Callable[[Json, int], int | None]
    """Given a whole reply or an event, and the tokens asked for. None unless it ends a reply that succeeded."""


def _chat_fields(messages: list[Message], max_tokens: int) -> Json:
    return {"messages": messages, "max_tokens": max_tokens, "ignore_eos": True}


def _completions_fields(messages: list[Message], max_tokens: int) -> Json:
    return {"prompt": "\n".join(each["content"] for each in messages), "max_tokens": max_tokens, "ignore_eos": True}


def _responses_fields(messages: list[Message], max_tokens: int) -> Json:
    return {"input": messages, "max_output_tokens": max_tokens, "ignore_eos": True}


def _unstored_fields(messages: list[Message], max_tokens: int) -> Json:
    return _responses_fields(messages, max_tokens) | {"store": False}


def _messages_fields(messages: list[Message], max_tokens: int) -> Json:
    return {"messages": messages, "max_tokens": max_tokens}  # vLLM has no `ignore_eos` here, so a reply may be shorter.


def _choices_generated(reply: Json, max_tokens: int) -> int | None:
    if not any(choice.get("finish_reason") == "length" for choice in reply.get("choices", ())):
        return None
    usage = reply.get("usage")  # A stream has none unless it is asked for.
    return usage["completion_tokens"] if usage else max_tokens


def _responses_generated(reply: Json, max_tokens: int) -> int | None:
    response = reply.get("response", reply)
    return response["usage"]["output_tokens"] if response.get("status") in ("completed", "incomplete") else None


def _messages_generated(reply: Json, max_tokens: int) -> int | None:
    return reply["usage"]["output_tokens"] if reply.get("delta", reply).get("stop_reason") else None


CHAT = Protocol("chat", "/v1/chat/completions", _chat_fields, _choices_generated)
PROTOCOLS = (
    CHAT,
    Protocol("completions", "/v1/completions", _completions_fields, _choices_generated),
    Protocol("responses", "/v1/responses", _responses_fields, _responses_generated),
    Protocol("unstored_responses", "/v1/responses", _unstored_fields, _responses_generated),
    Protocol("messages", "/v1/messages", _messages_fields, _messages_generated),
)
