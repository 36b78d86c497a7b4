"""The attention backend of the CPU platform: vLLM's interface around `kernels.paged_attention`."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, CommonAttentionMetadata

from memplane.kernels.decode_attention import Gate
from memplane.kernels.paged_attention import Scoring, local_attention, paged_attention


class SequenceStep(NamedTuple):
    tokens: slice  # Its new tokens, within the batch.
    seq_len: int
    blocks: Tensor


@dataclass
class StepMetadata:
    """One step's addressing, worked out once for all layers."""

    num_actual_tokens: int
    write_blocks: Tensor  # For each new token, the block that takes its KV,
    write_offsets: Tensor  # and its place in that block.
    sequences: list[SequenceStep]


class StepMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> StepMetadata:
        batch = common_attn_metadata
        edges = batch.query_start_loc.tolist()
        spans = zip(edges, edges[1:], batch.seq_lens.tolist(), batch.block_table_tensor.long(), strict=False)
        sequences = [
            SequenceStep(slice(start, end), seq_len, blocks) for start, end, seq_len, blocks in spans if end > start
        ]
        # Padding has slot -1. It lands in block 0, which vLLM gives to no request.
        slots, block_size = batch.slot_mapping[: batch.num_actual_tokens].clamp(min=0), self.kv_cache_spec.block_size
        return StepMetadata(batch.num_actual_tokens, slots // block_size, slots % block_size, sequences)


class TorchAttention(AttentionImpl):
    gate: Gate | None = None  # Set for on-demand attention.

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None:
            raise ValueError(
                "No GPU is visible, and the CPU platform does not support ALiBi. Choose another model, or run on a GPU."
            )
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, scale
        self.kv_cache_dtype = kv_cache_dtype
        self._owns_cache = kv_sharing_target_layer_name is None
        self._scoring = Scoring(float(scale), sliding_window, logits_soft_cap, sinks)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: StepMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # A trial run, before there is a cache.
            return output.zero_()
        if self._owns_cache:
            new_kv = torch.cat((key, value), dim=-1)[: attn_metadata.num_actual_tokens]
            kv_cache[attn_metadata.write_blocks, :, attn_metadata.write_offsets] = new_kv
        for row, (tokens, seq_len, blocks) in enumerate(attn_metadata.sequences):
            if self.gate and self.gate.is_local_R.numpy()[row]:
                output[tokens] = local_attention(query[tokens], kv_cache, blocks, seq_len, self.scale, self.gate)
            else:
                output[tokens] = paged_attention(query[tokens], kv_cache, blocks, seq_len, self._scoring)
        return output


class TorchAttentionBackend(AttentionBackend):
    """Takes every block size, head size and cache layout."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # The one name that vLLM keeps for backends from outside.

    @staticmethod
    def get_impl_cls() -> type[TorchAttention]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type[StepMetadataBuilder]:
        return StepMetadataBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True
