"""Gated decode attention in Triton. `decode_attention.py` gives the shapes and the reference.

A request's tokens are divided among splits. One program takes one split of one KV head, with all the query heads that
share it, so each key is read once; a second kernel merges the splits. The grid depends on the batch's size alone, and
lengths and gates are read on the device, so a CUDA graph can replay it. The sizes below have not been tuned on a GPU.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from memplane.kernels.decode_attention import AttentionGate, Batch, Scales

# mypy: disable-error-code="no-untyped-def"

_TILE_BYTES = 16384  # Of keys, as the products take them.
_MAX_SPLITS = 64
_PROGRAMS_PER_MULTIPROCESSOR = 8
_MIN_SPLIT_TOKENS = 256
# One request in a batch may be the only full one, and must then occupy the whole device by itself.
_MIN_SPLITS = 32


@triton.jit
def _extent(
    starts_ptr, lengths_ptr, gates_ptr, recalled_ptr, request,
    RECALLED_ROW, WINDOW, SINKS, ONLY_LOCAL, SPLITS, SPLIT_TOKENS, TILE,
):  # fmt: skip
    """The request's row of queries; how many tokens it sees, recalls, and skips; and the tokens in a split."""
    row = tl.load(starts_ptr + request)
    length = tl.load(lengths_ptr + request)
    is_local = tl.load(gates_ptr + request) != 0
    is_ours = tl.load(starts_ptr + request + 1) == row + 1
    if ONLY_LOCAL:
        is_ours = is_ours & is_local
    recalled = length * 0
    if RECALLED_ROW > 0:
        recalled = tl.where(is_local, tl.load(recalled_ptr + request * RECALLED_ROW), 0)
    skipped = tl.where(is_local, tl.maximum(length - WINDOW - SINKS, 0), 0) - recalled
    seen = tl.where(is_ours, length - skipped, 0)
    return row, seen, recalled, skipped, tl.cdiv(tl.maximum(tl.cdiv(seen, SPLITS), SPLIT_TOKENS), TILE) * TILE


@triton.jit
def _widen(tile, like):
    if tile.dtype == tl.uint8:  # E4M3, shifted into a float16, reads as a 256th of itself. No GPU needs to know FP8.
        bits = tile.to(tl.uint16)
        tile = (((bits & 127) << 7) | ((bits & 128) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)
    return tile.to(like.dtype)


@triton.jit
def _split_kernel(
    query_ptr, cache_ptr, starts_ptr, lengths_ptr, blocks_ptr, gates_ptr, recalled_ptr, key_scale_ptr,
    parts_ptr, sums_ptr, query_row, query_head, cache_block, cache_head, cache_token, blocks_row, scale,
    G: tl.constexpr, D: tl.constexpr, N: tl.constexpr, RECALLED_ROW: tl.constexpr, WINDOW: tl.constexpr,
    SINKS: tl.constexpr, ONLY_LOCAL: tl.constexpr, SPLITS: tl.constexpr, SPLIT_TOKENS: tl.constexpr,
    TILE: tl.constexpr, TILE_G: tl.constexpr, TILE_D: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    split = tl.program_id(1)
    request = tl.program_id(2)
    row, seen, recalled, skipped, per_split = _extent(
        starts_ptr, lengths_ptr, gates_ptr, recalled_ptr, request,
        RECALLED_ROW, WINDOW, SINKS, ONLY_LOCAL, SPLITS, SPLIT_TOKENS, TILE,
    )  # fmt: skip
    first = split * per_split
    if first >= seen:
        return
    end = tl.minimum(first + per_split, seen)
    group = tl.arange(0, TILE_G)
    channels = tl.arange(0, TILE_D)
    heads = head * G + group
    in_query = (group < G)[:, None] & (channels < D)[None, :]
    query_ptrs = query_ptr + row.to(tl.int64) * query_row + heads[:, None] * query_head + channels[None, :]
    query = tl.load(query_ptrs, mask=in_query, other=0)
    if key_scale_ptr is not None:
        scale *= 256 * tl.load(key_scale_ptr)

    largest = tl.full([TILE_G], float("-inf"), tl.float32)
    total = tl.zeros([TILE_G], tl.float32)
    result = tl.zeros([TILE_G, TILE_D], tl.float32)
    head_ptr = cache_ptr + head.to(tl.int64) * cache_head
    for start in range(first, end, TILE):
        places = start + tl.arange(0, TILE)
        tokens = tl.where(places < SINKS, places, places + skipped)
        inside = places < end
        if RECALLED_ROW > 0:
            is_recalled = (places >= SINKS) & (places < SINKS + recalled)
            listed = tl.load(recalled_ptr + request * RECALLED_ROW + 1 + places - SINKS, mask=is_recalled, other=0)
            tokens = tl.where(is_recalled, listed, tokens)
        blocks = tl.load(blocks_ptr + request * blocks_row + tokens // N, mask=inside, other=0).to(tl.int64)
        key_ptrs = (
            head_ptr + (blocks * cache_block + (tokens % N).to(tl.int64) * cache_token)[:, None] + channels[None, :]
        )
        in_tile = inside[:, None] & (channels < D)[None, :]
        keys = _widen(tl.load(key_ptrs, mask=in_tile, other=0), query)
        values = _widen(tl.load(key_ptrs + D, mask=in_tile, other=0), query)
        scores = tl.where(inside[None, :], tl.dot(query, tl.trans(keys), input_precision="ieee") * scale, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_largest[:, None])
        kept = tl.exp2(largest - new_largest)
        result = tl.dot(weights.to(values.dtype), values, result * kept[:, None], input_precision="ieee")
        largest = new_largest
        total = total * kept + tl.sum(weights, 1)

    parts = (request * tl.num_programs(0) * G + heads).to(tl.int64) * SPLITS + split
    tl.store(parts_ptr + parts[:, None] * D + channels[None, :], result / total[:, None], mask=in_query)
    tl.store(sums_ptr + parts, largest + tl.log2(total), mask=group < G)


@triton.jit
def _merge_kernel(
    out_ptr, starts_ptr, lengths_ptr, gates_ptr, recalled_ptr, value_scale_ptr, parts_ptr, sums_ptr, out_row, out_head,
    D: tl.constexpr, RECALLED_ROW: tl.constexpr, WINDOW: tl.constexpr, SINKS: tl.constexpr, ONLY_LOCAL: tl.constexpr,
    SPLITS: tl.constexpr, SPLIT_TOKENS: tl.constexpr, TILE: tl.constexpr, TILE_D: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    request = tl.program_id(1)
    row, seen, _, _, per_split = _extent(
        starts_ptr, lengths_ptr, gates_ptr, recalled_ptr, request,
        RECALLED_ROW, WINDOW, SINKS, ONLY_LOCAL, SPLITS, SPLIT_TOKENS, TILE,
    )  # fmt: skip
    if seen == 0:
        return
    splits = tl.arange(0, SPLITS)
    channels = tl.arange(0, TILE_D)
    parts = (request * tl.num_programs(0) + head).to(tl.int64) * SPLITS + splits
    is_used = splits * per_split < seen
    sums = tl.load(sums_ptr + parts, mask=is_used, other=float("-inf"))
    weights = tl.exp2(sums - tl.max(sums, 0))
    inside = is_used[:, None] & (channels < D)[None, :]
    results = tl.load(parts_ptr + parts[:, None] * D + channels[None, :], mask=inside, other=0)
    result = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    if value_scale_ptr is not None:
        result *= 256 * tl.load(value_scale_ptr)
    out_ptrs = out_ptr + row.to(tl.int64) * out_row + head * out_head + channels
    tl.store(out_ptrs, result.to(out_ptr.dtype.element_ty), mask=channels < D)


def decode_attention(
    query_TQD: Tensor,
    cache_PHNC: Tensor,
    batch: Batch,
    gate: AttentionGate,
    scales: Scales,
    out_TQD: Tensor,
    only_local: bool,
) -> None:
    _, num_heads, size = query_TQD.shape
    _, num_kv_heads, block_tokens, _ = cache_PHNC.shape
    num_requests = len(batch.lengths_R)
    group = num_heads // num_kv_heads
    wanted = triton.cdiv(_PROGRAMS_PER_MULTIPROCESSOR * _multiprocessors(query_TQD.device), num_requests * num_kv_heads)
    num_splits = min(max(triton.next_power_of_2(wanted), _MIN_SPLITS), _MAX_SPLITS)
    tile_channels = max(triton.next_power_of_2(size), 16)
    tile = min(max(_TILE_BYTES // (tile_channels * query_TQD.element_size()), 16), 128)
    sums = torch.empty(num_requests, num_heads, num_splits, dtype=torch.float32, device=query_TQD.device)
    parts = sums.new_empty(*sums.shape, size)
    cache = cache_PHNC.view(torch.uint8) if cache_PHNC.dtype == torch.float8_e4m3fn else cache_PHNC
    recalled_row = 0 if gate.recalled_RM is None else gate.recalled_RM.stride(0)
    division = recalled_row, gate.window, gate.sinks, only_local, num_splits, _MIN_SPLIT_TOKENS, tile
    _split_kernel[num_kv_heads, num_splits, num_requests](
        query_TQD, cache, *batch, gate.is_local_R, gate.recalled_RM, scales.keys, parts, sums,
        *query_TQD.stride()[:2], *cache.stride()[:3], batch.blocks_RB.stride(0), scales.scores * math.log2(math.e),
        group, size, block_tokens, *division, max(triton.next_power_of_2(group), 16), tile_channels, num_stages=3,
    )  # fmt: skip
    _merge_kernel[num_heads, num_requests](
        out_TQD, *batch[:2], gate.is_local_R, gate.recalled_RM, scales.values, parts, sums, *out_TQD.stride()[:2],
        size, *division, tile_channels,
    )  # fmt: skip


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
