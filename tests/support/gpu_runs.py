"""For tests of whole engines on a GPU. They run apart, since other tests choose the CPU for their whole process."""

import os
from pathlib import Path

import pytest

from memplane.benchmarks.gpu_stages import DEVICE_VARIABLE

DEVICE = os.environ.get(DEVICE_VARIABLE)
SHARED_MEMORY = Path("/dev/shm")  # CUDA cannot pin a file on a disk.
in_gpu_run = pytest.mark.skipif(DEVICE is None, reason="run by `make test-gpu`")
# With the cache's size given, the share is only checked against what is free.
SMALL_CACHE = {"kv_cache_memory_bytes": 256 << 20, "max_num_seqs": 8, "gpu_memory_utilization": 0.2}


def check_device():
    from vllm.platforms import current_platform

    assert current_platform.device_type == DEVICE, f"vLLM chose {current_platform.device_type}, and not {DEVICE}"
