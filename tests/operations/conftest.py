"""The chart's RayService on two nodes, with PostgreSQL, for all the tests of this folder. The last ones take nodes."""

import pytest
from ray_service import RayService
from shop import PERMIT_ALL, RULES, SERVER, SHIP_RULE

from memplane.benchmarks import namespaces
from memplane.cluster.client import Client

SECRET = {"APP_KEY": "key-of-the-app", "ADMIN_KEY": "key-of-the-admin"}


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, tiny_model, postgres):
    if not namespaces.is_inside():
        pytest.fail("Run these with `make test-cluster`.")
    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": "48M"}
    note = {"tool": "shop.note", "arguments": {"text": {}}, "approval": True}
    config = {
        "http": {"replicas": 2},
        "models": [{"name": str(tiny_model), "alias": "tiny", "replicas": 2, "engine_args": args}],
        "workers": 3,
        "tools": {"shop": {"command": ["python", SERVER], "idempotency_keys": {"ship": "request_id"}}},
        "policy": "policy.cedar",
        "templates": {"order": {"allow": [RULES[2], SHIP_RULE, note]}, "answer": {"limits": {"answer_tokens": 40}}},
    }
    worker = {"cpu": 1, "dram": "192Mi", "disk": {"capacity": "512Mi"}}
    values = {"config": config, "files": {"policy.cedar": PERMIT_ALL}, "worker": worker}
    values["env"] = {"RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": 1}  # So that the logs hold at once all that they will.
    secret = SECRET | {"DATABASE_URL": postgres.new_database()}
    with RayService(tmp_path_factory.mktemp("volumes"), values, secret) as cluster:
        yield cluster


@pytest.fixture
def app(cluster):
    with Client(cluster.url, SECRET["APP_KEY"]) as client:
        yield client


@pytest.fixture
def admin(cluster):
    with Client(cluster.url, SECRET["ADMIN_KEY"]) as client:
        yield client
