"""On-demand attention on the CPU platform, whose own attention reads the gate."""

from collections.abc import Callable
from typing import Any

import torch

from memplane.engine.cpu.worker import TorchCpuWorker
from memplane.engine.on_demand.worker import GatedWorker
from memplane.kernels.decode_attention import Gate
from memplane.kernels.paged_attention import Scoring, paged_attention

_TIMED_TOKENS = 4096


class CpuWorker(GatedWorker, TorchCpuWorker):
    def gate_layer(self, layer: Any, gate: Gate) -> None:
        layer.impl.gate = gate

    def prepare_attending(self, layers: list[Any], num_blocks: int) -> tuple[Callable[[], None], int]:
        size = layers[0].kv_cache.shape[2]
        blocks = torch.arange(min(num_blocks, -(-min(_TIMED_TOKENS, self.model_config.max_model_len) // size)))
        queries = [layer.kv_cache.new_zeros(1, layer.num_heads, layer.head_size) for layer in layers]

        def attend() -> None:
            for layer, query in zip(layers, queries, strict=True):
                paged_attention(query, layer.kv_cache, blocks, len(blocks) * size, Scoring(1.0))

        return attend, len(blocks) * size
