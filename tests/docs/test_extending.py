"""The Python examples of docs/contributing/extending.md, run as they stand on the page."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from notes import Notes
from stepped_pool import CHUNK, SteppedPool, chain

from memplane.benchmarks.models.families import FAMILIES, save_family
from memplane.benchmarks.simulator import replay
from memplane.benchmarks.traces import Request
from memplane.cluster.http.auth import Keyring, TenantConfig
from memplane.cluster.http.errors import error_response
from memplane.cluster.http.gateway import Gateway
from memplane.kvpool.policy.base import FinishedRequest, Lru
from memplane.kvpool.purge import Purge, Purges
from memplane.kvpool.shard import Shard
from memplane.kvpool.tiers.copies import Copies
from memplane.kvpool.tiers.placement import Placement
from memplane.wire.errors import ApiError

PAGE = Path(__file__).parents[2] / "docs/contributing/extending.md"


def example(heading):
    """What the first Python block under that heading defines."""
    section = PAGE.read_text().split(f"\n## {heading}\n")[1]
    code = re.search(r"^```python\n(.*?)^```$", section, re.MULTILINE | re.DOTALL)[1]
    names = {"__name__": "example"}
    exec(compile(code, str(PAGE), "exec"), names)
    return SimpleNamespace(**names)


@pytest.mark.parametrize(("pause_s", "num_kept"), [(1, 4), (30, 0)])
def test_the_policy_spares_a_conversation_that_waits_for_a_tool_for_a_minute(pause_s, num_kept):
    agent = chain("agent", 4)
    prompts = [agent, *(chain(number, 4) for number in range(5)), agent]
    trace = [
        Request(pause_s * (1 + index), FinishedRequest(keys, len(keys), 512, 10, tool_call=keys is agent))
        for index, keys in enumerate(prompts)
    ]
    policy = example("Add an eviction policy").SpareToolCalls()

    assert replay(trace, Lru(), [8])[0][-1] == 0
    assert replay(trace, policy, [8])[0][-1] == num_kept


def test_the_tier_gives_back_what_dram_evicted_and_an_erasure_wipes_it():
    tier = example("Add a tier")
    pool = SteppedPool(dram_chunks=8)
    heap = tier.Heap(Lru(), 32 * CHUNK, {})
    pool.copies = Copies(pool.dram, tier.start_heap_copy, lambda: None)
    pool.shard = Shard(Placement(pool.dram, [heap], Lru(), pool.copies), {})
    prompts = [chain(number, 4) for number in range(4)]
    for keys in prompts:
        pool.store(keys)
        assert pool.flush() == 0

    assert prompts[0][0] not in pool.dram.chunks
    assert pool.load(prompts[0]) == 4

    erasure = Purge(1, [keys[0] for keys in prompts], scrubs=True)
    assert Purges(pool.shard, ["heap"]).apply([erasure], latest=1).settled == 1
    assert not heap.data.any()


@pytest.mark.slow
def test_the_family_is_a_model_with_the_layers_that_it_names(cpu_environment, monkeypatch, tmp_path):
    monkeypatch.setitem(FAMILIES, "gemma-3", example("Add a model family").GEMMA_3)
    config = json.loads((save_family("gemma-3", tmp_path) / "config.json").read_text())

    assert config["layer_types"] == ["sliding_attention"] * 5 + ["full_attention"]


def test_the_route_answers_only_the_capsules_own_tenant_and_subject(tmp_path):
    notes = Notes(tmp_path / "db")
    path = f"/v1/capsules/{notes.add('Ann prefers email', subject='ann')}/length"
    app = FastAPI()
    app.include_router(example("Add a route").length_routes(notes.store))
    tenants = {
        "acme": TenantConfig(keys=[{"name": "a", "secret": "app"}, {"name": "b", "secret": "ops", "roles": ["admin"]}]),
        "other": TenantConfig(keys=[{"name": "a", "secret": "stranger"}]),
    }
    app.add_exception_handler(ApiError, lambda request, error: error_response(error, request.url.path))
    http = TestClient(Gateway(app, {}, Keyring(tenants)))

    def get(key, subject):
        return http.get(path, params={"subject": subject}, headers={"x-api-key": key})

    assert get("app", "ann").json() == {"words": 3}
    assert get("app", "bob").status_code == 404
    assert get("stranger", "ann").status_code == 404
    assert get("ops", "ann").status_code == 403
    notes.store.engine.dispose()
