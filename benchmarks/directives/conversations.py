"""The MLPerf conversations as chat messages."""

from collections.abc import Callable
from typing import Any

from memplane.benchmarks.conversations import as_text, read_conversations
from memplane.benchmarks.data import MLPERF_FILE, MLPERF_SOURCE, published_file

Chat = list[dict[str, Any]]
_MESSAGE_TOKENS = 5  # A template's own, for each message.


def load() -> list[Chat]:
    conversations = read_conversations(published_file(MLPERF_FILE, MLPERF_SOURCE))
    return [list(map(as_text, each.messages)) for each in conversations]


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
