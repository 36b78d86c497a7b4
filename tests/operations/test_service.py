"""The release through a pod's life: probes, an upgrade, a drain and a death."""

import os
import signal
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

from memplane.actors.membership import WORKERS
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


def has_a_worker_off_the_head(cluster):
    """One that Serve sends calls to. If Ray has put them all on the head, one is killed, and is placed anew."""
    replicas = cluster.application()["deployments"][WORKERS]["replicas"]
    running = [each["pid"] for each in replicas if each["state"] == "RUNNING" and psutil.pid_exists(each["pid"])]
    if len(running) < cluster.values["config"]["workers"]:
        return False
    if any(cluster.node_of(pid) is not cluster.ray.nodes[0] for pid in running):
        return True
    os.kill(min(running), signal.SIGKILL)
    return False


def begin_order(cluster, app, shop, order):
    """Returns the workflow's id, and the node on which its first call now waits."""
    calls = [("shop.misbehave", {"how": "wait"}), ("shop.ship", {"order_id": str(order)})]
    workflow = app.workflows.submit("order", actions=[Call(tool=tool, arguments=given) for tool, given in calls])
    (marker,) = until(lambda: list(shop.folder.glob("waiting-*")))
    marker.unlink()
    return workflow.id, cluster.node_of(int(marker.name.removeprefix("waiting-")))


def test_the_workflows_of_a_node_that_dies_go_on_elsewhere_and_repeat_no_effect(cluster, app):
    until(lambda: has_a_worker_off_the_head(cluster), 300, 2)
    shop = Shop(VOLUMES / "files")
    for path in (shop.folder / "effects.jsonl", shop.folder / "go", *shop.folder.glob("waiting-*")):
        path.unlink(missing_ok=True)
    nodes = {}
    off_head = []
    while len(nodes) < 8 or not off_head:  # Serve chooses each workflow's worker at random.
        assert len(nodes) < 60, "Serve gave no workflow to a worker off the head."
        workflow_id, node = begin_order(cluster, app, shop, len(nodes))
        nodes[workflow_id] = node
        if node is not cluster.ray.nodes[0]:
            off_head.append(node)
    doomed = off_head[0]
    doomed.kill()
    (shop.folder / "go").touch()

    def outcomes():
        page = cluster.http.get("/v1/workflows?limit=100").json().get("data", [])
        ended = [each for each in page if each["id"] in nodes and each["status"] in ("succeeded", "failed")]
        found = {each["id"]: [action["status"] for action in each["actions"]] for each in ended}
        return found if len(found) == len(nodes) else None

    assert until(outcomes, 180, 1) == {
        workflow_id: ["in_doubt" if node is doomed else "executed", "executed"] for workflow_id, node in nodes.items()
    }
    expected = [{"how": "wait"}] * len(nodes) + [{"shipped": str(order)} for order in range(len(nodes))]
    assert Counter(map(str, shop.effects)) == Counter(map(str, expected))
    assert cluster.command("audit", "verify").returncode == 0


def test_the_heads_hook_returns_once_no_request_runs(cluster):
    cluster.pre_stop(cluster.ray.nodes[0])
    assert [replica["running"] for replica in cluster.replicas("tiny")][:1] == [0]
