"""The mixture-of-experts layer that vLLM expects to find compiled, under `torch.ops._C`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def _gated(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def apply(gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return activation(gate) * up

    return apply


def _clamped_swiglu(interleaved: Tensor) -> Tensor:
    gate = interleaved[:, 0::2].clamp(max=7.0)
    up = interleaved[:, 1::2].clamp(-7.0, 7.0)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


# vLLM refuses any other activation for CPU experts while it builds the model.
_ACTIVATIONS = {
    "silu": _gated(functional.silu),
    "gelu": _gated(functional.gelu),
    "gelu_tanh": _gated(lambda gate: functional.gelu(gate, approximate="tanh")),
    "swigluoai": _clamped_swiglu,
}


def prepack_moe_weight(weight: Tensor, packed: Tensor, isa: str) -> None:
    packed.set_(weight)  # type: ignore[call-overload]  # Our experts read the checkpoint's own layout, so share it.


def cpu_fused_moe(
    out: Tensor,
    hidden: Tensor,
    gate_up_weights: Tensor,
    down_weights: Tensor,
    gate_up_biases: Tensor | None,
    down_biases: Tensor | None,
    shares: Tensor,
    choices: Tensor,
    already_weighted: bool,
    activation: str,
    isa: str,
) -> None:
    """Run each expert once, on the tokens whose `choices` name it, and write the sums weighted by `shares` to `out`."""
    total = torch.zeros(hidden.shape, dtype=torch.float32)
    for expert in choices.unique().tolist():
        tokens, ranks = torch.where(choices == expert)
        gate_up_bias = None if gate_up_biases is None else gate_up_biases[expert]
        down_bias = None if down_biases is None else down_biases[expert]
        inner = _ACTIVATIONS[activation](functional.linear(hidden[tokens], gate_up_weights[expert], gate_up_bias))
        result = functional.linear(inner, down_weights[expert], down_bias).float()
        total.index_add_(0, tokens, result if already_weighted else result * shares[tokens, ranks, None])
    out.copy_(total)


OPS = (prepack_moe_weight, cpu_fused_moe)
