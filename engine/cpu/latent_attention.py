"""Multi-head latent attention on the CPU platform.

Every token takes vLLM's decode path, where the queries are projected into the latent space. There it is attention with
one KV head, whose values are the first channels of its keys.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata, MLAAttentionImpl

from memplane.engine.cpu.attention import StepMetadata, StepMetadataBuilder, TorchAttentionBackend
from memplane.kernels.paged_attention import paged_latent_attention


@dataclass
class LatentStep(StepMetadata):
    num_decodes: int
    num_decode_tokens: int
    num_prefills: int = 0
    decode: object = True  # vLLM only checks that there is one.


class LatentStepBuilder(StepMetadataBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> LatentStep:
        step = super().build(common_prefix_len, common_attn_metadata)
        return LatentStep(**vars(step), num_decodes=len(step.sequences), num_decode_tokens=step.num_actual_tokens)


class TorchLatentAttention(MLAAttentionImpl):
    def __init__(self, *, scale: float, kv_lora_rank: int, **_: Any) -> None:
        self.scale = scale
        self._latent_size = kv_lora_rank

    def do_kv_cache_update(self, latent: Tensor, rotary: Tensor, kv_cache: Tensor, slots: Tensor, *_: Any) -> None:
        if kv_cache.numel():
            cache_PNC = _by_token(kv_cache)
            slots = slots.flatten().clamp(min=0)
            rows = torch.cat((latent, rotary.squeeze(1)), -1)[: len(slots)]
            cache_PNC[slots // cache_PNC.shape[1], slots % cache_PNC.shape[1]] = rows

    def forward_mqa(
        self, query: tuple[Tensor, Tensor], kv_cache: Tensor, step: LatentStep, layer: Any
    ) -> tuple[Tensor, None]:
        query_TQC = torch.cat(query, -1)
        cache_PNC = _by_token(kv_cache)
        output = query_TQC.new_zeros(*query_TQC.shape[:2], self._latent_size)
        for tokens, seq_len, blocks in step.sequences:
            output[tokens] = paged_latent_attention(query_TQC[tokens], cache_PNC, blocks, seq_len, self.scale)[
                ..., : self._latent_size
            ]
        return output, None


class TorchLatentBackend(TorchAttentionBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return TorchLatentAttention

    @staticmethod
    def get_builder_cls() -> type[LatentStepBuilder]:
        return LatentStepBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True


def _by_token(kv_cache: Tensor) -> Tensor:
    return kv_cache.squeeze(1) if kv_cache.ndim == 4 else kv_cache
