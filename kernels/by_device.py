"""Chooses the kernels that code and move KV on a device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from memplane.kernels import quantise, rotate
from memplane.kernels.cuda_driver import is_nvidia


class Kernels(NamedTuple):
    encode: Callable[[Tensor, Tensor, Tensor, quantise.Codec], None]
    decode: Callable[[Tensor, Tensor, Tensor, quantise.Codec], None]
    move_tokens: Callable[[Tensor, Tensor, Tensor, Tensor, rotate.Rotation], None]


def kernels_for(device: torch.device) -> Kernels:
    if is_nvidia(device):
        from memplane.kernels import quantise_triton, rotate_triton

        return Kernels(quantise_triton.encode, quantise_triton.decode, rotate_triton.move_tokens)
    if device.type == "cpu":
        from memplane.kernels import quantise_numba, rotate_numba

        return Kernels(quantise_numba.encode, quantise_numba.decode, rotate_numba.move_tokens)
    return Kernels(quantise.encode, quantise.decode, rotate.move_tokens)
