"""Moves a loaded model's linear layers from torch's default BLAS to oneDNN, which keeps float32 as float32."""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

# The batch size for which oneDNN chooses the packed order. Every batch size can use the result.
_TYPICAL_ROWS = 32


def use_onednn(model: torch.nn.Module) -> None:
    """Set the `cpu_linear` that vLLM calls for each layer. A packed weight replaces its original, which is emptied."""
    for layer in model.modules():
        if not hasattr(layer, "cpu_linear") or not _supported(layer.get_parameter("weight")):
            continue
        if isinstance(layer, ParallelLMHead):
            layer.cpu_linear = _vocabulary_product
        elif isinstance(layer, LinearBase):
            layer.cpu_linear = _packed_product(layer.weight)
            layer.weight = torch.nn.Parameter(layer.weight.new_empty(0), requires_grad=False)


def _supported(weight: Tensor) -> bool:
    if weight.ndim != 2 or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32


def _packed_product(weight: Tensor) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x, _emptied, bias: linear(x, packed, bias, "none", [], "")


def _vocabulary_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # The embedding often shares this weight, so it cannot be packed in place. oneDNN repacks an unpacked right operand
    # at every call, so the few rows of `x` go there, and the weight is read once as it lies.
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    logits = torch.ops.mkldnn._linear_pointwise.default(weight, rows, None, "none", [], "").T.contiguous()
    return (logits if bias is None else logits + bias).view(*x.shape[:-1], -1)
