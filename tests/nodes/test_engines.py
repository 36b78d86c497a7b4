"""Tensor parallelism, LoRA, MLA and experts, with tiny random weights on real engines that share one shard."""

import os
import shutil
import threading
import time
from functools import partial

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
from live_cluster import LiveCluster, new_tokens, reused
from tiny_adapters import save_adapter
from tiny_models import save_tiny_model
from waiting import until

from memplane.benchmarks.directives.stored_kv import first_layer
from memplane.benchmarks.model_files import KvShape

pytestmark = pytest.mark.nodes
LATENT = {"kv_lora_rank": 448, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32, "q_lora_rank": None}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
EXPERTS |= {"n_shared_experts": 1, "n_group": 1, "topk_group": 1}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("engines")
    save_adapter(folder / "red", 1)
    save_adapter(folder / "blue", 2)
    shutil.copytree(folder / "red", folder / "crimson")
    latent = save_tiny_model(folder / "latent", "deepseek_v2", **LATENT, **EXPERTS)
    args = {"dtype": "float32", "max_model_len": 1024, "kv_cache_memory_bytes": 10 << 20, "tensor_parallel_size": 2}
    adapters = {"lora_modules": [f"{name}={name}" for name in ("red", "blue", "crimson")], "max_lora_rank": 8}
    config = {
        "models": [
            {"name": str(tiny_model), "alias": "split", "engine_args": args | adapters},
            {"name": str(latent), "alias": "latent", "engine_args": args},
        ],
        "pool": {"dram": "512MiB", "disks": [{"path": "kv", "capacity": "1GiB"}]},
    }
    with LiveCluster(folder, config) as cluster:
        yield cluster


def forget(cluster, replica):
    """Push all else out of the engine's own cache."""
    for _ in range(2):
        cluster.complete(replica, new_tokens(1000), 1)


def num_chunks(cluster):
    time.sleep(0.5)  # For the last reply's store to begin.
    cluster.http.post("/v1/cluster/flush").raise_for_status()
    return cluster.shard()["tiers"][0]["chunks"]


@pytest.mark.parametrize(("model", "num_parts"), [("split", 2), ("latent", 1)])
def test_two_ranks_load_what_they_stored_and_what_both_hold_is_stored_once(cluster, model, num_parts):
    (replica,), before = cluster.replicas(model), num_chunks(cluster)
    expected, _ = cluster.complete(replica, prompt := new_tokens(530))
    assert num_chunks(cluster) - before == 4 * num_parts
    forget(cluster, replica)
    tokens, account = cluster.complete(replica, prompt)
    assert (tokens, reused(account)) == (expected, {"dram": 512})


def test_latent_attention_gives_the_tokens_that_transformers_does(cluster):
    from transformers import AutoModelForCausalLM

    tokens, _ = cluster.complete(cluster.replicas("latent")[0], prompt := list(range(300, 400)))
    model = AutoModelForCausalLM.from_pretrained(cluster.folder / "latent", attn_implementation="eager")
    assert model(torch.tensor([prompt + tokens[:-1]])).logits[0, -6:].argmax(-1).tolist() == tokens


@pytest.mark.parametrize("model", ["red", "latent"])
def test_two_ranks_splice_and_latent_keys_turn_as_the_model_turns_them(cluster, model):
    def post(path, **body):
        return cluster.http.post(path, json=body).raise_for_status().json()

    messages = [{"role": "user", "content": text} for text in ("One two. " * 20, "Cut me. " * 30, "Go on. " * 100)]
    path = f"/v1/sessions/{(session := post('/v1/sessions', model=model)['id'])}/directives"
    post("/v1/chat/completions", messages=messages, max_tokens=1, memplane={"session": session})
    edit = {"op": "replace", "messages": [1, 2], "content": "Gone.", "mode": "splice"}
    options = {"session": session, "directives": [edit]}
    reply = post("/v1/chat/completions", messages=[], max_tokens=1, return_token_ids=True, memplane=options)
    assert not reply["memplane"]["exact"] and sum(reply["memplane"]["reused"].values()) > 280
    if model == "latent":
        read = partial(first_layer, cluster.folder / "kv", KvShape(4, 1, 256, "float32"), partial(num_chunks, cluster))
        spliced = read(lambda: post(path, directives=[{"op": "pin", "ttl_s": 5}]))
        fresh = read(lambda: cluster.complete(cluster.replicas(model)[0], reply["prompt_token_ids"], cache_salt="new"))
        assert len(fresh) == 384 and np.allclose(spliced, fresh, atol=2e-3)


def test_an_adapter_shares_kv_only_with_one_of_the_same_content(cluster):
    (replica,), prompt = cluster.replicas("split"), new_tokens(270)
    assert [metadata["id"] for metadata in cluster.http.get("/v1/models").json()["data"]] == [
        "split",
        "red",
        "blue",
        "crimson",
        "latent",
    ]
    base, red, blue, crimson = (
        cluster.complete(replica, prompt, model=name) for name in ("split", "red", "blue", "crimson")
    )
    assert len({tuple(tokens) for tokens, _ in (base, red, blue)}) == 3
    assert [reused(account) for _, account in (base, red, blue, crimson)] == [{}, {}, {}, {"dram": 256}]
    assert crimson[0] == red[0]


def test_a_rank_that_is_late_is_waited_for(cluster):
    (replica,) = cluster.replicas("split")
    expected, _ = cluster.complete(replica, prompt := new_tokens(530))
    forget(cluster, replica)
    (worker,) = [each for each in psutil.Process(replica["pid"]).children(recursive=True) if "TP1" in each.cmdline()[0]]
    worker.suspend()
    threading.Timer(2, worker.resume).start()
    tokens, account = cluster.complete(replica, prompt)
    assert (tokens, reused(account)) == (expected, {"dram": 512})


def test_when_one_ranks_chunk_is_damaged_both_use_the_prefix_before_it(cluster):
    (replica,), _ = cluster.replicas("split"), num_chunks(cluster)
    expected, _ = cluster.complete(replica, prompt := new_tokens(530))
    num_chunks(cluster)
    rows = pa.ipc.open_stream((cluster.folder / "kv/manifest.arrows").read_bytes()).read_all().to_pylist()[-8:]
    (last, _) = [row for row in rows if row["key"] not in {each["parent"] for each in rows}]
    with (cluster.folder / f"kv/chunks-{last['file']:04}.kv").open("r+b") as file:
        os.pwrite(file.fileno(), b"damaged", last["offset"])
    cluster.kill_shard()

    def pools_again():
        cluster.complete(replica, other := new_tokens(130), 1)
        forget(cluster, replica)
        return reused(cluster.complete(replica, other, 1)[1])

    until(pools_again)
    tokens, account = cluster.complete(replica, prompt)
    assert (tokens, reused(account), account["miss"]["cause"]) == (expected, {"disk": 384}, "load_failed")
    until(lambda: cluster.shard()["leases"] == 0)
