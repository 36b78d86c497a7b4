"""The entry point that vLLM calls, in each of its processes, to ask whether our CPU platform applies."""

import os

import torch


def platform_class() -> str | None:
    """Claim a CUDA build of vLLM that has no GPU to run on. CUDA itself is not initialised."""
    if torch.version.cuda is None:
        return None  # CPU, ROCm and XPU builds bring their own platform.

    from vllm import platforms

    if platforms.vllm_version_matches_substr("cpu") or platforms.tpu_platform_plugin():
        return None
    if not _gpus_hidden() and platforms.cuda_platform_plugin():
        return None
    return "memplane.engine.cpu.platform.TorchCpuPlatform"


def _gpus_hidden() -> bool:
    # vLLM counts GPUs through NVML, which ignores this variable. CUDA stops reading it at the first negative index.
    first_device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    return not first_device or first_device.startswith("-")
