"""Takes the place of `forward` in vLLM's FlashAttention and Triton backends, whose metadata agree in what it reads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memplane.kernels.decode_attention import AttentionGate, Batch, Scales
from memplane.kernels.decode_attention_triton import decode_attention


def why_not_gated(layer: Any) -> str | None:
    """What a loaded layer does that our kernel would leave out. A model's configuration does not always say."""
    impl = layer.impl
    features = {
        "ALiBi": impl.alibi_slopes is not None,
        "learned attention sinks": impl.sinks is not None,
        "a soft cap": impl.logits_soft_cap,
        "a sliding window": layer.sliding_window,
        "values of another size than its keys": layer.head_size_v != layer.head_size,
        "FP8 scales for each head": any(each.numel() > 1 for each in (layer._q_scale, layer._k_scale, layer._v_scale)),
        "an attention backend of its own": layer.attn_backend.forward_includes_kv_cache_update,
    }
    return next((name for name, is_used in features.items() if is_used), None)


class GatedForward:
    def __init__(self, impl: Any, gate: AttentionGate, is_any_local: Callable[[], bool]) -> None:
        self._forward = impl.forward
        self._scale = impl.scale
        self._gate = gate
        self._is_any_local = is_any_local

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
        """Only steps without a prefill run this inside a CUDA graph. There, the device alone knows who is local."""
        has_prefill = step is None or step.max_query_len > 1
        if has_prefill:
            self._forward(layer, query, key, value, cache, step, output=output, **rest)
        if step is not None and (not has_prefill or self._is_any_local()):
            batch = Batch(step.query_start_loc, step.seq_lens, step.block_table)
            self.decode(layer, query, cache, batch, output, only_local=has_prefill)
        return output

    def decode(
        self, layer: Any, query: Tensor, cache: Tensor, batch: Batch, output: Tensor, only_local: bool = False
    ) -> None:
        scales = Scales(self._scale)
        if cache.element_size() == 1:
            cache = cache.view(torch.float8_e4m3fn)
            scales = Scales(self._scale, layer._k_scale, layer._v_scale)
        if query.element_size() == 1:  # The layer has quantised it for vLLM's own kernel.
            query = (query.float() * layer._q_scale).to(output.dtype)
        decode_attention(query, cache, batch, self._gate, scales, output.view(query.shape), only_local)
