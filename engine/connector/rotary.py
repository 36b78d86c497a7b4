"""Reads from the loaded model how its keys carry their position, or says why they cannot be moved."""

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers import rotary_embedding

from memplane.kernels.rotate import Rotary

# In vLLM's code for these, every layer caches its keys straight after one and the same rotation. Others may normalise
# after it, leave it out of some layers, or add positions in another way.
MODEL_TYPES = (
    *("llama", "mistral", "mixtral", "granite", "granitemoe", "gemma", "phi", "phi3", "stablelm", "gpt_neox", "gptj"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "glm4", "glm4_moe", "deepseek_v2", "deepseek_v3"),
)
_STEADY_KINDS = {"RotaryEmbedding", "Llama3RotaryEmbedding", "LinearScalingRotaryEmbedding"}
_STEADY_KINDS |= {"YaRNScalingRotaryEmbedding", "DeepseekScalingRotaryEmbedding"}


def find_rotary(config: VllmConfig, layer: torch.Tensor) -> Rotary:
    """`layer` is one of the cache's. Raises ValueError."""
    model, ropes = config.model_config, list(rotary_embedding._ROPE_DICT.values())
    if (kind := model.hf_config.model_type) not in MODEL_TYPES:
        raise ValueError(f"its architecture, {kind}, is not known to rotate every layer's keys alike")
    if len(ropes) != 1 or type(ropes[0]).__name__ not in _STEADY_KINDS:
        raise ValueError("its rotary frequencies vary with the layer or the context's length")
    if not layer.is_floating_point() or layer.element_size() == 1:
        raise ValueError("vLLM quantises its cache")
    return rotary_of(ropes[0], layer.shape[-1], is_latent=model.use_mla)


def rotary_of(rope: rotary_embedding.RotaryEmbedding, num_channels: int, *, is_latent: bool) -> Rotary:
    """The angles of position 1 are the frequencies, whatever scaled them. The model's own table may be rounded."""
    cos, sin = rope._compute_cos_sin_cache()[1].double().cpu().chunk(2)
    return Rotary(num_channels - rope.rotary_dim if is_latent else 0, torch.atan2(sin, cos), not rope.is_neox_style)
