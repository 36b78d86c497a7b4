"""The MLPerf conversations as chat messages."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from memplane.benchmarks.data import MLPERF_FILE, MLPERF_SOURCE, BenchmarkError, published_file

Chat = list[dict[str, Any]]
_MESSAGE_TOKENS = 5  # A template's own, for each message.


def load() -> list[Chat]:
    """A reply's reasoning and its calls become its text, since a small model's template shows neither."""
    chats: dict[str, Chat] = defaultdict(list)
    path = published_file(MLPERF_FILE, MLPERF_SOURCE)
    try:
        for row in map(json.loads, filter(str.strip, path.read_text("utf-8-sig").split("\n"))):
            chat = chats[row["conversation_id"]]
            chat += [{"role": "system", "content": row["system"]}] if row.get("system") else []
            if row["role"] == "tool":
                chat += [{"role": "tool", **result} for result in row["tool_results"]]
            else:
                calls = [call["function"]["arguments"] for call in row.get("tool_calls") or ()]
                parts = filter(None, [row.get("reasoning_content"), row.get("content"), *calls])
                chat.append({"role": row["role"], "content": "\n".join(parts)})
    except (ValueError, KeyError, TypeError):
        raise BenchmarkError(f"{path} is not in MLPerf's format. Fetch it again from {MLPERF_SOURCE}.") from None
    return list(chats.values())


def count_tokens(chat: Chat, count: Callable[[str], int]) -> int:
    return sum(count(message["content"]) + _MESSAGE_TOKENS for message in chat)


def opening(chat: Chat, num_tokens: int, count: Callable[[str], int]) -> Chat:
    """About that many tokens. The task and each result are cut short, so that an edit can come early."""
    messages: Chat = []
    for message in chat:
        if (room := num_tokens - count_tokens(messages, count)) < 50 and messages[-1]["role"] == "tool":
            break
        messages.append(message | {"content": message["content"][: min(1000, max(3 * room, 100))]})
    return messages
