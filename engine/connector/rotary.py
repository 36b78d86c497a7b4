"""Reads from the model's own code how its keys carry their position, or says why they cannot be moved."""

import importlib
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers import rotary_embedding

from memplane.kernels.rotate import Rotary

# In these, every layer caches its keys straight after one and the same rotation. Others may normalise after it, leave
# it out of some layers, or add positions in another way. vLLM runs some through Transformers, whose code for the first
# list pairs each channel with one from the other half.
HALF_SPLIT_TYPES = (
    *("llama", "mistral", "mixtral", "granite", "granitemoe", "gemma", "phi", "phi3", "stablelm", "gpt_neox"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
)
NATIVE_TYPES = (*HALF_SPLIT_TYPES, "glm4", "glm4_moe", "deepseek_v2", "deepseek_v3")
_STEADY_SCALINGS = ("default", "linear", "llama3", "yarn", "deepseek_yarn")


def find_rotary(config: VllmConfig, layer: torch.Tensor) -> Rotary:
    """`layer` is one of the cache's. Raises ValueError."""
    model = config.model_config
    ropes = list(rotary_embedding._ROPE_DICT.values())
    is_native = not model.using_transformers_backend()
    settings = model.hf_config
    if settings.model_type not in (NATIVE_TYPES if is_native else HALF_SPLIT_TYPES):
        raise ValueError(f"its architecture, {settings.model_type}, is not known to rotate every layer's keys alike")
    if settings.rope_parameters.get("rope_type") not in _STEADY_SCALINGS or (is_native and len(ropes) != 1):
        raise ValueError("its rotary frequencies vary with the layer or the context's length")
    if not layer.is_floating_point() or layer.element_size() == 1:
        raise ValueError("vLLM quantises its cache")
    return rotary_of(ropes[0], layer.shape[-1], is_latent=model.use_mla) if is_native else transformers_rotary(settings)


def rotary_of(rope: rotary_embedding.RotaryEmbedding, num_channels: int, *, is_latent: bool) -> Rotary:
    """The angles of position 1 are the frequencies, whatever scaled them. The model's own table may be rounded."""
    cos, sin = rope._compute_cos_sin_cache()[1].double().cpu().chunk(2)
    return Rotary(num_channels - rope.rotary_dim if is_latent else 0, torch.atan2(sin, cos), not rope.is_neox_style)


def transformers_rotary(settings: Any) -> Rotary:
    module = importlib.import_module(f"transformers.models.{settings.model_type}.modeling_{settings.model_type}")
    (kind,) = [value for name, value in vars(module).items() if name.endswith("RotaryEmbedding")]
    return Rotary(0, kind(settings).inv_freq.double().cpu(), is_interleaved=False)
