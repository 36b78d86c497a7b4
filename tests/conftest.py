import logging
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Or OpenMP's threads spin on the core that the other test process needs.

ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(Path(__file__).with_name("support")),  # Or a fork server finds nothing to preload.
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two processes share the tests. One begins with the longest part; a file's tests share their fixtures."""
    shared = ("serving", "live")
    longest = {item for item in items if item.path.parent.name in shared or item.get_closest_marker("xdist_group")}
    for item in items:
        item.add_marker(pytest.mark.xdist_group("longest" if item in longest else item.path.stem))
    # A shared cluster runs until its process ends, so tests that start their own come before it.
    items.sort(key=lambda item: (item not in longest, item.path.parent.name in shared))


@contextmanager
def on_cpu():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # It may have read the variable already.

        from vllm.platforms import current_platform

        if not current_platform.is_cpu():
            pytest.skip("this process has already chosen a GPU; run this folder on its own")
        # vLLM looks at a model's class in a new process, to keep CUDA out of this one. That takes ten seconds.
        patch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
        yield patch


@pytest.fixture(scope="module")
def cpu_environment():
    with on_cpu() as patch:
        yield patch


@pytest.fixture(scope="session")
def cpu_context():
    """For fixtures that outlast a module."""
    return on_cpu


@pytest.fixture(scope="session")
def postgres():
    from postgres_server import PostgresServer

    with PostgresServer() as server:
        yield server


@pytest.fixture
def caplog(caplog, monkeypatch):
    """It hears our warnings, whichever tests ran earlier in this process."""
    caplog.set_level(logging.WARNING)  # vLLM's server imports a package that sets the root logger to ERROR.
    monkeypatch.setattr(logging.getLogger("memplane"), "parent", logging.root)  # The stock connector moves it.
    return caplog


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_head(tmp_path_factory, tiny_model):
    from recall_heads import train_head

    train_head(tiny_model, path := tmp_path_factory.mktemp("head") / "head.safetensors")
    return path
