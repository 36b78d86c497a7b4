"""Two nodes with a replica each, behind two ingresses. The tests share them, and the last ones take them away."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest
from chats import save_chats
from live_cluster import ENVIRONMENT, MEMPLANE, LiveCluster, is_running, new_tokens, reused
from waiting import until

pytestmark = pytest.mark.nodes
TENANTS = {
    name: {"keys": [{"name": "admin", "secret": name, "roles": ["use", "admin", "curate"]}]}
    for name in ("acme", "globex")
}


def ask_ray(nodes, code):
    script = (
        f"import json, ray; ray.init({nodes.address!r}, namespace='memplane', _node_ip_address='10.77.0.1')\n{code}"
    )
    return json.loads(
        subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1]
    )


@pytest.fixture(scope="module")
def cluster(ray_nodes, tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("nodes")
    for node in ray_nodes.nodes[1:]:  # Each has its own disk at one path.
        node.mount_privately(folder / "disk")
    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": 48 << 20, "max_num_seqs": 4}
    config = {
        "http": {"replicas": 2, "max_queued": 8},
        "models": [{"name": str(tiny_model), "alias": "tiny", "replicas": 2, "engine_args": args}],
        "pool": {"dram": "192MiB", "disks": [{"path": "disk/kv", "capacity": "512MiB"}]},
        "tenants": TENANTS,
    }
    with LiveCluster(folder, config, "acme", (MEMPLANE, "up", "--address", ray_nodes.address)) as cluster:
        yield cluster


@pytest.fixture
def pair(cluster):
    """Once each reads what the other computed."""

    def shares(writer, reader):
        cluster.complete(writer, prompt := new_tokens(70), 1)
        return reused(cluster.complete(reader, prompt, 1)[1]) == {"remote": 64}

    replicas = until(lambda: len(found := cluster.replicas("tiny")) == 2 and found, 300, 1)
    until(lambda: shares(*replicas) and shares(*replicas[::-1]), 120, 0.2)
    return replicas


def shard_of(cluster, replica):
    return next(
        (each for each in cluster.http.get("/v1/cluster").json()["shards"] if each["node"] == replica["node"]), None
    )


def node_of(ray_nodes, replica):
    return next(node for node in ray_nodes.nodes[1:] if replica["pid"] in node.pids())


def send(cluster, prompt, max_tokens=4, key="acme", **fields):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return cluster.http.post("/v1/completions", json=body | fields, headers={"x-api-key": key})


def routed(cluster, prompt):
    return send(cluster, prompt).raise_for_status().json()["memplane"]


@contextmanager
def load(cluster, holder, survivor, max_tokens=1):
    """Three clients that check every answer. Two take the router's choice; one asks `survivor` for what `holder` has.

    A reply of one token is never cut off in the middle, so all of them must succeed.
    """
    prompts = [new_tokens(520) for _ in range(18)]
    expected = [cluster.complete(holder, prompt, max_tokens)[0] for prompt in prompts]
    stop, replies = threading.Event(), []

    def client(first):
        for index in range(first, 100_000, 3):
            options = {"replica": survivor["id"]} if first == 0 else {}
            reply = send(cluster, prompts[index % 18], max_tokens, memplane=options).raise_for_status().json()
            assert reply["choices"][0]["token_ids"] == expected[index % 18]
            replies.append(reply["memplane"])
            if stop.wait(0.2):
                return

    def begin():
        clients.extend(threads.submit(client, first) for first in range(3))
        return replies

    with ThreadPoolExecutor(3) as threads:
        clients = []
        try:
            yield begin
        finally:
            stop.set()
        for each in clients:
            each.result()


def until_more(replies, count):
    before = len(replies)
    until(lambda: len(replies) >= before + count, 120)


def test_a_replica_reads_what_another_node_computed_and_its_node_keeps_a_copy(cluster, pair):
    assert pair[0]["node"] != pair[1]["node"]
    expected, _ = cluster.complete(pair[0], prompt := new_tokens(1000))
    tokens, account = cluster.complete(pair[1], prompt)
    assert (tokens, reused(account), account["miss"]["cause"]) == (expected, {"remote": 960}, "end_of_prompt")
    for _ in range(2):
        cluster.complete(pair[1], new_tokens(1900), 1)  # These push it out of the engine.
    tokens, account = cluster.complete(pair[1], prompt)
    assert (tokens, reused(account)) == (expected, {"dram": 960})
    assert shard_of(cluster, pair[1])["transport"] == "tcp"
    assert " tcp " in cluster.command("status").stdout


def test_another_tenant_reads_nothing_from_any_node(cluster, pair):
    cluster.complete(pair[0], prompt := new_tokens(300))
    account = send(cluster, prompt, key="globex", memplane={"replica": pair[1]["id"]}).json()["memplane"]
    assert (reused(account), account["miss"]["cause"]) == ({}, "not_cached")


def test_through_either_ingress_a_conversation_goes_on_from_all_that_it_had(cluster, pair):
    cluster.complete(pair[1], prompt := new_tokens(700))
    for _ in range(5):
        time.sleep(0.5)
        account = routed(cluster, longer := prompt + new_tokens(128))
        assert sum(account["reused"].values()) >= len(prompt) // 64 * 64
        prompt = longer


def test_a_restarted_shard_stages_from_its_disk_and_has_no_credit_for_what_it_lost(cluster, pair):
    expected, _ = cluster.complete(pair[0], prompt := new_tokens(500))
    assert cluster.http.post("/v1/cluster/flush").json() == {"unwritten_chunks": 0}
    cluster.complete(pair[0], lost := new_tokens(500))
    os.kill(old := shard_of(cluster, pair[0])["pid"], signal.SIGKILL)
    until(lambda: (shard := shard_of(cluster, pair[0])) and shard["pid"] != old, 120)
    time.sleep(2)
    tokens, account = cluster.complete(pair[1], prompt)
    assert (tokens, reused(account)) == (expected, {"remote": 448})
    assert shard_of(cluster, pair[0])["tiers"][1]["bytes_read"] >= 7 << 20
    account = cluster.complete(pair[1], lost)[1]
    assert not reused(account) and account["miss"]["cause"] in ("evicted", "not_cached")


def test_restarted_ingresses_learn_again_who_holds_what(cluster, ray_nodes, pair):
    prompts = [new_tokens(600) for _ in range(4)]
    for prompt in prompts:
        cluster.complete(pair[0], prompt)
    details = (
        "from ray import serve; print(json.dumps(serve.context._get_global_client().get_serve_details(), default=str))"
    )
    for replica in ask_ray(ray_nodes, details)["applications"]["memplane"]["deployments"]["ingress"]["replicas"]:
        os.kill(replica["pid"], signal.SIGKILL)
    time.sleep(2)

    def is_ready():
        with suppress(httpx.TransportError):
            return cluster.http.get("/readyz").is_success

    until(is_ready, 300, 1)
    time.sleep(3)
    assert [sum(routed(cluster, prompt)["reused"].values()) for prompt in prompts] == [576] * 4


@pytest.mark.parametrize("at_once", [1, 6], ids=["paced", "in bursts"])
def test_requests_that_share_a_system_prompt_spread(cluster, pair, at_once):
    cluster.complete(pair[0], system := new_tokens(1024))
    with ThreadPoolExecutor(at_once) as threads:
        accounts = list(threads.map(lambda _: routed(cluster, system + new_tokens(70)), range(36)))
    assert min(Counter(account["replica"] for account in accounts).get(each["id"], 0) for each in pair) >= 8
    assert all(sum(account["reused"].values()) == 1024 for account in accounts)


def test_a_changing_line_at_the_top_is_named_as_the_cause_of_the_miss(cluster, pair):
    head, body, replies = new_tokens(70), new_tokens(600), []
    for stamp in range(200, 206):  # Each ingress compares with what it has seen itself.
        replies.append(send(cluster, [*head, stamp, *body]))
    reply = next(each for each in replies if each.json()["memplane"]["miss"]["cause"] == "diverged")
    assert reply.json()["memplane"]["miss"] == {"cause": "diverged", "at_token": 64, "diverged_at_token": 70}
    listed = [record["id"] for record in cluster.http.get("/v1/requests?limit=6").json()["data"]]
    assert listed == [each.headers["x-request-id"] for each in reversed(replies)]
    record = cluster.http.get(f"/v1/requests/{reply.headers['x-request-id']}").json()
    assert record["miss"] == reply.json()["memplane"]["miss"]


def test_overload_gets_a_429_and_a_quiet_tenant_is_still_served(cluster, pair):
    with ThreadPoolExecutor(60) as threads:
        flood = [threads.submit(send, cluster, new_tokens(10), 40, stream=True) for _ in range(60)]
        until(lambda: any(each.done() and each.result().status_code == 429 for each in flood))
        assert send(cluster, new_tokens(10), key="globex").status_code == 200
        assert not all(each.done() for each in flood)
    replies = [each.result() for each in flood]
    assert {reply.status_code for reply in replies} == {200, 429}
    for reply in replies:
        if reply.is_error:
            assert int(reply.headers["retry-after"]) >= 1 and reply.json()["error"]["type"] == "rate_limit_error"
        else:
            assert reply.text.endswith("data: [DONE]\n\n") and '"error"' not in reply.text


@contextmanager
def frozen_shard(cluster, node, replica):
    os.kill(pid := shard_of(cluster, replica)["pid"], signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextmanager
def frozen_node(cluster, node, replica):
    node.send(signal.SIGSTOP)
    try:
        yield
    finally:
        node.send(signal.SIGCONT)


@contextmanager
def partition(node, rule):
    chain = "add table inet cut; add chain inet cut inbound { type filter hook input priority 0; }"
    node.run("nft", f"{chain}; add rule inet cut inbound {rule} drop")
    try:
        yield
    finally:
        node.run("nft", "delete table inet cut")


def cut_off(cluster, node, replica):
    return partition(node, "iifname eth0")


def cut_from_its_peers(cluster, node, replica):
    return partition(node, "iifname eth0 ip saddr != 10.77.0.1")


@pytest.mark.parametrize("fault", [frozen_shard, cut_from_its_peers, frozen_node, cut_off])
def test_under_load_a_holder_that_goes_silent_fails_no_request_and_changes_no_token(cluster, ray_nodes, pair, fault):
    with load(cluster, *pair) as begin:
        with fault(cluster, node_of(ray_nodes, pair[0]), pair[0]):
            until_more(replies := begin(), 24)
        until_more(replies, 6)
    assert shard_of(cluster, pair[1])["remote"]["failed_reads"]
    if fault in (frozen_node, cut_off):
        records = cluster.http.get(f"/v1/requests?limit={min(len(replies), 100)}").json()["data"]
        assert any(record["attempts"] == 2 for record in records)
    until(lambda: shard_of(cluster, pair[1])["remote"]["quarantined_bytes"] == 0, 120, 1)


def remembered(cluster, *replicas):
    """A capsule whose KV these replicas and their disks hold, and the tokens of its prompt."""
    text = "The door code is 4711. " * 30
    capsule = cluster.http.post("/v1/capsules", json={"text": text}).raise_for_status().json()["id"]
    for replica in replicas:
        reply = send(cluster, "Go on.", 1, memplane={"replica": replica["id"], "capsules": [capsule]})
    assert cluster.http.post("/v1/cluster/flush").json() == {"unwritten_chunks": 0}
    tokens = reply.json()["choices"][0]["prompt_token_ids"]
    assert all(sum(cluster.complete(replica, tokens, 1)[1]["reused"].values()) >= 256 for replica in replicas)
    return capsule, tokens


def test_a_node_that_sleeps_through_a_correction_is_named_and_purges_when_it_wakes(cluster, ray_nodes, pair):
    capsule, tokens = remembered(cluster, *pair)
    with frozen_node(cluster, node_of(ray_nodes, pair[0]), pair[0]):
        receipt = cluster.http.post(f"/v1/capsules/{capsule}/correct", json={"text": "It is 9000."}).json()
        assert receipt["pending_nodes"] == [pair[0]["node"]] and receipt["chunks_purged"] >= 4
    until(lambda: routed(cluster, new_tokens(10))["replica"] == pair[0]["id"], 60, 0.2)
    for replica in pair:
        assert sum(cluster.complete(replica, tokens, 1)[1]["reused"].values()) <= 16


def test_a_shard_with_no_replica_beside_it_leaves(cluster, ray_nodes, pair):
    start = (
        "from memplane.actors.shard import *\n"
        "open_shard(shard := ensure_shard(PoolConfig(dram='16MiB'), is_alone=False))\n"
        "ray.get(shard.__ray_call__.remote(setattr, '_unkept_s', LINGER_S - 2 * KEEP_PERIOD_S))\n"  # Most of its wait.
        "print(ray.get(shard.__ray_call__.remote(lambda _: __import__('os').getpid())))"
    )
    pid = ask_ray(ray_nodes, start)
    until(lambda: not psutil.pid_exists(pid), 120, 1)
    assert {shard["node"] for shard in cluster.http.get("/v1/cluster").json()["shards"]} == {
        each["node"] for each in pair
    }


def test_under_load_a_node_dies_and_another_takes_its_disk_its_erasure_and_its_share(cluster, ray_nodes, pair):
    (erased, erased_tokens), (_, kept_tokens) = remembered(cluster, pair[0]), remembered(cluster, pair[0])
    with load(cluster, *pair) as begin:
        until_more(replies := begin(), 3)
        (dead := node_of(ray_nodes, pair[0])).kill()
        erasure = cluster.http.post("/v1/erasures", json={"ids": [erased]}).json()
        assert (erasure["status"], erasure["pending_nodes"]) == ("pending", [pair[0]["node"]])
        ray_nodes.add_worker().mount_privately(cluster.folder / "disk", dead)
        until_more(replies, 12)
        until(lambda: len(cluster.replicas("tiny")) == 2, 400, 2)
    (new,) = [each for each in cluster.replicas("tiny") if each["id"] != pair[1]["id"]]
    until(lambda: cluster.http.get(f"/v1/erasures/{erasure['id']}").json()["status"] == "completed", 60, 0.5)
    assert reused(cluster.complete(new, erased_tokens, 1)[1]) == {}
    assert reused(cluster.complete(new, kept_tokens, 1)[1])["disk"] >= 240
    cluster.complete(pair[1], system := new_tokens(1024))
    accounts = [routed(cluster, system + new_tokens(70)) for _ in range(24)]
    assert reused(next(each for each in accounts if each["replica"] == new["id"])) == {"remote": 1024}
    assert {shard["node"] for shard in cluster.http.get("/v1/cluster").json()["shards"]} == {
        new["node"],
        pair[1]["node"],
    }


def test_a_stop_ends_all_that_is_ours_and_leaves_ray_running(cluster, ray_nodes):
    parts = cluster.http.get("/v1/cluster").json()
    ours = [psutil.Process(each["pid"]) for each in parts["replicas"] + parts["shards"]]
    ours += [engine for process in ours for engine in process.children()]
    cluster.process.terminate()
    assert cluster.process.wait(300) == 0
    until(lambda: not any(map(is_running, ours)))
    assert ask_ray(ray_nodes, "print(sum(node['Alive'] for node in ray.nodes()))") == 3


def test_a_pool_that_no_object_store_can_hold_is_refused_before_an_engine_starts(ray_nodes, tiny_model, tmp_path):
    (tmp_path / "config.yaml").write_text(json.dumps({"models": [{"name": str(tiny_model)}], "pool": {"dram": "1TiB"}}))
    command = [MEMPLANE, "up", "config.yaml", "--address", ray_nodes.address]
    run = subprocess.run(
        command, cwd=tmp_path, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 1 and "Lower pool.dram" in run.stderr
    assert "Starting engines" not in run.stdout + run.stderr


def test_a_replay_then_starts_its_own_memplane_there_and_every_node_sends_load(ray_nodes, tiny_model, tmp_path):
    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": 48 << 20}
    config = {"models": [{"name": str(tiny_model), "engine_args": args}], "pool": {"dram": "192MiB"}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    options = f"--address {ray_nodes.address} --config config.yaml --context 800 --rate 4 --json out.json"
    command = [MEMPLANE, "bench", "replay", "--trace", save_chats(tmp_path / "chats.jsonl", 3, 3), *options.split()]
    subprocess.run(command, cwd=tmp_path, env=os.environ | ENVIRONMENT, check=True, timeout=900)
    result = json.loads((tmp_path / "out.json").read_text())
    assert "from 3 load generator" in result["method"]
    figures = result["figures"]
    assert (figures["requests"], figures["failed"]) == (9, 0) and figures["resume_reuse"] > 0.8
    assert 0 < figures["correction_receipt_s"] < figures["correction_takes_hold_s"]
