"""Finds the capsules in a tokenised prompt, and records where their KV begins before any is computed."""

import asyncio
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sql

from memplane.engine.channel.messages import Generation, ReplicaInfo
from memplane.engine.reuse import CacheShape
from memplane.kvpool.index.keys import Key, part_keys
from memplane.memory import purge_log
from memplane.memory.prompt import Entry, quoted_entries
from memplane.memory.purge_log import Mark, Place
from memplane.memory.rows import SEAL
from memplane.storage.database import OUTAGES

REMEMBERED_PROMPTS = 4096
FOLLOWING_TOKENS = 256  # What follows memory is mostly instructions, which recur with it.
WINDOW_TOKENS = 256
OVERLAP_TOKENS = 32  # Longer than any header.


class _Layout(NamedTuple):
    """Where the capsules stand in a prompt whose marks have been recorded."""

    positions: list[int]
    stem: tuple[object, ...]
    """The prompt as far as the last header."""
    keys: Sequence[Key]
    """Of the chunk that holds that header, if the prompt fills it."""


class CapsuleLocator:
    def __init__(self, engine: sql.Engine) -> None:
        self._engine = engine
        self._layouts: OrderedDict[tuple[object, ...], _Layout] = OrderedDict()

    async def place(
        self, entries: Sequence[Entry], tokenizer: Any, generation: Generation, info: ReplicaInfo, keys: Sequence[Key]
    ) -> Generation:
        """The generation to send. Where a purge could not be sure to find its KV, it leaves none."""
        if not (entries := quoted_entries(entries)) or not generation.options.use_cache:
            return generation
        cache = info.cache
        tags = [entry.tag for entry in entries]
        name = generation.prompt["cache_salt"], info.cache.root, *tags
        layout = self._layouts.get(name)
        if layout and layout.stem == (seen := _layout_of(layout.positions, generation, keys, cache)).stem:
            # What follows memory often shares the last header's chunk. Then only that chunk's key is new.
            is_known = seen.keys in ([], layout.keys)
            is_marked = is_known or await asyncio.to_thread(self._record_last, entries, seen, generation, info)
            positions = layout.positions if is_marked else None
        else:
            positions = await asyncio.to_thread(self._record, entries, tokenizer, generation, info, keys)
        if positions is None:
            return generation.with_options(use_cache=False)
        self._layouts[name] = layout = _layout_of(positions, generation, keys, cache)
        self._layouts.move_to_end(name)
        if len(self._layouts) > REMEMBERED_PROMPTS:
            self._layouts.popitem(last=False)
        generation = generation.with_options(quotes=dict(zip(tags, positions, strict=True)))
        # If the reply will fill that chunk, its key is unknown.
        return generation if layout.keys else generation.with_options(pooled_tokens=len(generation.tokens))

    def _record_last(
        self, entries: Sequence[Entry], layout: _Layout, generation: Generation, info: ReplicaInfo
    ) -> bool:
        chunks = list(map(info.cache.chunk_of, layout.positions))
        parts = _parts(layout.keys, info)
        last = [each for each, chunk in zip(entries, chunks, strict=True) if chunk == chunks[-1]]
        return self._write(
            generation.options.tenant, [Mark(each.ref, each.tag, parts, Place("", [], 0)) for each in last]
        )

    def _record(
        self, entries: Sequence[Entry], tokenizer: Any, generation: Generation, info: ReplicaInfo, keys: Sequence[Key]
    ) -> list[int] | None:
        if (positions := locate([entry.header for entry in entries], generation.tokens, tokenizer.decode)) is None:
            return None
        chunk_of = info.cache.chunk_of
        found = []
        ends = [*positions[1:], positions[-1] + _count_tokens(entries[-1], tokenizer)]
        last = -2 if len(entries) > 1 and entries[-1].kind == SEAL else -1
        ends[last] += FOLLOWING_TOKENS
        for entry, position, end in zip(entries, positions, ends, strict=True):
            place = Place(info.cache.root, keys[: chunk_of(end)], chunk := chunk_of(position))
            found.append(Mark(entry.ref, entry.tag, _parts(keys[chunk : chunk + 1], info), place))
        return positions if self._write(generation.options.tenant, found) else None

    def _write(self, tenant: str, marks: Sequence[Mark]) -> bool:
        try:
            return purge_log.record(self._engine, tenant, marks)
        except OUTAGES:
            return False


def _layout_of(positions: list[int], generation: Generation, keys: Sequence[Key], cache: CacheShape) -> _Layout:
    chunk = cache.chunk_of(positions[-1])
    stem = *keys[:chunk][-1:], *generation.tokens[chunk * cache.chunk_tokens : positions[-1] + 1]
    return _Layout(positions, stem, list(keys[chunk : chunk + 1]))


def _parts(keys: Sequence[Key], info: ReplicaInfo) -> list[Key]:
    return [key for part in range(info.cache.num_parts) for key in part_keys(keys, part)] if info.cache.root else []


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
