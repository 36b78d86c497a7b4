"""Gather, rotate and scatter in one pass, on a CPU. `rotate.py` gives the layout and the reference.

An item is a tile of tokens in one layer.
"""

import functools
from typing import Any

import torch

from memplane.kernels.launch_numba import arguments, integer, kernel, launch, place, prefetch
from memplane.kernels.rotate import Rotation
from memplane.kernels.vectors_numba import dtype_name, load, partners, store

_TILE_TOKENS = 32
_AHEAD_BYTES = 2048


def move_tokens(
    source: torch.Tensor,
    source_slots_N: torch.Tensor,
    target: torch.Tensor,
    target_slots_N: torch.Tensor,
    rotation: Rotation,
) -> None:
    # For each channel that rotates: the weight of itself, and of its partner.
    weights = torch.stack([rotation.cos, rotation.cos, -rotation.sin, rotation.sin]).view(2, 2, -1)
    weights = (weights.mT if rotation.is_interleaved else weights).contiguous()
    slots = torch.stack([source_slots_N, target_slots_N]).long()
    _, num_layers, num_heads, num_tokens, size = source.shape
    compiled = _compiled(
        dtype_name(source), size, source.element_size(), 2 * len(rotation.cos), rotation.is_interleaved
    )
    launch(
        compiled, -(-slots.shape[1] // _TILE_TOKENS) * num_layers, *place(source), *place(target),
        slots.data_ptr(), slots.shape[1], num_layers, num_heads, num_tokens, rotation.first_channel, weights.data_ptr(),
    )  # fmt: skip


@functools.cache
def _compiled(dtype: str, size: int, element_bytes: int, rotary_size: int, is_interleaved: bool) -> Any:
    row_bytes = size * element_bytes

    @kernel
    def run(job: Any, item: int) -> None:
        source, source_block, source_layer, source_head, source_token = arguments(job, 0, 5)
        target, target_block, target_layer, target_head, target_token = arguments(job, 5, 10)
        slots, count, num_layers, num_heads, num_tokens, first_channel, weights = arguments(job, 10, 17)
        cos = load(weights, "float32", rotary_size)
        sin = load(weights + 4 * rotary_size, "float32", rotary_size)
        tile, layer = divmod(item, num_layers)
        for head in range(num_heads):
            for row in range(tile * _TILE_TOKENS, min((tile + 1) * _TILE_TOKENS, count)):
                block, token = divmod(integer(slots, row, 64), num_tokens)
                old = source + block * source_block + layer * source_layer + head * source_head
                old += token * source_token
                block, token = divmod(integer(slots, count + row, 64), num_tokens)
                new = target + block * target_block + layer * target_layer + head * target_head
                new += token * target_token
                prefetch(old + _AHEAD_BYTES, row_bytes)
                rotary = load(old + first_channel * element_bytes, dtype, rotary_size)
                store(new, dtype, load(old, dtype, size))
                rotated = rotary * cos + partners(rotary, is_interleaved) * sin
                store(new + first_channel * element_bytes, dtype, rotated)

    return run
