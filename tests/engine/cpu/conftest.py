from contextlib import contextmanager

import pytest

ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(scope="module")
def cpu_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # It may have read the variable already.

        from vllm.platforms import current_platform

        if not current_platform.is_cpu():
            pytest.skip("this process has already chosen a GPU; run this folder on its own")
        yield patch


@pytest.fixture(scope="module")
def start_engine(cpu_environment):
    """Start vLLM with its engine in a child process, as `vllm serve` does."""
    from vllm import LLM

    @contextmanager
    def start(model, **options):
        llm = LLM(str(model), **({"dtype": "float32", "kv_cache_memory_bytes": 128 << 20} | options))
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()

    return start
