"""One cluster with no Ray for all the tests of this folder: four real engines, and all else in this process."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from live_cluster import TENANTS
from local_cluster import LocalCluster
from tiny_models import SMALL, save_tiny_model


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, cpu_context, tiny_model, tiny_head):
    folder = tmp_path_factory.mktemp("serving")
    windowed = save_tiny_model(folder / "windowed", "mistral", sliding_window=48)
    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": 192 << 20}
    on_demand = {"on_demand_attention": {"head": str(tiny_head), "cost_fallback": False}}
    config = {
        "models": [
            {"name": SMALL, "alias": "small", "replicas": 2, "engine_args": args | {"tool_call_parser": "hermes"}},
            {"name": str(tiny_model), "alias": ["tiny", "org/tiny"], "engine_args": args} | on_demand,
            {"name": str(windowed), "alias": "windowed", "engine_args": args},
        ],
        "pool": {"dram": "128MiB", "disks": [{"path": "kv", "capacity": "2GiB"}]},
        "tenants": TENANTS,
    }
    with cpu_context(), LocalCluster(folder, config, key="acme-admin") as cluster:
        yield cluster


@pytest.fixture
def gpt(cluster):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="acme-app", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(cluster):
    with anthropic.Anthropic(base_url=cluster.url, api_key="acme-app", max_retries=0) as client:
        yield client


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads
