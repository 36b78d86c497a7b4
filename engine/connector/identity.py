"""What makes one engine's KV the same as another's, and which caches the pool can carry."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import vllm
from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheConfig

from memplane.engine import speculation
from memplane.engine.download import weight_digests
from memplane.kvpool.index.keys import Key, model_root

MIN_CHUNK_BYTES = 1 << 20
_LENGTH_FREE_ROPE = {"default", "linear", "llama3", "yarn"}


@dataclass(frozen=True)
class ChunkFormat:
    root: Key
    block_tokens: int
    blocks_per_chunk: int
    num_parts: int
    num_workers: int

    @property
    def chunk_tokens(self) -> int:
        return self.block_tokens * self.blocks_per_chunk


def blocks_per_chunk(block_bytes: int) -> int:
    return -(-MIN_CHUNK_BYTES // block_bytes)


def why_not_pooled(config: VllmConfig, cache: KVCacheConfig) -> str | None:
    if [group.manager_cls for group in cache.kv_cache_groups] != [FullAttentionManager]:
        return "its cache has sliding-window, recurrent or mixed layers"
    parallel = config.parallel_config
    if parallel.world_size > parallel.tensor_parallel_size or parallel.decode_context_parallel_size > 1:
        return "its cache is split by layers or by tokens"
    if config.model_config.is_multimodal_model and config.model_config.uses_mrope:
        return "its positions depend on the images in the prompt"
    return speculation.why_not_pooled(config.speculative_config)


def count_parts(config: VllmConfig) -> int:
    """Tensor-parallel ranks that hold the same KV heads, as all do under MLA, share one part."""
    model = config.model_config
    return 1 if model.use_mla else min(config.parallel_config.tensor_parallel_size, model.get_total_num_kv_heads())


def chunk_format(config: VllmConfig, cache: KVCacheConfig, block_bytes: int, layout: object) -> ChunkFormat:
    """`layout` is the worker's description of a block's bytes."""
    block_tokens, num_blocks = cache.kv_cache_groups[0].block_size, blocks_per_chunk(block_bytes)
    num_workers = config.parallel_config.tensor_parallel_size
    identity = model_identity(config) | {
        "layout": layout,
        "chunk": [block_tokens, num_blocks, block_bytes, num_workers],
    }
    return ChunkFormat(model_root(identity), block_tokens, num_blocks, count_parts(config), num_workers)


def model_identity(config: VllmConfig) -> dict[str, Any]:
    """Everything about the model that shapes its KV. Its name and its path are no part of that."""
    model = config.model_config
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    load_format = str(config.load_config.load_format)
    return {
        "vllm": vllm.__version__,
        "weights": weight_digests(Path(model.model)),
        "random_weights": model.seed if load_format == "dummy" else None,
        "architecture": _without_provenance(model.hf_config.to_dict()),
        "dtype": str(model.dtype),
        "quantization": [model.quantization, repr(getattr(model, "quantization_config", None))],
        "cache_dtype": config.cache_config.cache_dtype,
        "sliding_window": model.get_sliding_window(),
        # Dynamic and long rope choose their frequencies by the context length.
        "rope_length": None if rope.get("rope_type", "default") in _LENGTH_FREE_ROPE else model.max_model_len,
        "media": model.multimodal_config.compute_hash() if model.multimodal_config else None,
    }


def _without_provenance(value: Any) -> Any:
    if isinstance(value, dict):
        skipped = ("_name_or_path", "transformers_version")
        return {str(key): _without_provenance(item) for key, item in value.items() if key not in skipped}
    if isinstance(value, list | tuple):
        return [_without_provenance(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)
