"""What the CPU platform cannot run. Each is refused before it can reach a running engine and kill it."""

from functools import cache
from typing import TYPE_CHECKING, Any

from vllm.config.compilation import CompilationMode
from vllm.exceptions import VLLMValidationError

from memplane.engine import gpus

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The widths of the sampler's tables. That of stop tokens is 128, and the model's own are added to the caller's.
_MAX_LISTED_TOKENS = 1024
_MAX_STOP_TOKENS_WITH_MIN_TOKENS = 120

_SPECULATIVE_METHODS = ("ngram", "mtp", "eagle", "draft_model")
_DRAFTERS = ("MTPSpeculator", "EagleSpeculator", "StandaloneARSpeculator")  # vLLM's names for those that we follow.


def refuse_unsupported(config: "VllmConfig") -> None:
    """Raise ValueError for options and models that need kernels we lack. vLLM's runner then checks its own list."""
    if reason := gpus.why_unseen():
        raise ValueError(reason)
    parallel = config.parallel_config
    _refuse(
        {
            "a quantised KV cache (kv_cache_dtype)": config.cache_config.cache_dtype != "auto",
            "compilation (compilation_config.mode)": config.compilation_config.mode not in (None, CompilationMode.NONE),
            "expert parallelism (enable_expert_parallel)": parallel.enable_expert_parallel,
        },
        fix="Remove that option",
    )
    if (model := config.model_config) is not None:
        _refuse(
            {
                f"quantised weights ({model.quantization})": model.quantization is not None,
                "models with no attention layer": model.is_attention_free,
                "encoder-decoder models": model.is_encoder_decoder,
            },
            fix="Choose another model",
        )
    if config.speculative_config is not None:
        _refuse_unsupported_speculation(config)
        _lift_refusal_of_speculation(config.__class__)


def _refuse_unsupported_speculation(config: "VllmConfig") -> None:
    speculation = config.speculative_config
    method = speculation.custom_method or speculation.method
    _refuse(
        {f"speculative decoding by the method '{method}'": method not in _SPECULATIVE_METHODS},
        fix=f"Use one of {list(_SPECULATIVE_METHODS)}",
    )
    model = config.model_config
    parallel = config.parallel_config
    sampling = speculation.rejection_sample_method
    options = {
        "pipeline parallelism (pipeline_parallel_size)": parallel.pipeline_parallel_size > 1,
        "data parallelism (data_parallel_size)": parallel.data_parallel_size > 1,
        "a pooling model": model.runner_type == "pooling",
        "watermarks (watermark_config)": config.watermark_config is not None,
        "return_sampling_mask": model.return_sampling_mask,
        "enable_trace_replay": model.enable_trace_replay,
        "kv_sharing_fast_prefill": config.cache_config.kv_sharing_fast_prefill,
        "use_replayssm": config.cache_config.use_replayssm,
        f"rejection_sample_method '{sampling}'": sampling not in ("standard", "block"),
        "enable_adaptive_verification": speculation.enable_adaptive_verification,
        "parallel_drafting": speculation.parallel_drafting,
        "prefill_context_kv_only": speculation.prefill_context_kv_only,
    }
    if method != "ngram":
        draft = speculation.draft_model_config
        drafter = speculation.speculator_config.speculator_class.rpartition(".")[2]
        options |= {
            f"this model's kind of draft head ({drafter})": drafter not in _DRAFTERS,
            "a draft model and images or audio (language_model_only turns them off)": model.supports_multimodal_inputs,
            "a recurrent draft model": method == "draft_model" and (draft.is_hybrid or draft.is_attention_free),
            "a quantised draft model": draft.quantization is not None,
            "draft_lm_head_quantization": speculation.draft_lm_head_quantization is not None,
            "a quantised KV cache for the draft (kv_cache_dtype)": speculation.kv_cache_dtype not in (None, "auto"),
            "draft_tensor_parallel_size": speculation.draft_tensor_parallel_size != parallel.tensor_parallel_size,
        }
    _refuse(
        {f"speculative decoding with {name}": is_wanted for name, is_wanted in options.items()},
        fix="Remove one of the two",
    )


@cache
def _lift_refusal_of_speculation(config_class: Any) -> None:
    """vLLM lists what its own CPU runner lacks, and gives a platform no way to say that it brings another runner."""
    listed = config_class._get_standalone_cpu_model_runner_unsupported_features

    def still_unsupported(config: "VllmConfig") -> list[str]:
        return [feature for feature in listed(config) if feature != "speculative decoding"]

    config_class._get_standalone_cpu_model_runner_unsupported_features = still_unsupported


def refuse_drafts_longer_than_a_block(num_drafts: int, block_size: int) -> None:
    """For recurrent layers. vLLM gives a step one new block for their state, so it may cross one boundary at most."""
    _refuse(
        {f"{num_drafts} drafts with recurrent layers in blocks of {block_size} tokens": num_drafts >= block_size},
        fix=f"Set num_speculative_tokens below {block_size}",
    )


def refuse_unsupported_attention(layer: Any) -> None:
    """Raise ValueError for a layer, given as vLLM's AttentionSelectorConfig, that is not plain causal attention."""
    _refuse(
        {
            "encoder or cross attention": layer.attn_type != "decoder",
            "bidirectional attention": layer.use_non_causal or layer.use_mm_prefix,
            "sparse attention": layer.use_sparse,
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
