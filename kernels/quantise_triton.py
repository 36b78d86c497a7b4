"""Gather and quantise, or dequantise and scatter, in one pass. `quantise.py` gives the layout and the reference.

One program takes one head of one layer of one block. FP8 is done with integer arithmetic, since Triton's own type
needs an Ada or Hopper GPU.
"""

import torch
import triton
import triton.language as tl

from memplane.kernels.quantise import LARGEST_CODE, SMALLEST_SCALE, Codec

# mypy: disable-error-code="no-untyped-def"


@triton.jit
def _round(x):
    return (x + 12582912.0) - 12582912.0  # At 1.5 * 2^23 a float has no fraction left. Ties go to even.


@triton.jit
def _to_codes(x, FP8: tl.constexpr):
    if FP8:
        size = tl.abs(x)
        exponent = tl.maximum((size.to(tl.int32, bitcast=True) >> 23) - 127, -6)
        steps = _round(size * ((130 - exponent) << 23).to(tl.float32, bitcast=True)).to(tl.int32)
        codes = ((exponent + 6) << 3) + steps - tl.where(x < 0, 128, 0)
    else:
        codes = _round(x).to(tl.int32)
    return codes.to(tl.int8)


@triton.jit
def _from_codes(codes, FP8: tl.constexpr):
    if FP8:  # Shifted into a float16, E4M3 reads as a 256th of itself, subnormals included.
        size = ((codes.to(tl.int32) & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        x = size * tl.where(codes < 0, -256.0, 256.0)
    else:
        x = codes.to(tl.float32)
    return x


@triton.jit
def _half(
    cache_ptrs, code_ptrs, inside, scale_ptrs, scale_inside,
    AXIS: tl.constexpr, ENCODE: tl.constexpr, FP8: tl.constexpr, STEP: tl.constexpr, SMALLEST: tl.constexpr,
):  # fmt: skip
    """The keys or the values: a tile of tokens by channels, with one scale along AXIS."""
    if ENCODE:
        x = tl.load(cache_ptrs, mask=inside, other=0).to(tl.float32)
        bits = (tl.maximum(tl.max(tl.abs(x), AXIS) * STEP, SMALLEST).to(tl.int32, bitcast=True) + 0xFFFF) >> 16
        tl.store(scale_ptrs, bits.to(tl.int16), mask=scale_inside)
        scales = (bits << 16).to(tl.float32, bitcast=True)
        tl.store(code_ptrs, _to_codes(x * tl.expand_dims(1 / scales, AXIS), FP8), mask=inside)
    else:
        scales = (tl.load(scale_ptrs, mask=scale_inside, other=0).to(tl.int32) << 16).to(tl.float32, bitcast=True)
        x = _from_codes(tl.load(code_ptrs, mask=inside, other=0), FP8) * tl.expand_dims(scales, AXIS)
        tl.store(cache_ptrs, x.to(cache_ptrs.dtype.element_ty), mask=inside)


@triton.jit
def _codec_kernel(
    cache_ptr, ids_ptr, coded_ptr, block_stride, layer_stride, head_stride, token_stride, coded_stride,
    L: tl.constexpr, H: tl.constexpr, T: tl.constexpr, D: tl.constexpr, TILE_T: tl.constexpr, TILE_D: tl.constexpr,
    ENCODE: tl.constexpr, FP8: tl.constexpr, STEP: tl.constexpr, SMALLEST: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1).to(tl.int64)
    tokens = tl.arange(0, TILE_T)
    channels = tl.arange(0, TILE_D)
    inside = (tokens < T)[:, None] & (channels < D)[None, :]
    head_ptr = cache_ptr + tl.load(ids_ptr + row) * block_stride + part // H * layer_stride + part % H * head_stride
    cache_ptrs = head_ptr + tokens[:, None] * token_stride + channels[None, :]
    code_ptrs = coded_ptr + row * coded_stride + (part * T + tokens[:, None]) * 2 * D + channels[None, :]
    scale_ptr = (coded_ptr + row * coded_stride + L * H * T * 2 * D).to(tl.pointer_type(tl.int16)) + part * (D + T)
    _half(cache_ptrs, code_ptrs, inside, scale_ptr + channels, channels < D, 0, ENCODE, FP8, STEP, SMALLEST)
    _half(cache_ptrs + D, code_ptrs + D, inside, scale_ptr + D + tokens, tokens < T, 1, ENCODE, FP8, STEP, SMALLEST)


def encode(cache: torch.Tensor, ids_N: torch.Tensor, coded_NB: torch.Tensor, codec: Codec) -> None:
    _launch(cache, ids_N, coded_NB, codec, is_encoding=True)


def decode(cache: torch.Tensor, ids_N: torch.Tensor, coded_NB: torch.Tensor, codec: Codec) -> None:
    _launch(cache, ids_N, coded_NB, codec, is_encoding=False)


def _launch(cache: torch.Tensor, ids_N: torch.Tensor, coded_NB: torch.Tensor, codec: Codec, is_encoding: bool) -> None:
    _, num_layers, num_heads, num_tokens, num_channels = cache.shape
    tile = triton.next_power_of_2(num_tokens), triton.next_power_of_2(num_channels // 2)
    _codec_kernel[len(ids_N), num_layers * num_heads](
        cache, ids_N, coded_NB.view(torch.int8), *cache.stride()[:4], coded_NB.stride(0),
        num_layers, num_heads, num_tokens, num_channels // 2, *tile,
        is_encoding, codec == "fp8", 1 / LARGEST_CODE[codec], SMALLEST_SCALE, num_warps=8,
    )  # fmt: skip
