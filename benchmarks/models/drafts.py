"""Random draft heads for the tiny models of `families`. Transformers builds none."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModel, PreTrainedConfig

_WEIGHTS = "model.safetensors"


def add_mtp(folder: Path) -> Path:
    """Add one MTP layer to the saved "qwen3.5" family, in place and the same each time. Use it with `method: mtp`."""
    config = AutoConfig.from_pretrained(folder)
    if config.model_type != "qwen3_5_text":
        raise ValueError(f"{folder} holds a {config.model_type} model. Save the 'qwen3.5' family there.")
    config.layer_types = ["full_attention"]
    head = _random_head(config)
    head["pre_fc_norm_embedding.weight"] = torch.zeros(config.hidden_size)  # Qwen's norms add one to their weights.
    head["pre_fc_norm_hidden.weight"] = torch.zeros(config.hidden_size)
    weights = load_file(folder / _WEIGHTS) | {f"mtp.{name}": weight for name, weight in head.items()}
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / _WEIGHTS, {"format": "pt"})

    config_file = folder / "config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"mtp_num_hidden_layers": 1}, indent=2))
    return folder


def save_eagle(model: Path, folder: Path) -> Path:
    """Write an EAGLE head for the saved "llama" family. Use it with `method: eagle`, and `folder` as its `model`."""
    config = AutoConfig.from_pretrained(model)
    if config.model_type != "llama":
        raise ValueError(f"{model} holds a {config.model_type} model. Save the 'llama' family there.")
    head = _random_head(config)
    del head["norm.weight"], head["layers.0.input_layernorm.weight"]  # EAGLE has neither.
    for name in ("layers.0.self_attn.o_proj.weight", "layers.0.mlp.down_proj.weight"):
        head[name] /= 50  # With no last norm, the head's logits would be far sharper than the model's.
    config.save_pretrained(folder)
    save_file(head, folder / _WEIGHTS, {"format": "pt"})
    return folder


def _random_head(config: PreTrainedConfig) -> dict[str, Tensor]:
    """Cut `config` down to one layer. Return that layer's weights, and `fc`, which joins a token to a hidden state."""
    config.num_hidden_layers = 1
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        weights = dict(AutoModel.from_config(config).state_dict())
        weights["fc.weight"] = config.initializer_range * torch.randn(config.hidden_size, 2 * config.hidden_size)
    del weights["embed_tokens.weight"]  # A head uses the model's.
    return weights
