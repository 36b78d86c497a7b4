"""How much of the GPUs each model's replicas claim. What Ray could never place is refused, since it would wait."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from memplane.cluster.config.schema import ConfigError
from memplane.engine.config import ModelConfig

_SHARED_MEMORY = 0.85  # The rest is for each process's CUDA context, which vLLM does not count.
_UTILIZATION = "gpu_memory_utilization"


class GpuShare(NamedTuple):
    model: ModelConfig
    """With its part of a GPU's memory, if it shares one."""
    num_gpus: float
    """Of each replica."""


def share_gpus(models: Sequence[ModelConfig], gpus: Sequence[int]) -> list[GpuShare]:
    """`gpus` are those of each node that has any."""
    if not gpus:
        return [GpuShare(model, 0) for model in models]
    for model in models:
        if model.num_workers > max(gpus):
            raise ConfigError(
                f"A replica of '{model.alias[0]}' needs {model.num_workers} GPUs on one node, and no node has more "
                f"than {max(gpus)}. Lower tensor_parallel_size or pipeline_parallel_size, or use larger nodes."
            )
    widths = [model.num_workers for model in models for _ in range(model.min_replicas)]
    if _fit(widths, gpus):
        return [GpuShare(model, model.num_workers) for model in models]
    if max(widths) > 1:
        raise ConfigError(
            f"The replicas need {sum(widths)} GPUs, each replica on one node, and the nodes have "
            f"{', '.join(map(str, gpus))}. Lower `replicas`, or add GPUs."
        )
    fraction = math.floor(100 / math.ceil(len(widths) / sum(gpus))) / 100
    shares = [GpuShare(_with_memory(model, _SHARED_MEMORY * fraction), fraction) for model in models]
    if round(asked := sum(model.min_replicas * _memory(model) for model, _ in shares), 6) > sum(gpus):
        raise ConfigError(
            f"{len(widths)} replicas share {sum(gpus)} GPU(s), and their {_UTILIZATION} adds up to {asked:.2f}. "
            "Lower it, or remove it for even shares."
        )
    return shares


def _fit(widths: Sequence[int], gpus: Sequence[int]) -> bool:
    """The widest first, each on the fullest node that has room."""
    free = list(gpus)
    for width in sorted(widths, reverse=True):
        if not (room := min((count for count in free if count >= width), default=0)):
            return False
        free[free.index(room)] -= width
    return True


def _with_memory(model: ModelConfig, fraction: float) -> ModelConfig:
    if model.engine_args.get(_UTILIZATION) is not None:
        return model
    return model.model_copy(update={"engine_args": model.engine_args | {_UTILIZATION: fraction}})


def _memory(model: ModelConfig) -> float:
    given: Any = model.engine_args[_UTILIZATION]
    with suppress(TypeError, ValueError):  # vLLM's parser will name that.
        return float(given)
    return 0
