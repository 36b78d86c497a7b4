"""Moves a loaded model's linear layers from torch's default BLAS to oneDNN, with weights packed once."""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase

# The batch size for which oneDNN chooses the packed order. Every batch size can use the result.
_TYPICAL_ROWS = 32


def pack_linear_layers(model: torch.nn.Module) -> None:
    """Replace each layer's weight by its packed form, one layer at a time, so that no weight is held twice."""
    for layer in model.modules():
        if isinstance(layer, LinearBase) and hasattr(layer, "cpu_linear") and _packable(layer.weight):
            layer.cpu_linear = _multiply_by(torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_ROWS))
            layer.weight = torch.nn.Parameter(layer.weight.new_empty(0), requires_grad=False)


def _packable(weight: Tensor) -> bool:
    if weight.ndim != 2 or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32


def _multiply_by(packed: Tensor) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x, _weight, bias: linear(x, packed, bias, "none", [], "")
