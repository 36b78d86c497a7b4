"""LoRA adapters with random weights, for the tiny model."""

import json

import torch
from safetensors.torch import save_file


def save_adapter(folder, seed):
    torch.manual_seed(seed)
    folder.mkdir()
    shapes = {"lora_A": (4, 32), "lora_B": (512, 4)}
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.{name}.weight": torch.randn(shape) / 2
        for layer in range(4)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
