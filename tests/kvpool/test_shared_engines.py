"""The shared tier under real engines, with tiny random models."""

import pytest
from capsule_calls import FILLER, add, ask, post
from live_cluster import TENANTS, new_tokens, reused
from local_cluster import LocalCluster
from pooled_engines import pooled_engine
from tiny_models import save_tiny_model
from waiting import until

from memplane.benchmarks.models.families import save_family
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.standalone import StandaloneShard

pytestmark = [pytest.mark.slow, pytest.mark.soak]


def test_a_new_shard_starts_warm_for_its_tenant_alone_and_an_erasure_waits_for_the_store(tmp_path, cpu_environment):
    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": 36 << 20}
    model = {"name": str(save_tiny_model(tmp_path / "model")), "alias": "tiny", "engine_args": args}
    store = tmp_path / "shared"
    pool = {"dram": "16MiB", "shared": {"url": str(store), "capacity": "1GiB"}, "ephemeral_disks": True}
    with LocalCluster(tmp_path, {"models": [model], "pool": pool, "tenants": TENANTS}, key="acme-admin") as cluster:
        (replica,) = cluster.replicas("tiny")

        def replace_shard():
            """And push all else out of the engine's own cache."""
            assert post(cluster, "/v1/cluster/flush") == {"unwritten_chunks": 0}
            for _ in range(2):
                cluster.complete(replica, new_tokens(1200), 1)
            cluster.pool.restart()
            until(lambda: (shard := cluster.shard()) and shard["shared"]["up"] and shard["shared"]["chunks"])
            until(lambda: cluster.complete(replica, new_tokens(70), 1) and cluster.shard()["tiers"][0]["chunks"])

        until(lambda: cluster.shard()["shared"]["up"])
        long = new_tokens(24 * 64 + 5)  # Half as long again as DRAM.
        expected, _ = cluster.complete(replica, long)
        quoting, _ = ask(cluster, replica, "ann", add(cluster, "ann", FILLER * 2))
        replace_shard()
        tokens, account = cluster.complete(replica, long)
        assert (tokens, reused(account)) == (expected, {"shared": 24 * 64})
        body = {"model": "tiny", "prompt": long[:200], "max_tokens": 1}
        other = cluster.http.post("/v1/completions", json=body, headers={"x-api-key": "globex-admin"})
        assert not reused(other.json()["memplane"])
        metrics = cluster.http.get("/metrics").text
        assert "memplane_shared_read_bytes_total{" in metrics and 'tier="shared"' in metrics
        assert f"The shared tier at {store}: " in cluster.command("status").stdout

        before = {path.name for path in (store / "segments").iterdir()}
        store.rename(tmp_path / "away")
        store.touch()  # Now every call fails.
        erasure = post(cluster, "/v1/erasures", subject="ann")
        assert (erasure["status"], erasure["pending_nodes"]) == ("pending", ["shared"])
        store.unlink()
        (tmp_path / "away").rename(store)
        until(lambda: cluster.http.get(f"/v1/erasures/{erasure['id']}").json()["status"] == "completed")
        assert before - {path.name for path in (store / "segments").iterdir()}
        replace_shard()
        assert not reused(cluster.complete(replica, quoting, 1)[1])
        assert reused(cluster.complete(replica, long)[1]) == {"shared": 24 * 64}


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("qwen3.5", {}, {"block_size": 160}),
        ("nemotron-h", {"num_attention_heads": 8, "num_key_value_heads": 8}, {"tensor_parallel_size": 2}),
    ],
)
def test_a_hybrid_resumes_from_a_checkpoint_in_the_shared_tier(tmp_path, cpu_environment, family, settings, options):
    model = save_family(family, tmp_path / "model", head_dim=512, **settings)
    pool = PoolConfig(dram="256MiB", shared={"url": str(tmp_path / "shared"), "capacity": "1GiB"})
    with StandaloneShard(pool, tmp_path) as shard, pooled_engine(model, shard, **options) as engine:
        prompt = new_tokens(5 * 64 + 20)
        expected = engine.ask(prompt)
        engine.forget()
        assert shard.server.flush() == 0
        shard.restart()
        until(lambda: shard.server.describe()["shared"]["up"])
        until(lambda: engine.ask(new_tokens(80), 1) and shard.server.describe()["tiers"][0]["chunks"])
        answer = engine.ask(prompt)
        assert answer.num_reused == 5 * 64 and answer.equals(expected)
        assert shard.server.describe()["shared"]["bytes_read"]
