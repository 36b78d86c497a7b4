"""On-demand attention on CUDA. vLLM's backend still writes the KV and runs the prefills."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.worker.gpu_worker import Worker

from memplane.engine.on_demand.gated_forward import GatedForward, why_not_gated
from memplane.engine.on_demand.worker import GatedWorker
from memplane.kernels.decode_attention import AttentionGate, Batch

# Enough for the kernels to outlast their launches.
_TIMED_REQUESTS = 16
_TIMED_TOKENS = 16384


class CudaWorker(GatedWorker, Worker):
    def gate_layer(self, layer: Any, gate: AttentionGate) -> None:
        if reason := why_not_gated(layer):
            raise ValueError(f"On-demand attention cannot serve a model with {reason}. Remove `on_demand_attention`.")
        layer.impl.forward = GatedForward(layer.impl, gate, lambda: self._asked is not None)

    def prepare_attending(self, layers: list[Any], num_blocks: int) -> tuple[Callable[[], None], int]:
        size = layers[0].kv_cache.shape[2]
        count = min(_TIMED_REQUESTS, self.model_runner.max_num_reqs)
        length = _TIMED_TOKENS // size * size
        numbers = torch.arange(count * length // size, dtype=torch.int32, device=self.device)
        batch = Batch(
            numbers[: count + 1], torch.full_like(numbers[:count], length), numbers.view(count, -1) % num_blocks
        )
        shape = count, layers[0].num_heads, layers[0].head_size
        query = torch.zeros(shape, dtype=self.model_config.dtype, device=self.device)

        def attend() -> None:
            for layer in layers:
                layer.impl.forward.decode(layer, query, layer.kv_cache, batch, torch.empty_like(query))

        return attend, count * length
