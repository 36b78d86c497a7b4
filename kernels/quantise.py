"""8-bit KV, in torch: the reference for the Triton and Numba kernels, and what any other accelerator runs.

Shapes: N blocks, L layers, H heads, T tokens, and 2D channels: D of keys, then D of values.

    a coded block   | codes: L H T 2D bytes | scales: L H (D + T) bfloat16 | padding to 16 bytes |

A few channels of the keys are far larger than the rest, so each key channel has its own scale. Values differ by token,
so each token's have one. Scales are rounded up, so that no code overflows.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch

Codec = Literal["fp8", "int8"]
LARGEST_CODE: dict[Codec, float] = {"fp8": 448.0, "int8": 127.0}
SMALLEST_SCALE = 2.0**-100
_CODE_TYPE = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}


def coded_bytes(block_shape: Sequence[int]) -> int:
    num_layers, num_heads, num_tokens, num_channels = block_shape
    num_scales = num_layers * num_heads * (num_channels // 2 + num_tokens)
    return -(-(math.prod(block_shape) + 2 * num_scales) // 16) * 16


def encode(cache: torch.Tensor, ids_N: torch.Tensor, coded_NB: torch.Tensor, codec: Codec) -> None:
    """Fill `coded_NB` from those blocks of `cache`, which is [blocks, L, H, T, 2D]."""
    codes, scales = _parts(coded_NB, cache.shape[1:], codec)
    blocks = cache.index_select(0, ids_N).float()
    keys, values = blocks.chunk(2, -1)
    largest = torch.cat([keys.abs().amax(-2), values.abs().amax(-1)], -1)
    bits = (largest * (1 / LARGEST_CODE[codec])).clamp_min(SMALLEST_SCALE).view(torch.int32)
    scales.view(torch.int16).copy_((bits + 0xFFFF) >> 16)
    _rescale(blocks, 1 / scales.float())
    codes.copy_(blocks.round_() if codec == "int8" else blocks)


def decode(cache: torch.Tensor, ids_N: torch.Tensor, coded_NB: torch.Tensor, codec: Codec) -> None:
    """Overwrite those blocks of `cache`."""
    codes, scales = _parts(coded_NB, cache.shape[1:], codec)
    blocks = codes.float()
    _rescale(blocks, scales.float())
    cache.index_copy_(0, ids_N, blocks.to(cache.dtype))


def _parts(coded_NB: torch.Tensor, shape: Sequence[int], codec: Codec) -> tuple[torch.Tensor, torch.Tensor]:
    scales_shape = (*shape[:2], shape[3] // 2 + shape[2])
    codes, rest = coded_NB.tensor_split([math.prod(shape)], 1)
    scales = rest.view(torch.bfloat16)[:, : math.prod(scales_shape)]
    return codes.view(_CODE_TYPE[codec]).unflatten(1, shape), scales.unflatten(1, scales_shape)


def _rescale(blocks: torch.Tensor, factors: torch.Tensor) -> None:
    keys, values = blocks.chunk(2, -1)
    keys *= factors[..., None, : keys.shape[-1]]
    values *= factors[..., keys.shape[-1] :, None]
