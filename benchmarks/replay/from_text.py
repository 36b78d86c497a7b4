"""Turns conversations into sessions, and shortens them if they would not fit the model."""

import json
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from memplane.benchmarks.conversations import Conversation, Message, as_text
from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.replay.workload import Session, Step, Workload

Count = Callable[[str], int]
MAX_OUTPUT_TOKENS = 1024  # MLPerf's.
MESSAGE_TOKENS = 6  # What a chat template adds to each message.
TEMPLATE_TOKENS = 48  # And to the whole.
REPLY_S = 5.0  # In the timetable of an open loop. Conversations record only the tools' time.
_UNRECORDED_REPLY_TOKENS = 128


class Opening(NamedTuple):
    whole: list[Message]
    end: int

    def messages(self) -> list[Message]:
        return self.whole[: self.end]


def sessions_of(conversations: list[Conversation], context: int | None, count: Count) -> Workload:
    """Every prompt holds the recorded replies, whatever the model says."""
    texts = [list(map(as_text, each.messages)) for each in conversations]
    whole = (
        _size(text, count) + count(json.dumps(each.tools)) for each, text in zip(conversations, texts, strict=True)
    )
    if context is None or max(whole) + MAX_OUTPUT_TOKENS <= context:
        sessions = [
            Session(each.name, list(_steps(each, each.messages, text, None)), each.tools)
            for each, text in zip(conversations, texts, strict=True)
        ]
        scale = 1.0
    else:
        scale, texts = _fit(texts, context, count)
        sessions = [
            Session(each.name, list(_steps(each, text, text, count)))
            for each, text in zip(conversations, texts, strict=True)
        ]
    if not (sessions := [each for each in sessions if each.steps]):
        raise BenchmarkError("No conversation has a message for the model to answer. Give each a user's message.")
    return Workload(sessions, scale)


def _size(messages: list[Message], count: Count) -> int:
    unrecorded = _UNRECORDED_REPLY_TOKENS * (messages[-1]["role"] != "assistant")
    return TEMPLATE_TOKENS + unrecorded + sum(count(each["content"]) + MESSAGE_TOKENS for each in messages)


def _fit(texts: list[list[Message]], context: int, count: Count) -> tuple[float, list[list[Message]]]:
    """Every message of every conversation keeps the same share of its text."""
    scale = 1.0
    cut = texts
    for _ in range(12):
        if not (over := [(size, _size(each, lambda _: 0)) for each in cut if (size := _size(each, count)) > context]):
            return scale, cut
        if (scale := scale * min(0.98 * (context - bare) / max(size - bare, 1) for size, bare in over)) <= 0:
            break
        cut = [
            [each | {"content": each["content"][: math.ceil(scale * len(each["content"]))]} for each in text]
            for text in texts
        ]
    raise BenchmarkError(
        f"A conversation has too many messages for a context of {context} tokens. Use a model with a longer one."
    )


def _steps(
    conversation: Conversation, sent: list[Message], texts: list[Message], count: Count | None
) -> Iterator[Step]:
    """With `count`, each reply is as long as the recorded one."""
    start = 0
    at_s = 0.0
    number = 0
    is_asked = False
    for end in range(1, len(sent) + 1):
        reply = sent[end] if end < len(sent) else None
        is_asked = is_asked or sent[end - 1]["role"] in ("user", "tool")
        if not is_asked or (reply and reply["role"] != "assistant"):
            continue
        delay_s = sum(conversation.delays_s.get(index, 0) for index in range(start, end))
        sizes = [(each["role"], len(each["content"])) for each in texts[start:end]]
        tool_share = sum(size for role, size in sizes if role == "tool") / max(sum(size for _, size in sizes), 1)
        length = (max(count(reply["content"]), 1) if reply else _UNRECORDED_REPLY_TOKENS) if count else None
        calls = reply.get("tool_calls") if reply else None
        yield Step(number, Opening(sent, end), at_s := at_s + delay_s, delay_s, length, tool_share, calls)
        start = end
        at_s = at_s + REPLY_S
        number = number + 1
        is_asked = False
