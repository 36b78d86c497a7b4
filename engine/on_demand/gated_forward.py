"""Takes the place of `forward` in vLLM's FlashAttention and Triton backends, whose metadata agree in what it reads."""

from typing import Any

import torch
from torch import Tensor

from memplane.kernels.decode_attention import Batch, Gate, Scales
from memplane.kernels.decode_attention_triton import decode_attention


class GatedForward:
    def __init__(self, impl: Any, gate: Gate) -> None:
        self._forward, self._scale, self._gate = impl.forward, impl.scale, gate

    def __call__(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        step: Any,
        output: Tensor,
        **rest: Any,
    ) -> Tensor:
        """A CUDA graph fixes whether its steps are all decodes. Who is local is read anew at each replay."""
        has_prefill = step is None or step.max_query_len > 1
        if has_prefill:
            self._forward(layer, query, key, value, cache, step, output=output, **rest)
        if step is not None:
            batch = Batch(step.query_start_loc, step.seq_lens, step.block_table)
            self.decode(layer, query, cache, batch, output, only_local=has_prefill)
        return output

    def decode(
        self, layer: Any, query: Tensor, cache: Tensor, batch: Batch, output: Tensor, only_local: bool = False
    ) -> None:
        scales = Scales(self._scale)
        if cache.element_size() == 1:
            cache, scales = cache.view(torch.float8_e4m3fn), Scales(self._scale, layer._k_scale, layer._v_scale)
        if query.element_size() == 1:  # The layer has quantised it for vLLM's own kernel.
            query = (query.float() * layer._q_scale).to(output.dtype)
        decode_attention(query, cache, batch, self._gate, scales, output.view(query.shape), only_local)
