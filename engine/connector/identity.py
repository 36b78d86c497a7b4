"""What makes one engine's KV the same as another's, and which caches the pool can carry."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import vllm
from vllm.config import ModelConfig, VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from memplane.engine import speculation
from memplane.engine.connector.groups import CacheGeometry, why_not_carried
from memplane.engine.download import weight_digests, weight_files
from memplane.kvpool.index.keys import Key, model_root

_LENGTH_FREE_ROPE = {"default", "linear", "llama3", "yarn"}
_FORMATS_OF_FILES = {
    *("auto", "hf", "pt", "safetensors", "fastsafetensors", "instanttensor", "mistral"),
    *("runai_streamer", "runai_streamer_sharded", "sharded_state"),
}
_MEDIA_SETTINGS = ("media_io_kwargs", "mm_processor_kwargs", "mm_device_do_normalize", "mm_encoder_attn_dtype")


@dataclass(frozen=True)
class ChunkFormat:
    root: Key
    geometry: CacheGeometry
    lookahead: int
    num_parts: int
    num_workers: int
    weights: Key

    @property
    def chunk_tokens(self) -> int:
        return self.geometry.chunk_tokens

    def count_chunks(self, num_tokens: int) -> int:
        """Those that depend on no later token."""
        return max(num_tokens - self.lookahead, 0) // self.chunk_tokens


def why_not_pooled(config: VllmConfig, cache: KVCacheConfig) -> str | None:
    parallel = config.parallel_config
    media = config.model_config.multimodal_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        return "its cache is split by tokens"
    if media and media.is_multimodal_pruning_enabled():
        return "it prunes the tokens of videos, which moves the positions of those that follow"
    return why_not_carried(config, cache) or speculation.why_not_pooled(config.speculative_config)


def why_weights_unknown(config: VllmConfig) -> str | None:
    """Why the digests of the files in its folder would not tell this engine's weights from another's."""
    load_format = str(config.load_config.load_format)
    if config.weight_transfer_config:
        return "its weights can be replaced while it runs"
    if load_format not in {*_FORMATS_OF_FILES, "dummy"}:
        return f"its weights are loaded as {load_format}, and cannot be hashed"
    models = [config.model_config]
    if speculation.has_draft_layers(config.speculative_config):
        models.append(config.speculative_config.draft_model_config)
    for model in models:
        try:
            has_files = bool(weight_files(_folder(config, model))) or load_format == "dummy"
        except (OSError, ValueError):
            has_files = False
        if model.model_weights or not has_files:
            return f"the weights of {model.model} are not files at the top of a folder on this machine"
    return None


def count_stage_parts(config: VllmConfig, geometry: CacheGeometry) -> int:
    """Tensor-parallel ranks that hold the same KV heads, as all do under MLA, share one part."""
    num_ranks = config.parallel_config.tensor_parallel_size
    models = [config.model_config]
    if speculation.has_draft_layers(config.speculative_config):
        models.append(config.speculative_config.draft_model_config)
    if len(geometry.groups) > 1:
        return num_ranks
    return max(1 if model.use_mla else min(num_ranks, model.get_total_num_kv_heads()) for model in models)


def chunk_format(config: VllmConfig, geometry: CacheGeometry, slice_bytes: int, layouts: list[object]) -> ChunkFormat:
    """Each of `layouts` is a pipeline stage's description of its bytes."""
    num_ranks = config.parallel_config.tensor_parallel_size
    lookahead = config.num_hash_lookahead_tokens
    identity = model_identity(config) | {
        "layout": layouts if len(layouts) > 1 else layouts[0],
        "chunk": [geometry.groups[0].block_tokens, geometry.slices_per_chunk, slice_bytes, num_ranks],
    }
    if not geometry.is_plain:
        identity["groups"] = [geometry.chunk_tokens, *geometry.groups]
    if speculation.has_draft_layers(config.speculative_config):
        identity["draft"] = _draft_identity(config)
    num_parts = len(layouts) * count_stage_parts(config, geometry)
    weights = model_root({name: identity[name] for name in ("weights", "random_weights")})
    return ChunkFormat(model_root(identity), geometry, lookahead, num_parts, len(layouts) * num_ranks, weights)


def model_identity(config: VllmConfig) -> dict[str, Any]:
    """Everything about the model that shapes its KV. Its name and its path are no part of that."""
    model = config.model_config
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    # The rope is built before vLLM fits a context to the memory that happens to be free.
    length = model.get_and_verify_max_len(-1) if model.original_max_model_len == -1 else model.max_model_len
    load_format = str(config.load_config.load_format)
    return {
        "vllm": vllm.__version__,
        "weights": weight_digests(_folder(config, model)),
        "random_weights": model.seed if load_format == "dummy" else None,
        "architecture": _without_provenance(model.hf_config.to_dict()),
        "dtype": str(model.dtype),
        "quantization": [model.quantization, repr(getattr(model, "quantization_config", None))],
        "cache_dtype": config.cache_config.cache_dtype,
        "sliding_window": model.get_sliding_window(),
        # Dynamic and long rope choose their frequencies by the context length.
        "rope_length": None if rope.get("rope_type", "default") in _LENGTH_FREE_ROPE else length,
        "media": _media_identity(config) if model.multimodal_config else None,
    }


def _folder(config: VllmConfig, model: ModelConfig) -> Path:
    """Where vLLM has loaded it from. Nothing is fetched."""
    if Path(model.model).exists():
        return Path(model.model)
    revision = getattr(model.revision, "resolved", model.revision)  # The commit, since a branch may have moved.
    return Path(
        huggingface_hub.snapshot_download(
            model.model,
            revision=revision,
            cache_dir=config.load_config.download_dir,
            ignore_patterns="*",
            local_files_only=True,
        )
    )


def _media_identity(config: VllmConfig) -> dict[str, Any]:
    """A key has the digest of an image as it was sent. These turn that into embeddings."""
    media = config.model_config.multimodal_config
    folder = _folder(config, config.model_config)
    settings = {name: _without_provenance(getattr(media, name)) for name in _MEDIA_SETTINGS}
    return settings | {path.name: path.read_text() for path in folder.glob("*processor_config.json")}


def _draft_identity(config: VllmConfig) -> dict[str, Any]:
    given = config.speculative_config
    draft = given.draft_model_config
    is_in_model = draft.model == config.model_config.model
    return {
        "method": given.method,
        "lookahead": config.num_hash_lookahead_tokens,
        "weights": None if is_in_model else weight_digests(_folder(config, draft)),
        "architecture": _without_provenance(draft.hf_config.to_dict()),
        "dtype": str(draft.dtype),
        "quantization": draft.quantization,
    }


def _without_provenance(value: Any) -> Any:
    if isinstance(value, dict):
        skipped = ("_name_or_path", "transformers_version")
        return {str(key): _without_provenance(item) for key, item in value.items() if key not in skipped}
    if isinstance(value, list | tuple):
        return [_without_provenance(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)
