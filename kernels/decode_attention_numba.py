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

from memplane.kernels.decode_attention import Batch, Gate, Scales
from memplane.kernels.launch_numba import arguments, integer, kernel, launch, place, prefetch, scratch
from memplane.kernels.vectors_numba import dtype_name, exp2, filled, largest, load, maximum, store, total

_SPLIT_TOKENS = 512
_TILE_TOKENS = 32
_TILE_BYTES = 4 * _TILE_TOKENS
_SMALL_BYTES = 1 << 18


def decode_attention(
    query_TQD: Tensor, cache_PHNC: Tensor, batch: Batch, gate: Gate, scales: Scales, out_TQD: Tensor, only_local: bool
) -> None:
    """The batch is in int32. A CPU has no FP8 cache, and so no scales for one."""
    (_, num_heads, size), (_, num_kv_heads, block_tokens, _) = query_TQD.shape, cache_PHNC.shape
    lengths, key_bytes = batch.lengths_R.tolist(), size * cache_PHNC.element_size()
    if len(lengths) > len(gate.is_local_R) or query_TQD.dtype != cache_PHNC.dtype:
        raise ValueError("Every request needs a gate, and the cache must have the queries' dtype.")
    num_splits, (split, merge) = -(-max(lengths) // _SPLIT_TOKENS), _compiled(dtype_name(cache_PHNC), size, key_bytes)
    # For each split of each query head: its weighted sum of values, its largest score, and its sum of weights.
    parts = torch.empty(len(lengths) * num_splits * num_heads * (size + 2), dtype=torch.float32)
    common = (
        batch.starts_R1.data_ptr(), batch.lengths_R.data_ptr(), gate.is_local_R.data_ptr(), gate.window, gate.sinks,
        only_local, parts.data_ptr(), num_splits, num_heads,
    )  # fmt: skip
    scale_bits = int(np.float64(scales.scores * math.log2(math.e)).view(np.int64))
    launch(
        split, len(lengths) * num_splits * num_kv_heads, *common, *place(query_TQD), *place(cache_PHNC),
        *place(batch.blocks_RB), num_kv_heads, block_tokens, scale_bits,
        is_small=sum(lengths) * num_kv_heads * 2 * key_bytes < _SMALL_BYTES,
    )  # fmt: skip
    launch(merge, len(lengths), *common, *place(out_TQD), is_small=True)


@numba.njit(inline="always")
def _extent(job: Any, request: int) -> tuple[int, int, int]:
    """The request's row of queries, how many tokens it sees, and how many it skips after the sinks."""
    starts, lengths, gates, window, sinks, only_local = arguments(job, 0, 6)
    row, length, is_local = integer(starts, request, 32), integer(lengths, request, 32), integer(gates, request, 8)
    skipped = max(length - window - sinks, 0) if is_local else 0
    is_ours = integer(starts, request + 1, 32) == row + 1 and (is_local != 0 or only_local == 0)
    return row, length - skipped if is_ours else 0, skipped


@numba.njit(inline="always")
def _tile(job: Any, table: int, first: int, end: int, skipped: int) -> tuple[int, int]:
    """Where the seen token `first` lies in a head, and how many up to `end` follow it evenly."""
    sinks, block_stride, token_stride, block_tokens = job[4], job[13], job[15], job[19]
    block, offset = divmod(first if first < sinks else first + skipped, block_tokens)
    count = min((min(sinks, end) if skipped and first < sinks else end) - first, block_tokens - offset, _TILE_TOKENS)
    return integer(table, block, 32) * block_stride + offset * token_stride if count else 0, count


@functools.cache
def _compiled(dtype: str, size: int, key_bytes: int) -> tuple[Any, Any]:
    part_bytes, sum_bytes = 4 * (size + 2), 4 * size

    @kernel
    def split(job: Any, item: int) -> None:
        parts, num_splits, num_heads, query, query_row, query_head = arguments(job, 6, 12)
        cache, _, head_stride, token_stride, blocks, blocks_row, num_kv_heads, _, scale_bits = arguments(job, 12, 21)
        group, scale, scores = num_heads // num_kv_heads, np.int64(scale_bits).view(np.float64), scratch(_TILE_BYTES)
        place, head = divmod(item, num_kv_heads)
        request, number = divmod(place, num_splits)
        row, seen, skipped = _extent(job, request)
        first, end = number * _SPLIT_TOKENS, min((number + 1) * _SPLIT_TOKENS, seen)
        if first >= end:
            return
        heads, table = range(head * group, (head + 1) * group), blocks + request * blocks_row
        own_parts, own_cache = parts + place * num_heads * part_bytes, cache + head * head_stride
        for each in heads:
            store(own_parts + each * part_bytes, "float32", filled(0.0, size))
            store(own_parts + each * part_bytes + sum_bytes, "float32", filled(-np.inf, 1))
            store(own_parts + each * part_bytes + sum_bytes + 4, "float32", filled(0.0, 1))
        start, count = _tile(job, table, first, end, skipped)
        while count:
            first += count
            following, next_count = _tile(job, table, first, end, skipped)
            keys, ahead = own_cache + start, own_cache + following
            for each in heads:
                part, asking = (
                    own_parts + each * part_bytes,
                    load(query + row * query_row + each * query_head, dtype, size),
                )
                store(scores, "float32", filled(-np.inf, _TILE_TOKENS))
                # Each query head fetches its share of the next tile, so that memory is never idle.
                ours = range((each - heads.start) * next_count // group, (each + 1 - heads.start) * next_count // group)
                for token in ours:
                    prefetch(ahead + token * token_stride, key_bytes)
                for token in range(count):
                    score = total(asking * load(keys + token * token_stride, dtype, size)) * scale
                    store(scores + 4 * token, "float32", score)
                for token in ours:
                    prefetch(ahead + token * token_stride + key_bytes, key_bytes)
                tile, old = load(scores, "float32", _TILE_TOKENS), load(part + sum_bytes, "float32", 1)
                new = maximum(largest(tile), old)
                weights, kept = exp2(tile - new), exp2(old - new)
                store(scores, "float32", weights)
                result = load(part, "float32", size) * kept
                for token in range(count):
                    values = load(keys + token * token_stride + key_bytes, dtype, size)
                    result = result + values * load(scores + 4 * token, "float32", 1)
                store(part, "float32", result)
                store(part + sum_bytes, "float32", new)
                store(part + sum_bytes + 4, "float32", load(part + sum_bytes + 4, "float32", 1) * kept + total(weights))
            start, count = following, next_count

    @kernel
    def merge(job: Any, request: int) -> None:
        parts, num_splits, num_heads, out, out_row, out_head = arguments(job, 6, 12)
        row, seen, _ = _extent(job, request)
        for head in range(num_heads if seen else 0):
            result, most, weight = filled(0.0, size), filled(-np.inf, 1), filled(0.0, 1)
            for number in range(-(-seen // _SPLIT_TOKENS)):
                part = parts + ((request * num_splits + number) * num_heads + head) * part_bytes
                own = load(part + sum_bytes, "float32", 1)
                new = maximum(own, most)
                kept, added, most = exp2(most - new), exp2(own - new), new
                result = result * kept + load(part, "float32", size) * added
                weight = weight * kept + load(part + sum_bytes + 4, "float32", 1) * added
            store(out + row * out_row + head * out_head, dtype, result / weight)

    return split, merge
