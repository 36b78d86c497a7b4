"""A model's LoRA adapters: those under `lora_modules`, numbered as vLLM's own server numbers them."""

import argparse
from pathlib import Path

from blake3 import blake3
from vllm.lora.request import LoRARequest

from memplane.engine.download import ModelError


def adapter_requests(args: argparse.Namespace) -> list[LoRARequest]:
    return [
        LoRARequest(module.name, number, module.path, is_3d_lora_weight=module.is_3d_lora_weight)
        for number, module in enumerate(args.lora_modules or (), 1)
    ]


def adapter_digest(request: LoRARequest, args: argparse.Namespace) -> str:
    """Of its content, and of how it is applied. Its name and its path are no part of that."""
    folder = Path(request.lora_path)
    if not (folder / "adapter_config.json").is_file():
        raise ModelError(f"{folder} holds no adapter_config.json. Give lora_modules the folder of a PEFT adapter.")
    digests = [blake3().update_mmap(path).hexdigest() for path in sorted(folder.glob("adapter_*")) if path.is_file()]
    settings = request.is_3d_lora_weight, args.lora_dtype, args.lora_target_modules, args.enable_tower_connector_lora
    return blake3(repr((digests, settings)).encode()).hexdigest()
