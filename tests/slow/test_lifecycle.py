"""Starts, deaths and stops, each on a cluster of its own. It is on Ray wherever Ray has a part in them."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml
from live_cluster import ENVIRONMENT, MEMPLANE, LiveCluster, is_running, new_tokens, reused
from local_cluster import LocalCluster
from tiny_models import BLOCK_BYTES
from waiting import until

from memplane.cluster.launch.preflight import free_port

pytestmark = pytest.mark.slow


@pytest.fixture
def config(tiny_model):
    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": 64 << 20}
    pool = {"dram": "64MiB", "disks": [{"path": "kv", "capacity": "64MiB"}]}
    return {"models": [{"name": str(tiny_model), "alias": "tiny", "engine_args": args}], "pool": pool}


def engine_of(replica):
    (engine,) = [child for child in psutil.Process(replica["pid"]).children() if "EngineCore" in child.cmdline()[0]]
    return engine


def sigterm_lets_an_open_stream_finish_and_leaves_nothing_running(cluster):
    body = {"prompt": "Hi", "max_tokens": 1500, "ignore_eos": True, "stream": True}
    assert len(cluster.processes()) > 8
    with cluster.http.stream("POST", "/v1/completions", json=body) as reply:
        events = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
        next(events)
        cluster.process.terminate()
        *_, last, done = events
    assert (json.loads(last)["usage"]["completion_tokens"], done) == (1500, "[DONE]")
    assert cluster.process.wait(180) == 0
    assert not cluster.survivors()
    assert "Traceback" not in cluster.output


def shared_memory_of(cluster):
    """By inode, since a semaphore is mapped under another name. Tests beside this one have files there too."""
    lines = []
    for process in cluster.processes():
        with suppress(OSError):
            lines += Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    return {int(line.split()[4]) for line in lines if " /dev/shm/" in line}


@pytest.mark.xdist_group("longest")
@pytest.mark.parametrize("num_kills", [1, pytest.param(10, marks=pytest.mark.soak)])
def test_a_killed_engine_comes_back_to_the_pool_and_a_stop_leaves_only_the_disk(
    tmp_path, config, cpu_context, num_kills
):
    with LiveCluster(tmp_path, config) as cluster:
        (replica,), used = cluster.replicas("tiny"), shared_memory_of(cluster)
        expected, _ = cluster.complete(replica, prompt := new_tokens(200))
        for _ in range(num_kills):
            family = [psutil.Process(replica["pid"]), *psutil.Process(replica["pid"]).children(recursive=True)]
            engine_of(replica).kill()
            until(lambda family=family: not any(map(is_running, family)))
            (replica,) = until(lambda: cluster.replicas("tiny"), 300, 1)
            tokens, account = cluster.complete(replica, prompt)
            assert (tokens, reused(account)) == (expected, {"dram": 192})
            used |= shared_memory_of(cluster)
        assert (cluster.shard()["leases"], cluster.shard()["pending_writes"]) == (0, 0)
        expected, _ = cluster.complete(replica, prompt := new_tokens(200))
        sigterm_lets_an_open_stream_finish_and_leaves_nothing_running(cluster)
    assert used
    until(lambda: not [entry for entry in os.scandir("/dev/shm") if entry.inode() in used])

    with cpu_context(), LocalCluster(tmp_path, config) as cluster:
        tokens, account = cluster.complete(cluster.replicas("tiny")[0], prompt)
    assert (tokens, reused(account)) == (expected, {"disk": 192})


def test_the_next_start_hits_8_bit_kv_on_disk_and_says_that_it_is_inexact(tmp_path, config, cpu_context):
    config["pool"]["codec"] = "int8"
    prompt = new_tokens(1100)

    def top_logprobs(cluster):
        body = {"prompt": prompt, "max_tokens": 1, "logprobs": 1, "temperature": 0}
        reply = cluster.http.post("/v1/completions", json=body).raise_for_status().json()
        return reply["choices"][0]["logprobs"]["token_logprobs"][0], reply["memplane"]

    with cpu_context(), LocalCluster(tmp_path, config) as cluster:
        exact, account = top_logprobs(cluster)
        assert account["exact"]
        until(lambda: cluster.shard()["tiers"][0]["chunks"] and not cluster.shard()["pending_writes"])
        assert cluster.http.post("/v1/cluster/flush").json() == {"unwritten_chunks": 0}
    with cpu_context(), LocalCluster(tmp_path, config) as cluster:
        close, account = top_logprobs(cluster)
        assert (reused(account), account["exact"]) == ({"disk": 1024}, False)
        assert close != exact and close == pytest.approx(exact, abs=0.2)
        assert not top_logprobs(cluster)[1]["exact"]  # Nor is the engine's own copy of it.
        assert cluster.shard()["tiers"][1]["bytes"] < 1024 // 32 * BLOCK_BYTES / 3
        assert cluster.complete(cluster.replicas("tiny")[0], prompt, cache="off")[1]["exact"]


@pytest.mark.parametrize(
    ("engine_args", "message"),
    [
        pytest.param({"max_model_length": 64}, "The nearest is `max_model_len`", marks=pytest.mark.soak),
        ({"max_model_len": 2048, "kv_cache_memory_bytes": 2 << 20}, "KV cache"),
    ],
)
def test_an_engine_that_cannot_start_ends_the_command_with_its_reason(tmp_path, config, engine_args, message):
    config["models"][0]["engine_args"] = engine_args
    (path := tmp_path / "memplane.yaml").write_text(yaml.safe_dump(config | {"http": {"port": free_port()}}))
    run = subprocess.run([MEMPLANE, "up", path], env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert run.returncode == 1
    assert message in run.stderr.splitlines()[-1]
    assert "Traceback" not in run.stderr
