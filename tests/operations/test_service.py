"""The release through a pod's life: probes, an upgrade, a drain and a death."""

import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest
from chart import container, groups, render
from live_cluster import MEMPLANE, new_tokens, reused
from ray_service import VOLUMES
from shop import Shop
from waiting import until

from memplane.cluster.client import Call

pytestmark = pytest.mark.nodes
FORBID_SHIPPING = 'forbid(principal, action == Action::"shop.ship", resource);'


@contextmanager
def load(cluster):
    """Streams on prompts that every node holds. None may fail, change its tokens or be computed again."""
    prompts, is_over = [new_tokens(200) for _ in range(2)], threading.Event()
    for replica in cluster.replicas("tiny"):
        expected = [cluster.complete(replica, prompt, 12)[0] for prompt in prompts]

    def send(index):
        body = {"prompt": prompts[index], "max_tokens": 12, "temperature": 0, "ignore_eos": True}
        for count in range(1, 2000):
            reply = (
                cluster.http.post("/v1/completions", json=body | {"return_token_ids": True}).raise_for_status().json()
            )
            assert (reply["choices"][0]["token_ids"], sum(reused(reply["memplane"]).values())) == (expected[index], 192)
            if is_over.wait(0.5):
                return count

    with ThreadPoolExecutor(2) as threads:
        clients = [threads.submit(send, index) for index in range(2)]
        try:
            yield
        finally:
            is_over.set()
        assert all(client.result() > 3 for client in clients)


def probe(node, group, kind):
    wanted = container(group)[kind]["httpGet"]
    return httpx.get(f"http://{node.ip}:{wanted['port']}{wanted['path']}", trust_env=False, timeout=30).status_code


def test_every_probe_passes_with_no_token_and_ray_itself_takes_no_call_without_one(cluster):
    head, workers = groups(cluster.objects)
    for node, group in zip(cluster.ray.nodes, [head, workers, workers], strict=True):
        assert [probe(node, group, f"{kind}Probe") for kind in ("startup", "liveness", "readiness")] == [200] * 3
        assert httpx.get(f"http://{node.ip}:8000/v1/models", trust_env=False).status_code == 401
    assert cluster.dashboard.get("/api/serve/applications/", headers={"authorization": ""}).status_code == 401


def test_the_doctor_passes_in_a_workers_pod(cluster, capfd):
    cluster.ray.nodes[1].run(MEMPLANE, "doctor", VOLUMES / "files/memplane.yaml")
    assert "a trial read by NIXL came over tcp" in capfd.readouterr().out


@pytest.mark.soak
def test_an_upgrade_under_load_replaces_every_replica_fails_no_request_and_keeps_the_pool_warm(cluster, app):
    before, files = {replica["id"] for replica in cluster.replicas("tiny")}, cluster.values["files"]
    with load(cluster):
        cluster.apply(render(**cluster.values | {"files": {"policy.cedar": files["policy.cedar"] + FORBID_SHIPPING}}))
    assert len(after := {replica["id"] for replica in cluster.replicas("tiny")}) == 2 and not after & before
    workflow = app.workflows.submit("order", actions=[Call(tool="shop.ship", arguments={"order_id": "new"})])
    assert app.workflows.wait(workflow.id).actions[0].status == "denied"


def test_a_drain_under_load_replaces_the_replica_fails_no_request_and_leaves_its_kv_on_disk(cluster):
    leaving = cluster.replicas("tiny")[0]
    node = cluster.node_of(leaving["pid"])
    with load(cluster), ThreadPoolExecutor(1) as kubelet:
        hook = kubelet.submit(cluster.pre_stop, node)
        cluster.complete(leaving, new_tokens(200), 1)
        cluster.add_worker()
        hook.result()
        with pytest.raises(httpx.ConnectError):
            probe(node, groups(cluster.objects)[1], "readinessProbe")
        (shard,) = [
            each for each in cluster.http.get("/v1/cluster").json()["shards"] if each["node"] == leaving["node"]
        ]
        node.kill()
        until(lambda: cluster.application()["status"] == "RUNNING", 300, 2)
        time.sleep(2)
    assert leaving["id"] not in [replica["id"] for replica in cluster.replicas("tiny")]
    assert shard["pending_writes"] == 0 and shard["tiers"][1]["chunks"] >= shard["tiers"][0]["chunks"] > 0


def node_with_a_worker(cluster):
    """Not the head. If Ray has put them all there, one is killed, and is placed anew."""
    pids = {worker["pid"] for worker in cluster.http.get("/v1/cluster").json().get("workers", [])}
    if len(pids := set(filter(psutil.pid_exists, pids))) < cluster.values["config"]["workers"]:
        return None
    return next((node for node in cluster.ray.nodes[1:] if pids & set(node.pids())), None) or os.kill(min(pids), 9)


def test_the_workflows_of_a_node_that_dies_go_on_elsewhere_and_repeat_no_effect(cluster, app):
    doomed = until(lambda: node_with_a_worker(cluster), 300, 2)
    shop, count, ids = Shop(VOLUMES / "files"), 24, set()
    (shop.folder / "effects.jsonl").unlink(missing_ok=True)
    for marker in shop.folder.glob("waiting-*"):
        marker.unlink()
    for order in range(count):
        calls = [("shop.misbehave", {"how": "wait"}), ("shop.ship", {"order_id": str(order)})]
        ids.add(app.workflows.submit("order", actions=[Call(tool=tool, arguments=given) for tool, given in calls]).id)
    until(lambda: len(shop.effects) == count)
    # Serve chooses the workers. It may give every workflow to one node, and that may be the head.
    servers = {int(marker.name.removeprefix("waiting-")) for marker in shop.folder.glob("waiting-*")}
    busy = [node for node in cluster.ray.nodes[1:] if servers & set(node.pids())]
    (busy[0] if busy else doomed).kill()
    (shop.folder / "go").touch()

    def ended():
        page = cluster.http.get("/v1/workflows?limit=100").json().get("data", [])
        workflows = [each for each in page if each["id"] in ids]
        return all(each["status"] in ("succeeded", "failed") for each in workflows) and workflows

    outcomes = Counter(tuple(action["status"] for action in each["actions"]) for each in until(ended, 180, 1))
    assert outcomes.keys() - {("executed", "executed")} == ({("in_doubt", "executed")} if busy else set())
    expected = [{"how": "wait"}] * count + [{"shipped": str(order)} for order in range(count)]
    assert Counter(map(str, shop.effects)) == Counter(map(str, expected))
    assert cluster.command("audit", "verify").returncode == 0


def test_the_heads_hook_returns_once_no_request_runs(cluster):
    cluster.pre_stop(cluster.ray.nodes[0])
    assert [replica["running"] for replica in cluster.replicas("tiny")][:1] == [0]
