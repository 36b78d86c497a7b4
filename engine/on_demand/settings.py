"""Checks that a recall head and an engine's options fit together, and tells vLLM to use our scheduler and worker."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.outputs import ModelRunnerOutput

from memplane.engine.config import OnDemandConfig
from memplane.engine.download import ModelError, weight_digests
from memplane.engine.on_demand.architecture import why_unsuited
from memplane.engine.on_demand.head import load_head
from memplane.engine.on_demand.ngram_matches import NgramMatches

_KEY = "memplane_on_demand"
_PACKAGE = "memplane.engine.on_demand"
_CUDA_BACKENDS = (AttentionBackendEnum.FLASH_ATTN, AttentionBackendEnum.TRITON_ATTN)
_CACHE_TYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")


class GateRequest(NamedTuple):
    """To the head: may this request's step be local?"""

    threshold: float
    matches: NgramMatches


Plan = dict[str, GateRequest | None]
"""A step's on-demand requests. It rides on vLLM's SchedulerOutput."""


@dataclass(slots=True)
class GatedOutput(ModelRunnerOutput):
    local_req_ids: set[str] = field(default_factory=set)


class Settings(NamedTuple):
    head: str
    window: int
    sinks: int
    threshold: float
    decides_late: bool

    @property
    def local_tokens(self) -> int:
        return self.sinks + self.window


def settings_of(config: VllmConfig) -> Settings:
    return Settings(**config.additional_config[_KEY])


def install(args: EngineArgs, given: OnDemandConfig) -> None:
    _refuse(
        {
            "speculative decoding": args.speculative_config,
            "async_scheduling": args.async_scheduling,
            "scheduler_cls": args.scheduler_cls,
            "worker_cls": args.worker_cls != "auto",
        }
    )
    _, metadata = load_head(given.head)
    if metadata.weights != weight_digests(Path(args.model)):
        raise ModelError(
            f"The recall head {given.head} was trained for other weights, those of {metadata.model}. "
            "Make one for this model with `memplane oda train`."
        )
    if given.window not in (None, metadata.window):
        raise ModelError(
            f"The recall head {given.head} was trained for a window of {metadata.window}, "
            f"and `window` is {given.window}. Remove `window`, or train a head with --window {given.window}."
        )
    threshold = metadata.threshold if given.threshold is None else given.threshold
    settings = Settings(str(given.head), metadata.window, metadata.sinks, threshold, metadata.decides_late)
    args.additional_config = {**args.additional_config, _KEY: settings._asdict()}
    args.scheduler_cls = f"{_PACKAGE}.scheduler.OnDemandScheduler"
    args.async_scheduling = False
    args.worker_cls = f"{_PACKAGE}.{'cpu_worker.CpuWorker' if current_platform.is_cpu() else 'cuda_worker.CudaWorker'}"


def complete(config: VllmConfig) -> None:
    """What can be known only once vLLM has filled in its defaults."""
    if reason := why_unsuited(config.model_config.hf_config):
        raise ModelError(
            f"On-demand attention cannot serve this model, because {reason}. Remove `on_demand_attention`."
        )
    parallel = config.parallel_config
    compilation = config.compilation_config
    _refuse(
        {
            "speculative decoding": config.speculative_config,
            "pipeline_parallel_size": parallel.pipeline_parallel_size > 1,
            "decode_context_parallel_size": parallel.decode_context_parallel_size > 1,
            "prefill_context_parallel_size": parallel.prefill_context_parallel_size > 1,
            "that kv_cache_dtype": config.cache_config.cache_dtype not in _CACHE_TYPES,
            "that attention_backend": config.attention_config.backend not in (None, *_CUDA_BACKENDS),
            "cudagraph_mode FULL": compilation.cudagraph_mode == CUDAGraphMode.FULL,
            "fuse_attn_quant": compilation.pass_config.fuse_attn_quant,
        }
    )
    if not current_platform.is_cpu() and config.attention_config.backend is None:
        is_16_bit = config.model_config.dtype.itemsize == 2 and not config.cache_config.cache_dtype.startswith("fp8")
        flash, triton = _CUDA_BACKENDS
        config.attention_config.backend = flash if is_16_bit and current_platform.has_device_capability(80) else triton


def _refuse(conflicts: dict[str, Any]) -> None:
    if found := [name for name, is_set in conflicts.items() if is_set]:
        raise ModelError(f"on_demand_attention does not work with {' or '.join(found)}. Remove one or the other.")
