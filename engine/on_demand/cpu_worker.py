"""On-demand attention on the CPU platform, whose own attention reads the gate."""

from collections.abc import Callable
from typing import Any

import torch

from memplane.engine.cpu.worker import TorchCpuWorker
from memplane.engine.on_demand.worker import GatedWorker
from memplane.kernels.decode_attention import AttentionGate, Batch, Scales
from memplane.kernels.decode_attention_numba import decode_attention

_TIMED_TOKENS = 4096


class CpuWorker(GatedWorker, TorchCpuWorker):
    def gate_layer(self, layer: Any, gate: AttentionGate) -> None:
        layer.impl.gate = gate

    def prepare_attending(self, layers: list[Any], num_blocks: int) -> tuple[Callable[[], None], int]:
        size = layers[0].kv_cache.shape[2]
        blocks = torch.arange(min(num_blocks, -(-min(_TIMED_TOKENS, self.model_config.max_model_len) // size)))
        batch = Batch(torch.arange(2).int(), torch.tensor([len(blocks) * size]).int(), blocks[None].int())
        query = layers[0].kv_cache.new_zeros(1, layers[0].num_heads, layers[0].head_size)

        def attend() -> None:
            for layer in layers:
                decode_attention(query, layer.kv_cache, batch, layer.impl.gate, Scales(1.0), query.clone(), False)

        return attend, len(blocks) * size
