"""Agents on a real engine, with a tiny random model, whose caches hold a few of their contexts."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from live_cluster import new_tokens
from local_cluster import LocalCluster

from memplane.cluster.routing.holds import Holds

pytestmark = pytest.mark.slow


def test_agents_are_held_once_they_evict_each_other_and_all_finish(tmp_path, cpu_context, tiny_model, monkeypatch):
    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": 64 << 20}
    config = {"models": [{"name": str(tiny_model), "alias": "tiny", "engine_args": args}], "pool": {"dram": "32MiB"}}
    decisions = []
    arrive = Holds.arrive

    def recording(*arguments, **options):
        decisions.append(arrive(*arguments, **options))
        return decisions[-1]

    def agent(num_turns):
        context = new_tokens(800)
        for _ in range(num_turns):
            body = {"prompt": context, "max_tokens": 2, "ignore_eos": True, "return_token_ids": True}
            reply = cluster.http.post("/v1/completions", json=body).raise_for_status().json()
            context += reply["choices"][0]["token_ids"] + new_tokens(8)

    monkeypatch.setattr(Holds, "arrive", recording)
    with cpu_context(), LocalCluster(tmp_path, config) as cluster, ThreadPoolExecutor(10) as threads:
        list(threads.map(agent, [4] * 2))
        list(threads.map(agent, [1] * 10))
        assert decisions == [False] * 18
        list(threads.map(agent, [5] * 10))
        assert any(decisions)
        assert re.search(r'^memplane_held_conversations{.*"tiny".*} 0.0$', cluster.http.get("/metrics").text, re.M)
