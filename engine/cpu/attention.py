"""The attention backend of the CPU platform: vLLM's interface around our kernels for decoding and for prefill."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, CommonAttentionMetadata

from memplane.kernels.decode_attention import AttentionGate, Batch, Scales
from memplane.kernels.decode_attention_numba import decode_attention
from memplane.kernels.paged_attention import Scoring, paged_attention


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
    prefills: list[SequenceStep]  # Those with more than one new token.
    batch: Batch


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
        slots = batch.slot_mapping[: batch.num_actual_tokens].clamp(min=0)
        block_size = self.kv_cache_spec.block_size
        prefills = [each for each in sequences if each.tokens.stop - each.tokens.start > 1]
        tables = batch.query_start_loc, batch.seq_lens[: len(edges) - 1], batch.block_table_tensor
        addressing = Batch(*(table.to(torch.int32).contiguous() for table in tables))
        return StepMetadata(
            batch.num_actual_tokens, slots // block_size, slots % block_size, sequences, prefills, addressing
        )


class TorchAttention(AttentionImpl):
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
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_cache_dtype = kv_cache_dtype
        self._owns_cache = kv_sharing_target_layer_name is None
        self._scoring = Scoring(float(scale), sliding_window, logits_soft_cap, sinks)
        self._is_plain = not logits_soft_cap and sinks is None
        # Chunked attention makes a request of each chunk, so there can be one for each token.
        most_requests = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        self.gate = AttentionGate(
            torch.full((most_requests,), bool(sliding_window), dtype=torch.int8), sliding_window or 0, 0
        )
        """On-demand attention puts its own here."""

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
        rest = attn_metadata.prefills if self._is_plain else attn_metadata.sequences
        if len(rest) < len(attn_metadata.sequences):
            decode_attention(query, kv_cache, attn_metadata.batch, self.gate, Scales(self.scale), output, False)
        for tokens, seq_len, blocks in rest:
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
