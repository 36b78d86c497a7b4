from contextlib import contextmanager

import pytest
from forked_engines import forked_engines


@pytest.fixture(scope="module")
def start_engine(cpu_environment):
    """Start vLLM with its engine in a child process, as `vllm serve` does."""
    from vllm import LLM

    @contextmanager
    def start(model, **options):
        with forked_engines():
            llm = LLM(str(model), **({"dtype": "float32", "kv_cache_memory_bytes": 128 << 20} | options))
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()

    return start
