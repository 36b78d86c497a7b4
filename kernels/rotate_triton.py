"""Gather, rotate and scatter in one pass. `rotate.py` gives the layout and the reference.

One program takes a tile of tokens in one head of one layer. Each channel also reads its partner.
"""

import torch
import triton
import triton.language as tl

from memplane.kernels.rotate import Rotation

# mypy: disable-error-code="no-untyped-def"

TILE_ELEMENTS = 4096


@triton.jit
def _move_kernel(
    source_ptr, source_slots_ptr, source_block, source_layer, source_head, source_token,
    target_ptr, target_slots_ptr, target_block, target_layer, target_head, target_token,
    cos_ptr, sin_ptr, count,
    H: tl.constexpr, T: tl.constexpr, C: tl.constexpr, FIRST: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr, TILE_N: tl.constexpr, TILE_C: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    part = tl.program_id(1).to(tl.int64)
    channels = tl.arange(0, TILE_C)
    inside = (rows < count)[:, None] & (channels < C)[None, :]
    old = tl.load(source_slots_ptr + rows, mask=rows < count, other=0)
    new = tl.load(target_slots_ptr + rows, mask=rows < count, other=0)
    source_ptrs = source_ptr + part // H * source_layer + part % H * source_head
    source_ptrs += (old // T * source_block + old % T * source_token)[:, None]
    target_ptrs = target_ptr + part // H * target_layer + part % H * target_head
    target_ptrs += (new // T * target_block + new % T * target_token)[:, None]

    place = channels - FIRST
    is_rotary = (place >= 0) & (place < 2 * PAIRS)
    if INTERLEAVED:
        pair = place >> 1
        leads = (place & 1) == 0
        partners = channels + tl.where(leads, 1, -1)
    else:
        leads = place < PAIRS
        pair = tl.where(leads, place, place - PAIRS)
        partners = channels + tl.where(leads, PAIRS, -PAIRS)
    cos = tl.load(cos_ptr + pair, mask=is_rotary, other=1)
    sin = tl.load(sin_ptr + pair, mask=is_rotary, other=0)
    own = tl.load(source_ptrs + channels[None, :], mask=inside, other=0).to(tl.float32)
    partner = tl.load(source_ptrs + partners[None, :], mask=inside & is_rotary[None, :], other=0).to(tl.float32)
    rotated = own * cos[None, :] + partner * tl.where(leads, -sin, sin)[None, :]
    tl.store(target_ptrs + channels[None, :], rotated.to(target_ptr.dtype.element_ty), mask=inside)


def move_tokens(
    source: torch.Tensor,
    source_slots_N: torch.Tensor,
    target: torch.Tensor,
    target_slots_N: torch.Tensor,
    rotation: Rotation,
) -> None:
    _, num_layers, num_heads, num_tokens, num_channels = source.shape
    tile_channels = triton.next_power_of_2(num_channels)
    tile_rows = max(TILE_ELEMENTS // tile_channels, 1)
    _move_kernel[triton.cdiv(len(source_slots_N), tile_rows), num_layers * num_heads](
        source, source_slots_N, *source.stride()[:4], target, target_slots_N, *target.stride()[:4],
        rotation.cos, rotation.sin, len(source_slots_N),
        num_heads, num_tokens, num_channels, rotation.first_channel, len(rotation.cos),
        rotation.is_interleaved, tile_rows, tile_channels,
    )  # fmt: skip
