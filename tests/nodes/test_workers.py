"""Workflow workers on several nodes, over PostgreSQL."""

from collections import Counter

import pytest
from live_cluster import MEMPLANE, LiveCluster
from shop import PERMIT_ALL, RULES, SERVER, SHIP_RULE, Shop
from waiting import until

pytestmark = pytest.mark.nodes


def test_the_workflows_of_a_node_that_dies_go_on_elsewhere_and_repeat_no_effect(
    ray_nodes, postgres, tmp_path, tiny_model
):
    (tmp_path / "policy.cedar").write_text(PERMIT_ALL)
    args = {"dtype": "float32", "max_model_len": 256, "kv_cache_memory_bytes": 48 << 20}
    config = {
        "models": [{"name": str(tiny_model), "engine_args": args}],
        "pool": {"dram": "64MiB"},
        "database": postgres.new_database(),
        "workers": 3,
        "tools": {"shop": {"command": ["python", SERVER], "idempotency_keys": {"ship": "request_id"}}},
        "policy": "policy.cedar",
        "templates": {"order": {"allow": [RULES[2], SHIP_RULE]}},
    }
    shop, count = Shop(tmp_path), 24
    with LiveCluster(tmp_path, config, command=(MEMPLANE, "up", "--address", ray_nodes.address)) as cluster:
        for order in range(count):
            calls = [("shop.misbehave", {"how": "wait"}), ("shop.ship", {"order_id": str(order)})]
            body = {"template": "order", "actions": [{"tool": tool, "arguments": given} for tool, given in calls]}
            cluster.http.post("/v1/workflows", json=body).raise_for_status()
        until(lambda: len(shop.effects) == count)
        pids = {worker["pid"] for worker in cluster.http.get("/v1/cluster").json()["workers"]}
        next(node for node in ray_nodes.nodes[1:] if pids & set(node.pids())).kill()
        (tmp_path / "go").touch()

        def ended():
            workflows = cluster.http.get("/v1/workflows?limit=100").json().get("data", [])
            return all(each["status"] in ("succeeded", "failed") for each in workflows) and workflows

        outcomes = Counter(tuple(action["status"] for action in each["actions"]) for each in until(ended, 180, 1))
        assert outcomes.keys() == {("executed", "executed"), ("in_doubt", "executed")}
        expected = [{"how": "wait"}] * count + [{"shipped": str(order)} for order in range(count)]
        assert Counter(map(str, shop.effects)) == Counter(map(str, expected))
        assert cluster.command("audit", "verify").returncode == 0
