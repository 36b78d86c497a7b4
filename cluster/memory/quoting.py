"""Finds the capsules in a tokenised prompt, and records where their KV begins before any is computed."""

import asyncio
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sql

from memplane.engine.generation import Card, Generation
from memplane.kvpool.keys import Key, part_keys
from memplane.memory import purge_log
from memplane.memory.database import OUTAGES
from memplane.memory.prompt import Entry, quoted_entries
from memplane.memory.purge_log import Mark, Place
from memplane.memory.rows import SEAL

REMEMBERED_PROMPTS = 4096
FOLLOWING_TOKENS = 256  # What follows memory is mostly instructions, which recur with it.
WINDOW_TOKENS, OVERLAP_TOKENS = 256, 32  # The overlap is longer than any header.


class _Layout(NamedTuple):
    """Where the capsules stand in a prompt whose marks have been recorded."""

    positions: list[int]
    chunk: int
    """The one that holds the last header."""
    key: Key


class Marks:
    def __init__(self, engine: sql.Engine) -> None:
        self._engine = engine
        self._layouts: OrderedDict[tuple[object, ...], _Layout] = OrderedDict()

    async def place(
        self, entries: Sequence[Entry], tokenizer: Any, generation: Generation, card: Card, keys: Sequence[Key]
    ) -> Generation:
        """The generation to send. Where a purge could not be sure to find its KV, it leaves none."""
        if not (entries := quoted_entries(entries)) or not generation.use_cache:
            return generation
        size, tags = card.cache.chunk_tokens, [entry.tag for entry in entries]
        name = generation.prompt["cache_salt"], card.cache.root, *tags
        if (layout := self._layouts.get(name)) and keys[layout.chunk : layout.chunk + 1] == [layout.key]:
            self._layouts.move_to_end(name)
            return replace(generation, quotes=dict(zip(tags, layout.positions, strict=True)))
        positions = await asyncio.to_thread(self._record, entries, tokenizer, generation, card, keys)
        if positions is None:
            return replace(generation, use_cache=False)
        generation = replace(generation, quotes=dict(zip(tags, positions, strict=True)))
        if (chunk := max(positions) // size) >= len(keys):  # The reply will fill that chunk, so its key is unknown.
            return replace(generation, pooled_tokens=len(keys) * size)
        self._layouts[name] = _Layout(positions, chunk, keys[chunk])
        if len(self._layouts) > REMEMBERED_PROMPTS:
            self._layouts.popitem(last=False)
        return generation

    def _record(
        self, entries: Sequence[Entry], tokenizer: Any, generation: Generation, card: Card, keys: Sequence[Key]
    ) -> list[int] | None:
        if (positions := locate([entry.header for entry in entries], generation.tokens, tokenizer.decode)) is None:
            return None
        size, found = card.cache.chunk_tokens, []
        ends = [*positions[1:], positions[-1] + _count_tokens(entries[-1], tokenizer)]
        last = -2 if len(entries) > 1 and entries[-1].kind == SEAL else -1
        ends[last] += FOLLOWING_TOKENS
        for entry, position, end in zip(entries, positions, ends, strict=True):
            first = keys[position // size : position // size + 1] if card.cache.root else []
            parts = [key for part in range(card.cache.num_parts) for key in part_keys(first, part)]
            place = Place(card.cache.root, keys[: end // size], position // size)
            found.append(Mark(entry.ref, entry.tag, parts, place))
        try:
            return positions if purge_log.record(self._engine, generation.tenant, found) else None
        except OUTAGES:
            return None


def locate(headers: Sequence[str], tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> list[int] | None:
    """For each header, the token that completes it. They stand in this order. None if one is missing."""
    positions: list[int] = []
    start = 0
    for header in headers:
        while header not in decode(window := tokens[start : start + WINDOW_TOKENS]):
            if start + WINDOW_TOKENS >= len(tokens):
                return None
            start += WINDOW_TOKENS - OVERLAP_TOKENS
        start += bisect_left(range(len(window)), True, key=lambda last: header in decode(window[: last + 1]))
        positions.append(start)
    return positions


def _count_tokens(entry: Entry, tokenizer: Any) -> int:
    return len(tokenizer.encode(entry.text, add_special_tokens=False))
