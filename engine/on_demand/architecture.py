"""Which models on-demand attention suits. Training and serving ask the same question."""

from typing import Any


def why_unsuited(config: Any) -> str | None:
    """`config` is that of Transformers. Every layer must attend in the plain way, to all that came before."""

    def has(*names: str) -> bool:
        return any(getattr(config, name, None) for name in names)

    if config.get_text_config() is not config or has("is_encoder_decoder"):
        return "it is not a text-only decoder"
    kinds = set(getattr(config, "layer_types", None) or ["windowed" if has("sliding_window") else "full_attention"])
    if kinds != {"full_attention"} or not has("num_attention_heads") or has("mamba_d_state", "attention_chunk_size"):
        return "it has sliding-window, recurrent or mixed layers"
    if has("kv_lora_rank"):
        return "it uses latent attention"
    if has("alibi", "attn_logit_softcapping", "final_logit_softcapping") or config.model_type in ("bloom", "mpt"):
        return "it biases or caps its scores"
    return None
