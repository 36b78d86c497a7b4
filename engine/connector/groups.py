"""How the groups of vLLM's cache are cut into slices, and which slices make up a chunk.

    kind     keeps                 so the pool stores
    full     every token           every chunk of the prompt
    window   the last tokens       those before each checkpoint
    state    one recurrent state   that at each checkpoint

A slice is a whole block, but for a model with recurrent layers. There a block is as large as a state, which may be a
thousand tokens' KV, and a hit must be able to end inside it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

MIN_CHUNK_BYTES = 1 << 20
SLICE_TOKENS = 16  # No attention kernel has smaller blocks.
EMPTY_CHUNK_TOKENS = 256  # With no full attention, the prompt's chunks hold nothing. They only lead to checkpoints.
RUN_ALIGNMENT = 16
EMPTY = -1
"""In place of a slice: it is stored as zeros."""

_DTYPES_IN_ROWS = {"auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"}
"""Each token's bytes lie where the tensor's shape says. Others, such as nvfp4, keep a block's scales apart."""

Tables = Sequence[Sequence[int]]
"""A request's block ids, for each group."""


class GroupKind(StrEnum):
    FULL = "full"
    WINDOW = "window"
    STATE = "state"


_KINDS = {
    FullAttentionManager: GroupKind.FULL,
    SlidingWindowManager: GroupKind.WINDOW,
    ChunkedLocalAttentionManager: GroupKind.WINDOW,
    MambaManager: GroupKind.STATE,
}


class CacheGroup(NamedTuple):
    kind: GroupKind
    block_tokens: int
    num_slices: int
    """In a block."""
    window: str
    """Its manager's settings, as text."""

    @property
    def slice_tokens(self) -> int:
        return self.block_tokens // self.num_slices


@dataclass(frozen=True)
class CacheGeometry:
    groups: tuple[CacheGroup, ...]
    chunk_tokens: int
    slices_per_chunk: int

    @cached_property
    def is_plain(self) -> bool:
        """One group of full attention. A slice's number is then its block's id."""
        return [group.kind for group in self.groups] == [GroupKind.FULL]

    @cached_property
    def has_checkpoints(self) -> bool:
        return any(group.kind != GroupKind.FULL for group in self.groups)

    def number(self, group: int, block_id: int, place: int) -> int:
        return (block_id * self.groups[group].num_slices + place) * len(self.groups) + group

    def block_of(self, number: int) -> int:
        rest, group = divmod(number, len(self.groups))
        return rest // self.groups[group].num_slices

    def slices(self, group: int, table: Sequence[int], tokens: range, first_wanted: int = 0) -> list[int]:
        """Those that hold these tokens, in a group of attention layers. Any before `first_wanted` is EMPTY."""
        size = self.groups[group].slice_tokens
        count = self.groups[group].num_slices
        return [
            self.number(group, table[index // count], index % count) if index * size >= first_wanted else EMPTY
            for index in range(tokens.start // size, tokens.stop // size)
        ]

    def chunk_slices(self, tables: Tables, chunks: range, first_wanted: int = 0) -> list[int]:
        """Of these chunks of the prompt, in order."""
        size = self.chunk_tokens
        found = []
        full = [index for index, group in enumerate(self.groups) if group.kind == GroupKind.FULL]
        if self.is_plain and not first_wanted:
            return list(tables[0][chunks.start * self.slices_per_chunk : chunks.stop * self.slices_per_chunk])
        for start in range(chunks.start * size, chunks.stop * size, size):
            for index in full:
                found += self.slices(index, tables[index], range(start, start + size), first_wanted)
        return found if full else [EMPTY] * (len(chunks) * self.slices_per_chunk)


def why_not_carried(config: VllmConfig, cache: KVCacheConfig) -> str | None:
    for group in cache.kv_cache_groups:
        if group.manager_cls not in _KINDS or not group.prefix_cacheable:
            return f"its cache has a group of a kind that the pool does not know ({group.manager_cls.__name__})"
    kinds = {_KINDS[group.manager_cls] for group in cache.kv_cache_groups}
    if kinds <= {GroupKind.STATE}:
        return "it has no attention layer"
    if GroupKind.STATE in kinds and not config.cache_config.enable_prefix_caching:
        return "its recurrent layers need enable_prefix_caching"
    if GroupKind.STATE in kinds and (dtype := config.cache_config.cache_dtype) not in _DTYPES_IN_ROWS:
        return f"a hit beside recurrent layers may end inside a block, and a block of {dtype} cannot be cut by tokens"
    if config.cache_config.use_replayssm:
        return "use_replayssm keeps part of each recurrent state outside the cache"
    return None


def cut_groups(cache: KVCacheConfig) -> tuple[CacheGroup, ...]:
    has_states = any(_KINDS[group.manager_cls] == GroupKind.STATE for group in cache.kv_cache_groups)
    return tuple(_cut(group, has_states) for group in cache.kv_cache_groups)


def fit_chunks(groups: tuple[CacheGroup, ...], slice_bytes: int) -> CacheGeometry:
    """A chunk is of the fewest tokens that make MIN_CHUNK_BYTES, and that end a slice in every group."""
    step = math.lcm(*(group.slice_tokens for group in groups if group.kind != GroupKind.STATE))
    least_slices = -(-MIN_CHUNK_BYTES // slice_bytes)
    if step_slices := sum(step // group.slice_tokens for group in groups if group.kind == GroupKind.FULL):
        num_steps = -(-least_slices // step_slices)
        return CacheGeometry(groups, num_steps * step, num_steps * step_slices)
    return CacheGeometry(groups, -(-EMPTY_CHUNK_TOKENS // step) * step, least_slices)


def _cut(group: KVCacheGroup, has_states: bool) -> CacheGroup:
    kind = _KINDS[group.manager_cls]
    num_slices = group.block_size // math.gcd(group.block_size, SLICE_TOKENS) if has_states else 1
    if (
        kind == GroupKind.STATE
    ):  # vLLM pads a state to the size of a block of attention, so their slices are as large too.
        num_units = group.distinct_specs[0].page_size_bytes // RUN_ALIGNMENT
        num_slices = next(count for count in range(min(num_slices, num_units), num_units + 1) if num_units % count == 0)
    return CacheGroup(
        kind, group.block_size, num_slices, repr(group.manager_config.params) if kind == GroupKind.WINDOW else ""
    )
