"""One real cluster for all the tests of this folder. Its four replicas start together."""

import shutil

import anthropic
import openai
import pytest
import yaml
from live_cluster import LiveCluster
from tiny_models import SMALL, save_tiny_model

from memplane.cli.demo import EXAMPLE

KEYS = {
    "acme": {"admin": ["use", "admin"], "app": ["use"], "reviewer": ["approve"]},
    "globex": {"admin": ["use", "admin"]},
}


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("live")
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
    windowed = save_tiny_model(folder / "windowed", "mistral", sliding_window=48)
    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": 192 << 20}
    config = yaml.safe_load((folder / "memplane.yaml").read_text()) | {
        "models": [
            {"name": SMALL, "alias": "small", "replicas": 2, "engine_args": args | {"tool_call_parser": "hermes"}},
            {"name": str(tiny_model), "alias": ["tiny", "org/tiny"], "engine_args": args},
            {"name": str(windowed), "alias": "windowed", "engine_args": args},
        ],
        "pool": {"dram": "128MiB", "disks": [{"path": "kv", "capacity": "2GiB"}]},
        "tenants": {
            tenant: {
                "keys": [{"name": key, "secret": f"{tenant}-{key}", "roles": roles} for key, roles in keys.items()]
            }
            for tenant, keys in KEYS.items()
        },
    }
    with LiveCluster(folder, config, key="acme-admin") as cluster:
        yield cluster


@pytest.fixture
def gpt(cluster):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="acme-app", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(cluster):
    with anthropic.Anthropic(base_url=cluster.url, api_key="acme-app", max_retries=0) as client:
        yield client
