"""Which kinds of speculative decoding keep our promises, and which of those can use the pool."""

from typing import Any

from memplane.engine.download import ModelError

_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")
_WITH_CAUSAL_KV = ("mtp", "eagle", "eagle3", "draft_model")
_EXACT_SAMPLING = ("standard", "block")
_CORPUS_OPTIONS = ("suffix_decoding_max_cached_requests", "suffix_decoding_corpus_tokens")


def confine(args: Any) -> None:
    """Takes vLLM's EngineArgs. Left to itself, its suffix method drafts from everyone's earlier replies."""
    if args.speculative_config is None and not (args.spec_method or args.spec_model or args.spec_tokens):
        return
    given = {key.replace("-", "_"): value for key, value in (args.speculative_config or {}).items()}
    if any(given.get(option) for option in _CORPUS_OPTIONS):
        raise ModelError(
            "speculative_config: a corpus of earlier replies would be shared between tenants, and no erasure could "
            f"reach it. Remove {' and '.join(_CORPUS_OPTIONS)}; each request then drafts from its own text."
        )
    if (sampling := given.get("rejection_sample_method", "standard")) not in _EXACT_SAMPLING:
        raise ModelError(
            f"speculative_config: rejection_sample_method '{sampling}' keeps tokens that the model did not choose. "
            f"Use one of {list(_EXACT_SAMPLING)}."
        )
    args.speculative_config = given | dict.fromkeys(_CORPUS_OPTIONS, 0)


def has_draft_layers(speculation: Any) -> bool:
    """Takes vLLM's SpeculativeConfig, or None. Such layers keep KV of their own."""
    return speculation is not None and speculation.method not in _WITHOUT_KV


def why_not_pooled(speculation: Any) -> str | None:
    """Only tokens that the model has accepted are ever stored."""
    if has_draft_layers(speculation) and speculation.method not in _WITH_CAUSAL_KV:
        return f"its drafts, by the method {speculation.method}, keep KV that the pool's keys do not cover"
    return None
