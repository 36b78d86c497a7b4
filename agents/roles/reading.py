"""Cuts a tool's result into parts that fit the agents' context. The worker has no tokenizer, so it errs high."""

import re
from collections.abc import Iterable

UNKNOWN_CONTEXT_TOKENS = 4096
LEAST_PART_TOKENS = 256
_TOKEN = r"\s*+(?:[A-Za-z]{1,4}+|\S)"


def count_tokens(texts: Iterable[str]) -> int:
    return sum(len(re.findall(_TOKEN, text.rstrip())) for text in texts)


def parts_that_fit(text: str, free_tokens: int) -> list[str]:
    """Each takes at most half of what is free, which leaves the rest for later results."""
    return re.findall(rf"(?:{_TOKEN}){{1,{max(free_tokens // 2, LEAST_PART_TOKENS)}}}+", text.strip())
