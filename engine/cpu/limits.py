"""What the CPU platform cannot run. Each is refused while the engine starts, not when a request first meets it."""

from typing import TYPE_CHECKING, Any

from vllm.config.compilation import CompilationMode

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def refuse_unsupported(config: "VllmConfig") -> None:
    """Raise ValueError for options and models that need kernels we lack. vLLM's runner then checks its own list."""
    parallel = config.parallel_config
    _refuse(
        {
            "speculative decoding (speculative_config)": config.speculative_config is not None,
            "a quantised KV cache (kv_cache_dtype)": config.cache_config.cache_dtype != "auto",
            "compilation (compilation_config.mode)": config.compilation_config.mode not in (None, CompilationMode.NONE),
            "pipeline parallelism (pipeline_parallel_size)": parallel.pipeline_parallel_size > 1,
            "expert parallelism (enable_expert_parallel)": parallel.enable_expert_parallel,
        },
        fix="Remove that option",
    )
    if (model := config.model_config) is not None:
        _refuse(
            {
                f"quantised weights ({model.quantization})": model.quantization is not None,
                "multi-head latent attention": model.use_mla,
                "state-space or linear-attention layers": model.is_hybrid or model.is_attention_free,
                "encoder-decoder models": model.is_encoder_decoder,
            },
            fix="Choose another model",
        )


def refuse_unsupported_attention(layer: Any) -> None:
    """Raise ValueError for a layer, given as vLLM's AttentionSelectorConfig, that is not plain causal attention."""
    _refuse(
        {
            "encoder or cross attention": layer.attn_type != "decoder",
            "bidirectional attention": layer.use_non_causal or layer.use_mm_prefix,
            "sparse attention": layer.use_sparse,
            "attention sinks": layer.has_sink,
        },
        fix="Choose another model",
    )


def _refuse(features: dict[str, bool], *, fix: str) -> None:
    if wanted := [name for name, is_wanted in features.items() if is_wanted]:
        raise ValueError(
            f"No GPU is visible, and the CPU platform does not support {' or '.join(wanted)}. {fix}, or run on a GPU."
        )
