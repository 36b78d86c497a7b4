"""Gated decode attention on a CPU, read from the blocks where they lie. `decode_attention.py` has the reference.

An item is one split of one KV head's tokens, with all the query heads that share it, so each key leaves memory once. A
second kernel merges the splits. They have a fixed length, so a result depends on neither the batch nor the threads.
"""

import functools
import math
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from memplane.kernels.decode_attention import AttentionGate, Batch, Scales
from memplane.kernels.launch_numba import arguments, integer, kernel, launch, place, prefetch, scratch, set_integer
from memplane.kernels.vectors_numba import dtype_name, exp2, filled, largest, load, maximum, store, total

_SPLIT_TOKENS = 512
_TILE_TOKENS = 32
_SCORES_BYTES = 4 * _TILE_TOKENS
_PLACES_BYTES = 8 * _TILE_TOKENS
_SMALL_BYTES = 1 << 18


def decode_attention(
    query_TQD: Tensor,
    cache_PHNC: Tensor,
    batch: Batch,
    gate: AttentionGate,
    scales: Scales,
    out_TQD: Tensor,
    only_local: bool,
) -> None:
    """The batch is in int32. A CPU has no FP8 cache, and so no scales for one."""
    _, num_heads, size = query_TQD.shape
    _, num_kv_heads, block_tokens, _ = cache_PHNC.shape
    lengths = batch.lengths_R.tolist()
    key_bytes = size * cache_PHNC.element_size()
    if len(lengths) > len(gate.is_local_R) or query_TQD.dtype != cache_PHNC.dtype:
        raise ValueError("Every request needs a gate, and the cache must have the queries' dtype.")
    num_splits = -(-max(lengths) // _SPLIT_TOKENS)
    split, merge = _compiled(dtype_name(cache_PHNC), size, key_bytes)
    # For each split of each query head: its weighted sum of values, its largest score, and its sum of weights.
    parts = torch.empty(len(lengths) * num_splits * num_heads * (size + 2), dtype=torch.float32)
    recalled = (0, 0) if gate.recalled_RM is None else place(gate.recalled_RM)
    common = (
        batch.starts_R1.data_ptr(), batch.lengths_R.data_ptr(), gate.is_local_R.data_ptr(), gate.window, gate.sinks,
        only_local, *recalled, parts.data_ptr(), num_splits, num_heads,
    )  # fmt: skip
    scale_bits = int(np.float64(scales.scores * math.log2(math.e)).view(np.int64))
    launch(
        split, len(lengths) * num_splits * num_kv_heads, *common, *place(query_TQD), *place(cache_PHNC),
        *place(batch.blocks_RB), block_tokens, num_kv_heads, scale_bits,
        is_small=sum(lengths) * num_kv_heads * 2 * key_bytes < _SMALL_BYTES,
    )  # fmt: skip
    launch(merge, len(lengths), *common, *place(out_TQD), is_small=True)


@numba.njit(inline="always")
def _extent(job: Any, request: int) -> tuple[int, int, int, int]:
    """The request's row of queries, and how many tokens it sees, recalls after the sinks, and skips after those."""
    starts, lengths, gates, window, sinks, only_local, recalled, recalled_row = arguments(job, 0, 8)
    row = integer(starts, request, 32)
    length = integer(lengths, request, 32)
    is_local = integer(gates, request, 8)
    num_recalled = integer(recalled + request * recalled_row, 0, 32) if is_local != 0 and recalled != 0 else 0
    skipped = max(length - window - sinks, 0) - num_recalled if is_local else 0
    is_ours = integer(starts, request + 1, 32) == row + 1 and (is_local != 0 or only_local == 0)
    return row, length - skipped if is_ours else 0, num_recalled, skipped


@numba.njit(inline="always")
def _find_tile(job: Any, request: int, head: int, first: int, end: int, places: int) -> int:
    """Note in `places` the addresses of the tokens that it sees from its `first` on. Returns how many."""
    sinks, _, recalled, recalled_row = arguments(job, 4, 8)
    cache, block_stride, head_stride, token_stride, blocks, blocks_row, block_tokens = arguments(job, 14, 21)
    _, _, num_recalled, skipped = _extent(job, request)
    count = max(min(end - first, _TILE_TOKENS), 0)
    for index in range(count):
        token = first + index
        if token >= sinks + num_recalled:
            token += skipped
        elif token >= sinks:
            token = integer(recalled + request * recalled_row, 1 + token - sinks, 32)
        number, offset = divmod(token, block_tokens)
        block = integer(blocks + request * blocks_row, number, 32)
        set_integer(places, index, cache + block * block_stride + head * head_stride + offset * token_stride)
    return count


@functools.cache
def _compiled(dtype: str, size: int, key_bytes: int) -> tuple[Any, Any]:
    part_bytes = 4 * (size + 2)
    sum_bytes = 4 * size

    @kernel
    def split(job: Any, item: int) -> None:
        parts, num_splits, num_heads, query, query_row, query_head = arguments(job, 8, 14)
        num_kv_heads, scale_bits = arguments(job, 21, 23)
        group = num_heads // num_kv_heads
        scale = np.int64(scale_bits).view(np.float64)
        row_of_parts, head = divmod(item, num_kv_heads)
        request, number = divmod(row_of_parts, num_splits)
        row, seen, _, _ = _extent(job, request)
        first = number * _SPLIT_TOKENS
        end = min((number + 1) * _SPLIT_TOKENS, seen)
        if first >= end:
            return
        parts += (row_of_parts * num_heads + head * group) * part_bytes
        query += row * query_row + head * group * query_head
        for part in range(parts, parts + group * part_bytes, part_bytes):
            store(part, "float32", filled(0.0, size))
            store(part + sum_bytes, "float32", filled(-np.inf, 1))
            store(part + sum_bytes + 4, "float32", filled(0.0, 1))
        scores = scratch(_SCORES_BYTES)
        places = scratch(_PLACES_BYTES)
        next_places = scratch(_PLACES_BYTES)
        count = _find_tile(job, request, head, first, end, places)
        while count:
            first += count
            next_count = _find_tile(job, request, head, first, end, next_places)
            for each in range(group):
                part = parts + each * part_bytes
                asking = load(query + each * query_head, dtype, size)
                # Each query head fetches its share of the next tile, so that memory is never idle.
                ahead = range(each * next_count // group, (each + 1) * next_count // group)
                for token in ahead:
                    prefetch(integer(next_places, token, 64), key_bytes)
                store(scores, "float32", filled(-np.inf, _TILE_TOKENS))
                for token in range(count):
                    keys = load(integer(places, token, 64), dtype, size)
                    store(scores + 4 * token, "float32", total(asking * keys) * scale)
                for token in ahead:
                    prefetch(integer(next_places, token, 64) + key_bytes, key_bytes)
                tile = load(scores, "float32", _TILE_TOKENS)
                old = load(part + sum_bytes, "float32", 1)
                new = maximum(largest(tile), old)
                weights = exp2(tile - new)
                kept = exp2(old - new)
                store(scores, "float32", weights)
                result = load(part, "float32", size) * kept
                weight = load(part + sum_bytes + 4, "float32", 1) * kept
                for token in range(count):
                    values = load(integer(places, token, 64) + key_bytes, dtype, size)
                    result = result + values * load(scores + 4 * token, "float32", 1)
                store(part, "float32", result)
                store(part + sum_bytes, "float32", new)
                store(part + sum_bytes + 4, "float32", weight + total(weights))
            places, next_places, count = next_places, places, next_count

    @kernel
    def merge(job: Any, request: int) -> None:
        parts, num_splits, num_heads, out, out_row, out_head = arguments(job, 8, 14)
        row, seen, _, _ = _extent(job, request)
        for head in range(num_heads if seen else 0):
            result = filled(0.0, size)
            most = filled(-np.inf, 1)
            weight = filled(0.0, 1)
            for number in range(-(-seen // _SPLIT_TOKENS)):
                part = parts + ((request * num_splits + number) * num_heads + head) * part_bytes
                own = load(part + sum_bytes, "float32", 1)
                new = maximum(own, most)
                kept = exp2(most - new)
                added = exp2(own - new)
                most = new
                result = result * kept + load(part, "float32", size) * added
                weight = weight * kept + load(part + sum_bytes + 4, "float32", 1) * added
            store(out + row * out_row + head * out_head, dtype, result / weight)

    return split, merge
