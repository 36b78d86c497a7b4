"""The highly available profile on namespace nodes, with Redis: a start in an outage, deaths, and an upgrade."""

import json
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest
from chart import container, groups, one, render
from live_cluster import client_of_every_ingress, new_tokens, reused
from programs import program
from ray_service import RayService
from shop import PERMIT_ALL, SERVER, SHIP_RULE
from waiting import until

from memplane.actors.mounted_secret import FOLDER_VARIABLE, secret_digest
from memplane.benchmarks import namespaces
from memplane.cluster.client import Call, Client
from memplane.cluster.launch.preflight import free_port

pytestmark = [pytest.mark.nodes, pytest.mark.soak]
OUTAGE_S = 75  # By default, Ray's processes give a head up after 60.
SECRET = {"APP_KEY": "key-of-the-app", "ADMIN_KEY": "key-of-the-admin"}
NUM_TOKENS = 24


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    if not namespaces.is_inside():
        pytest.fail("Run these with `make test-soak`.")
    port = free_port()
    options = ["--bind", namespaces.HEAD_IP, "--port", str(port), "--protected-mode", "no", "--save", ""]
    folder = tmp_path_factory.mktemp("redis")
    with subprocess.Popen([program("redis-server"), *options], cwd=folder, stdout=subprocess.DEVNULL) as server:
        yield f"{namespaces.HEAD_IP}:{port}"
        server.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model, postgres, redis):
    """It starts while its database is away, for more than Serve's three tries. The tool server `crm` stays away."""
    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": "48M"}
    config = {
        "models": [{"name": str(tiny_model), "alias": "tiny", "replicas": 2, "engine_args": args}],
        "workers": 1,
        "tools": {
            "shop": {"command": ["python", SERVER], "idempotency_keys": {"ship": "request_id"}},
            "crm": {"url": f"http://127.0.0.1:{free_port()}/mcp"},
        },
        "policy": "policy.cedar",
        "templates": {"order": {"allow": [SHIP_RULE]}, "greet": {"allow": [{"tool": "crm.greet"}]}},
    }
    values = {"config": config, "files": {"policy.cedar": PERMIT_ALL}, "head": {"redis": {"address": redis}}}
    values["worker"] = {"cpu": 1, "dram": "192Mi", "disk": {"capacity": "512Mi"}}
    secret = SECRET | {"DATABASE_URL": postgres.new_database()}

    def end_outage(cluster):
        tried = set()

        def has_failed_often():
            upkeep = cluster.application()["deployments"].get("upkeep", {"replicas": [], "message": ""})
            tried.update(replica["replica_id"] for replica in upkeep["replicas"])
            return len(tried) > 4 and "cannot be opened" in upkeep["message"]

        try:
            until(has_failed_often, 400, 1)
        finally:
            postgres.start()

    postgres.stop()
    with RayService(tmp_path_factory.mktemp("volumes"), values, secret, ["ha"], end_outage) as cluster:
        cluster.url = url_of(cluster.ray.nodes[1])  # The Service leaves the head out.
        cluster.http = client_of_every_ingress(cluster.url, cluster.key)
        yield cluster


def url_of(node):
    return f"http://{node.ip}:8000"


def ingresses(cluster):
    replicas = cluster.application()["deployments"]["ingress"]["replicas"]
    return [replica for replica in replicas if replica["state"] == "RUNNING"]


def passes(cluster, node, kind):
    probe = container(groups(cluster.objects)[1])[kind]
    url = f"http://{node.ip}:{probe['httpGet']['port']}{probe['httpGet']['path']}"
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, timeout=probe["timeoutSeconds"]).is_success
    return False


def stream(http, prompt):
    body = {"prompt": prompt, "max_tokens": NUM_TOKENS, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    lines = http.post("/v1/completions", json=body | {"stream": True}).raise_for_status().text.split("\n\n")
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    return [token for event in events for choice in event["choices"] for token in choice["token_ids"]]


@contextmanager
def load(cluster, choose_node):
    """Two clients' streams, each to the node that is chosen for it. None may fail or change its tokens."""
    clients = {node: client_of_every_ingress(url_of(node), cluster.key) for node in cluster.ray.nodes[1:]}
    prompts = [new_tokens(200) for _ in range(2)]
    expected = [stream(cluster.http, prompt) for prompt in prompts]
    is_over = threading.Event()

    def send(index):
        times_s = []
        while not is_over.wait(0.5) and len(times_s) < 2000:
            began_s = time.monotonic()
            assert stream(clients[choose_node(index)], prompts[index]) == expected[index]
            times_s.append(time.monotonic() - began_s)
        return times_s

    assert len(expected[0]) == NUM_TOKENS
    with ThreadPoolExecutor(2) as threads:
        senders = [threads.submit(send, index) for index in range(2)]
        try:
            yield
        finally:
            is_over.set()
        times_s = [each for sender in senders for each in sender.result()]
    print(f"{len(times_s)} streams, none failed, and the longest took {max(times_s):.1f} s")
    assert len(times_s) > 6


def outcome(cluster, template, tool, **arguments):
    with Client(cluster.url, SECRET["APP_KEY"]) as app:
        workflow = app.workflows.submit(template, actions=[Call(tool=tool, arguments=arguments)])
        return app.workflows.wait(workflow.id).actions[0].status


def test_it_starts_once_the_database_is_back_and_an_absent_tool_stops_only_its_template(cluster):
    assert outcome(cluster, "order", "shop.ship", order_id="1") == "executed"
    assert outcome(cluster, "greet", "crm.greet") == "failed"
    assert sorted(each["node_ip"] for each in ingresses(cluster)) == [node.ip for node in cluster.ray.nodes[1:]]


def test_serving_goes_on_without_the_head_and_the_cluster_is_whole_once_it_is_back(cluster):
    workers = cluster.ray.nodes[1:]
    replicas = cluster.replicas("tiny")
    order = {"template": "order", "actions": [{"tool": "shop.ship", "arguments": {"order_id": "3"}}]}
    with load(cluster, lambda index: workers[index]), ThreadPoolExecutor(1) as thread:
        cluster.ray.nodes[0].kill()
        submission = thread.submit(cluster.http.post, "/v1/workflows", json=order)
        back_s = time.monotonic() + OUTAGE_S
        while time.monotonic() < back_s:
            for node in workers:
                assert passes(cluster, node, "livenessProbe") and passes(cluster, node, "readinessProbe")
                with client_of_every_ingress(url_of(node), cluster.key) as http:
                    status = http.get("/v1/cluster", timeout=20).json()
                    assert [len(status[part]) for part in ("replicas", "shards", "workers")] == [2, 2, 1]
                    assert "memplane_pool_enabled" in http.get("/metrics", timeout=20).text
            time.sleep(5)
        cluster.complete(replicas[0], prompt := new_tokens(200), 1)
        until(lambda: reused(cluster.complete(replicas[1], prompt, 1)[1]), 20)
        note = cluster.http.post("/v1/capsules", json={"text": "Ann likes tea.", "subject": "ann"})
        assert note.is_success, note.text

        cluster.ray.start_head()
        began_s = time.monotonic()
        until(lambda: is_whole(cluster), 300, 2)
        print(f"Whole {time.monotonic() - began_s:.0f} s after the head's start")
        assert outcome(cluster, "order", "shop.ship", order_id="2") == "executed"
    assert {each["pid"] for each in cluster.replicas("tiny")} == {each["pid"] for each in replicas}
    assert submission.result().status_code == 503


def is_whole(cluster):
    with suppress(httpx.TransportError, ValueError, KeyError):
        application = cluster.application()
        pids = [replica["pid"] for each in application["deployments"].values() for replica in each["replicas"]]
        return application["status"] == "RUNNING" and all(pid and psutil.pid_exists(pid) for pid in pids)
    return False


def test_the_other_ingress_serves_while_one_is_dead_and_its_node_forwards_until_it_is_replaced(cluster):
    doomed, survivor = ingresses(cluster)
    node = cluster.node_of(doomed["pid"])
    other = cluster.node_of(survivor["pid"])
    with load(cluster, lambda _: other):
        os.kill(doomed["pid"], 9)
        began_s = time.monotonic()
        until(lambda: not psutil.pid_exists(doomed["pid"]) and passes(cluster, node, "readinessProbe"), 60)
        print(f"Its node answered again after {time.monotonic() - began_s:.1f} s")
        assert len(stream(client_of_every_ingress(url_of(node), cluster.key), new_tokens(50))) == NUM_TOKENS
        until(lambda: len(ingresses(cluster)) == 2 and is_whole(cluster), 300, 2)
    assert sorted(each["node_ip"] for each in ingresses(cluster)) == [node.ip for node in cluster.ray.nodes[1:]]


def test_an_upgrade_under_load_gives_each_ingress_a_new_key_and_each_node_a_new_shard(cluster, monkeypatch):
    workers = cluster.ray.nodes[1:]
    keys = [{"name": "admin", "secret": "${ADMIN_KEY}", "roles": ["use", "admin"]}]
    keys.append({"name": "new", "secret": "${NEW_KEY}"})
    config = cluster.values["config"] | {"tenants": {"default": {"keys": keys}}, "pool": {"policy": "lru"}}
    objects = render("ha", **cluster.values | {"config": config})
    cluster.secret["NEW_KEY"] = "key-that-no-pod-began-with"
    spec = one(objects, "RayService")["spec"]
    spec["serveConfigV2"] = spec["serveConfigV2"].replace('secret: ""', f'secret: "{digest_of(cluster, monkeypatch)}"')
    old_shards = {shard["pid"] for shard in cluster.http.get("/v1/cluster").json()["shards"]}
    for replica in cluster.replicas("tiny"):
        expected, _ = cluster.complete(replica, prompt := new_tokens(200))

    def ready_node(index):
        """As a Service would choose."""
        ready = [node for node in workers if passes(cluster, node, "readinessProbe")]
        return ready[index % len(ready)]

    def mount_late(cluster):
        time.sleep(15)
        cluster.mount_secret()

    with load(cluster, ready_node):
        cluster.apply(objects, mount_late)
    shards = cluster.http.get("/v1/cluster").json()["shards"]
    assert len(shards) == 2 and not old_shards & {shard["pid"] for shard in shards}
    (heir,) = [each for each in cluster.replicas("tiny") if each["node"] == replica["node"]]
    tokens, account = cluster.complete(heir, prompt)
    assert (tokens, sum(reused(account).values())) == (expected, 192)
    for node in workers:
        assert client_of_every_ingress(url_of(node), cluster.secret["NEW_KEY"]).get("/v1/models").is_success


def digest_of(cluster, monkeypatch):
    """Helm would read it from the API server."""
    folder = cluster.folder / "next-secret"
    folder.mkdir()
    for name, value in cluster.secret.items():
        (folder / name).write_text(value)
    monkeypatch.setenv(FOLDER_VARIABLE, str(folder))
    return secret_digest()
