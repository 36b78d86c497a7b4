"""Real engines sharing the pool."""

import os

import pyarrow as pa
import pytest
from live_cluster import new_tokens, reused, wait_until_shared


@pytest.fixture
def pair(cluster):
    """The two replicas of the real model, once what one computes reaches the other."""
    wait_until_shared(cluster, *(replicas := cluster.replicas("small")))
    return replicas


@pytest.mark.parametrize("length", [127, 128, 129])
def test_every_way_of_reuse_gives_the_cold_tokens(cluster, pair, length):
    first, second = pair
    prompt, whole = new_tokens(length), (length - 1) // 32 * 32
    expected, account = cluster.complete(first, prompt, cache="off")
    assert account["miss"] == {"cause": "cache_off", "at_token": 0}
    cluster.complete(second, prompt[:33], 1)
    runs = [cluster.complete(replica, prompt) for replica in (first, second, second)]
    assert [tokens for tokens, _ in runs] == [expected] * 3
    assert [reused(account) for _, account in runs] == [
        {"dram": 32},
        {"engine": 32, "dram": whole - 32},
        {"engine": whole},
    ]
    assert runs[0][1]["miss"] == {"cause": "not_cached", "at_token": 32}
    assert runs[1][1]["miss"] == {"cause": "end_of_prompt", "at_token": whole}


def test_the_next_turn_reuses_generated_tokens_on_another_replica(cluster, pair):
    prompt = new_tokens(20)
    reply, _ = cluster.complete(pair[0], prompt, 50)
    assert reused(cluster.complete(pair[1], prompt + reply + new_tokens(3))[1]) == {"dram": 64}


def test_another_tenant_salt_or_model_reuses_nothing(cluster, pair):
    prompt = new_tokens(100)
    cluster.complete(pair[0], prompt, 1)
    assert not reused(cluster.complete(pair[0], prompt, 1, cache_salt="mine")[1])
    assert not reused(cluster.complete(cluster.replicas("tiny")[0], prompt, 1)[1])
    body = {"model": "small", "prompt": prompt, "max_tokens": 1, "memplane": {"replica": pair[0]["id"]}}
    assert not reused(
        cluster.http.post("/v1/completions", json=body, headers={"x-api-key": "globex-admin"}).json()["memplane"]
    )


def test_a_sliding_window_model_resumes_at_a_checkpoint_and_says_where_it_had_none(cluster):
    (replica,), shared = cluster.replicas("windowed"), new_tokens(300)
    prompts = [shared + new_tokens(300) for _ in range(3)]
    accounts = [cluster.complete(replica, prompt, 1)[1] for prompt in prompts]
    assert [account["miss"]["cause"] for account in accounts[:2]] == ["not_cached", "no_checkpoint"]
    assert sum(accounts[2]["reused"].values()) >= 256


def test_the_pool_never_holds_more_than_its_size(cluster):
    (tiny,) = cluster.replicas("tiny")
    for _ in range(12):  # 30 MiB each.
        cluster.complete(tiny, new_tokens(1921), 1)
        dram, _ = cluster.shard()["tiers"]
        assert dram["bytes"] <= dram["capacity"] <= 128 << 20
    assert dram["bytes"] > 112 << 20


def flush(cluster):
    assert cluster.http.post("/v1/cluster/flush").json() == {"unwritten_chunks": 0}


def test_prompts_that_were_pushed_out_of_dram_come_back_from_disk(cluster):
    (replica,), prompts = cluster.replicas("tiny"), [new_tokens(1921) for _ in range(10)]  # 30 MiB each.
    expected = [cluster.complete(replica, prompt)[0] for prompt in prompts]
    tokens, accounts = zip(*(cluster.complete(replica, prompt) for prompt in prompts), strict=True)
    assert list(tokens) == expected
    assert sum(account["reused"]["disk"] for account in accounts) >= 4 * 1920


def test_what_was_flushed_outlives_the_shard_and_a_flipped_byte_costs_only_time(cluster, pair):
    prompts, expected = [new_tokens(100), new_tokens(100)], []
    for prompt in prompts:
        expected.append(cluster.complete(pair[0], prompt)[0])
        cluster.complete(pair[0], [*prompt[:97], 7], 1)  # By its end, the first has been stored.
        flush(cluster)
    assert cluster.http.post("/v1/cluster/flush", headers={"x-api-key": "acme-app"}).status_code == 403
    rows = pa.ipc.open_stream((cluster.folder / "kv/manifest.arrows").read_bytes()).read_all().to_pylist()
    last = rows[-1]
    with (cluster.folder / f"kv/chunks-{last['file']:04}.kv").open("r+b") as file:
        byte = os.pread(file.fileno(), 1, last["offset"] + 5)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), last["offset"] + 5)
    cluster.kill_shard()
    wait_until_shared(cluster, *pair)
    (first, whole), (second, cut) = (cluster.complete(pair[1], prompt) for prompt in prompts)
    assert [first, second] == expected
    assert (reused(whole), whole["exact"], reused(cut)) == ({"disk": 96}, True, {"disk": 64})
    assert cut["miss"] == {"cause": "load_failed", "at_token": 64}
    assert cluster.shard()["tiers"][1]["failed_reads"] == 1
