"""What the CPU platform cannot run. Each is refused before it can reach a running engine and kill it."""

from typing import TYPE_CHECKING, Any

from vllm.config.compilation import CompilationMode
from vllm.exceptions import VLLMValidationError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The widths of the sampler's tables. That of stop tokens is 128, and the model's own are added to the caller's.
_MAX_LISTED_TOKENS = 1024
_MAX_STOP_TOKENS_WITH_MIN_TOKENS = 120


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


def refuse_oversized_sampling(params: Any) -> None:
    """Refuse a request whose lists would overflow the sampler's tables. vLLM finds that out only inside the engine."""
    limits = {"logit_bias": _MAX_LISTED_TOKENS, "allowed_token_ids": _MAX_LISTED_TOKENS}
    if getattr(params, "min_tokens", 0):
        limits["stop_token_ids"] = _MAX_STOP_TOKENS_WITH_MIN_TOKENS
    for name, limit in limits.items():
        if (count := len(getattr(params, name, None) or ())) > limit:
            raise VLLMValidationError(f"{name} lists {count} tokens. Send at most {limit}.", parameter=name)


def _refuse(features: dict[str, bool], *, fix: str) -> None:
    if wanted := [name for name, is_wanted in features.items() if is_wanted]:
        raise ValueError(
            f"No GPU is visible, and the CPU platform does not support {' or '.join(wanted)}. {fix}, or run on a GPU."
        )
