"""The shard as an actor, with its slabs in Ray's object store."""

import os
import signal
from pathlib import Path

import pytest
from live_cluster import new_tokens, reused, wait_until_shared
from waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def pair(cluster):
    wait_until_shared(cluster, *(replicas := cluster.replicas("small")))
    return replicas


def test_a_frozen_shard_costs_only_time(cluster, pair):
    prompt = new_tokens(100)
    expected, _ = cluster.complete(pair[0], prompt)
    os.kill(pid := cluster.shard()["pid"], signal.SIGSTOP)
    try:
        tokens, account = cluster.complete(pair[1], prompt)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert (tokens, account["miss"]) == (expected, {"cause": "pool_unavailable", "at_token": 0})


def test_a_killed_shard_comes_back_in_shared_memory_with_hits(cluster, pair):
    os.kill(old := cluster.shard()["pid"], signal.SIGKILL)
    expected, _ = cluster.complete(pair[0], prompt := new_tokens(100))
    new = until(lambda: (shard := cluster.shard()) and shard["pid"] != old and shard, 120)
    stores = [line for line in Path(f"/proc/{new['pid']}/maps").read_text().splitlines() if "plasma" in line]
    assert stores and all(" /dev/shm/" in line for line in stores)

    def hit():
        salt = os.urandom(8).hex()
        cluster.complete(pair[0], prompt, cache_salt=salt)
        tokens, account = cluster.complete(pair[1], prompt, cache_salt=salt)
        assert tokens == expected
        return reused(account) == {"dram": 96}

    until(hit)


def test_a_killed_shard_finds_its_disk_again(cluster, pair):
    expected, _ = cluster.complete(pair[0], prompt := new_tokens(100))
    cluster.complete(pair[0], [*prompt[:97], 7], 1)  # By its end, the first has been stored.
    assert cluster.http.post("/v1/cluster/flush").json() == {"unwritten_chunks": 0}
    cluster.kill_shard()
    wait_until_shared(cluster, *pair)
    tokens, account = cluster.complete(pair[1], prompt)
    assert (tokens, reused(account)) == (expected, {"disk": 96})
