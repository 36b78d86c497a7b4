"""Gather and quantise, or dequantise and scatter, on a CPU. `quantise.py` gives the layout and the reference.

An item is one layer of one block. A head's tokens stay in the nearest cache between the two passes over its keys.
"""

import functools
from typing import Any

import torch

from memplane.kernels.launch_numba import arguments, integer, kernel, launch, place, prefetch
from memplane.kernels.quantise import LARGEST_CODE, SMALLEST_SCALE, Codec
from memplane.kernels.vectors_numba import (
    absolute,
    dtype_name,
    filled,
    largest,
    load,
    maximum,
    store,
    stream,
    up_to_bfloat16,
)

_CODE_TYPE = {"fp8": "float8_e4m3fn", "int8": "int8"}
_AHEAD_BYTES = 2048


def encode(cache: torch.Tensor, ids_N: torch.Tensor, coded_NB: torch.Tensor, codec: Codec) -> None:
    _launch(cache, ids_N, coded_NB, codec, is_encoding=True)


def decode(cache: torch.Tensor, ids_N: torch.Tensor, coded_NB: torch.Tensor, codec: Codec) -> None:
    _launch(cache, ids_N, coded_NB, codec, is_encoding=False)


def _launch(cache: torch.Tensor, ids_N: torch.Tensor, coded_NB: torch.Tensor, codec: Codec, is_encoding: bool) -> None:
    size = cache.shape[4] // 2
    ids_N = ids_N.long().contiguous()
    compiled = _compiled(dtype_name(cache), size, size * cache.element_size(), codec, is_encoding)
    launch(compiled, len(ids_N) * cache.shape[1], *place(cache), *cache.shape[1:4], ids_N.data_ptr(), *place(coded_NB))


@functools.cache
def _compiled(dtype: str, size: int, key_bytes: int, codec: Codec, is_encoding: bool) -> Any:
    code = _CODE_TYPE[codec]
    step = 1 / LARGEST_CODE[codec]
    row_bytes = 2 * key_bytes

    @kernel
    def run(job: Any, item: int) -> None:
        cache, block_stride, layer_stride, head_stride, token_stride = arguments(job, 0, 5)
        num_layers, num_heads, num_tokens, ids, coded, coded_stride = arguments(job, 5, 11)
        row, layer = divmod(item, num_layers)
        for head in range(num_heads):
            part = layer * num_heads + head
            block = coded + row * coded_stride
            first = cache + integer(ids, row, 64) * block_stride + layer * layer_stride + head * head_stride
            first_code = block + part * num_tokens * 2 * size
            scales = block + 2 * (num_layers * num_heads * num_tokens * size + part * (size + num_tokens))
            if is_encoding:
                most = filled(0.0, size)
                for token in range(num_tokens):
                    keys = first + token * token_stride
                    codes = first_code + token * 2 * size
                    prefetch(keys + _AHEAD_BYTES, row_bytes)
                    most = maximum(absolute(load(keys, dtype, size)), most)
                    values = load(keys + key_bytes, dtype, size)
                    scale = up_to_bfloat16(maximum(largest(absolute(values)) * step, SMALLEST_SCALE))
                    store(scales + 2 * (size + token), "bfloat16", scale)
                    store(codes + size, code, values * (1.0 / scale))
                key_scales = up_to_bfloat16(maximum(most * step, SMALLEST_SCALE))
                store(scales, "bfloat16", key_scales)
                factors = 1.0 / key_scales
                for token in range(num_tokens):
                    scaled = load(first + token * token_stride, dtype, size) * factors
                    store(first_code + token * 2 * size, code, scaled)
            else:
                key_scales = load(scales, "bfloat16", size)
                for token in range(num_tokens):
                    keys = first + token * token_stride
                    codes = first_code + token * 2 * size
                    scale = load(scales + 2 * (size + token), "bfloat16", 1)
                    decoded = load(codes, code, size) * key_scales, load(codes + size, code, size) * scale
                    if (keys | key_bytes) % 64:
                        store(keys, dtype, decoded[0])
                        store(keys + key_bytes, dtype, decoded[1])
                    else:
                        stream(keys, dtype, decoded[0])
                        stream(keys + key_bytes, dtype, decoded[1])

    return run
