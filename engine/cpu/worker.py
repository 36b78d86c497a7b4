"""vLLM's CPU worker, set up to share a machine with other engines."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from memplane.engine.cpu.linear import use_onednn

_DEFAULT_KV_BYTES = 1 << 30

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_PR_SET_TIMERSLACK = 29
_TIMER_SLACK_NS = 250_000_000


class TorchCpuWorker(CPUWorker):
    def init_device(self) -> None:
        # Some of vLLM's helpers are wrapped in torch.compile, which would stall the first request that uses each.
        torch.compiler.set_stance("force_eager")
        with _late_timeouts():  # Each of Gloo's groups starts a thread that wakes a hundred times a second for nothing.
            super().init_device()
        if self.vllm_config.speculative_config is not None:
            from memplane.engine.cpu.speculation.runner import SpeculativeRunner

            self.model_runner = SpeculativeRunner(self.vllm_config, self.device)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        use_onednn(self.model_runner.model)
        if (draft := self.model_runner.get_draft_model()) is not None:
            use_onednn(draft)
        _keep_freed_memory()

    def determine_available_memory(self) -> int:
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            # Left to itself, vLLM takes nine tenths of the machine's memory.
            wanted_bytes = max(_DEFAULT_KV_BYTES, 2 * self._longest_request_bytes())
            return min(wanted_bytes, psutil.virtual_memory().available // 2)
        return super().determine_available_memory()

    def _longest_request_bytes(self) -> int:
        model = self.model_config
        parallel = self.parallel_config
        per_token = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel) * 2 * model.get_head_size()
        return model.max_model_len * per_token * model.dtype.itemsize


@contextmanager
def _late_timeouts() -> Iterator[None]:
    """Threads that start in the block may have their timeouts put off. Data on a socket still wakes them at once."""
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(_TIMER_SLACK_NS))
    try:
        yield
    finally:
        libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(0))  # Back to this thread's default.


def _keep_freed_memory() -> None:
    """Stop malloc from returning each layer's activations to the kernel, only to fault them in for the next layer."""
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # What loading freed is not needed again.
    libc.mallopt(_M_MMAP_THRESHOLD, 64 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
