"""A tiny random recurrent hybrid and an image model, behind a real ingress: pins, corrections, erasure and refusals."""

import base64
import io
import random
import uuid

import pytest
from capsule_calls import FILLER, add, ask, cached, post
from live_cluster import TENANTS, new_tokens, reused
from local_cluster import LocalCluster
from replica_faults import drain, joined, replace_member, stream
from waiting import until

from memplane.benchmarks.models.families import save_family

pytestmark = pytest.mark.slow
WORDS = ["red", "green", "blue", "river", "stone", "cloud", "seven", "table"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, cpu_environment):
    folder = tmp_path_factory.mktemp("hybrid")
    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": 256 << 20}
    hybrid, images = save_family("qwen3.5", folder / "hybrid", head_dim=512), save_family("qwen-vl", folder / "images")
    config = {
        "models": [
            {"name": str(hybrid), "alias": "hybrid", "replicas": 2, "engine_args": args | {"block_size": 96}},
            {"name": str(images), "alias": "images", "replicas": 2, "engine_args": args},
        ],
        "pool": {"dram": "128MiB", "codec": "int8", "disks": [{"path": "kv", "capacity": "2GiB"}]},
        "tenants": TENANTS,
    }
    with LocalCluster(folder, config, key="acme-admin") as cluster:
        yield cluster


def message(num_words, role="user"):
    return {"role": role, "content": " ".join(random.SystemRandom().choices(WORDS, k=num_words))}


def chat(cluster, messages, model="hybrid", **options):
    body = {"model": model, "messages": messages, "max_tokens": 70, "ignore_eos": True, "temperature": 0}
    return post(cluster, "/v1/chat/completions", **body, return_token_ids=True, memplane=options)


def settle(cluster):
    post(cluster, "/v1/cluster/flush")
    return [tier["chunks"] for tier in cluster.shard()["tiers"]]


def test_a_correction_takes_every_state_that_follows_the_capsule_from_engines_and_tiers(cluster):
    subject, (first, second) = uuid.uuid4().hex, cluster.replicas("hybrid")
    hours, fact = add(cluster, subject, FILLER), add(cluster, subject, f"The door code is 4711. {FILLER}")
    ask(cluster, first, subject, hours)
    old, _ = ask(cluster, first, subject, hours, fact)
    assert sum(cached(cluster, second, old).values()) == (len(old) - 1) // 64 * 64
    settle(cluster)

    assert post(cluster, f"/v1/capsules/{fact}/expire")["pending_nodes"] == []

    for replica in (first, second):  # Only the first capsule is left of the old prompt.
        assert 128 <= sum(cached(cluster, replica, old).values()) <= 176 < len(old) - 128


def test_erasing_a_session_takes_its_checkpoints(cluster):
    before = settle(cluster)
    session = post(cluster, "/v1/sessions", model="hybrid")["id"]
    chat(cluster, [message(200)], session=session)
    reply = chat(cluster, [message(100)], session=session)
    assert sum(reply["memplane"]["reused"].values()) >= 192
    assert settle(cluster) != before

    assert cluster.http.delete(f"/v1/sessions/{session}").json()["status"] == "completed"

    assert settle(cluster) == before
    (replica,) = [each for each in cluster.replicas("hybrid") if each["id"] == reply["memplane"]["replica"]]
    assert not any(cached(cluster, replica, reply["prompt_token_ids"]).values())


def test_each_pin_keeps_a_state_at_its_own_end_through_a_flood(cluster):
    messages, (first, second) = [message(200, "system"), message(200)], cluster.replicas("hybrid")
    pins = [{"op": "pin", "messages": [0, 1]}, {"op": "pin"}]
    chat(cluster, messages, directives=pins, replica=first["id"])
    for _ in range(8):
        cluster.complete(first, new_tokens(1500), 1)
    assert reused(chat(cluster, [messages[0], message(90)], replica=second["id"])["memplane"]) == {"dram": 192}
    again = chat(cluster, [*messages, message(9, "assistant"), message(90)], replica=second["id"])["memplane"]
    assert reused(again).keys() <= {"engine", "dram"} and sum(again["reused"].values()) == 384


def test_a_pin_gets_its_state_although_the_engine_could_resume_further_on(cluster):
    first, second = cluster.replicas("hybrid")
    opening = message(100, "system")  # Its last whole chunk ends at 64 tokens, and the engine keeps a state at 96.
    chat(cluster, [opening, message(40)], replica=first["id"])
    chat(cluster, [opening, message(40)], directives=[{"op": "pin", "messages": [0, 1]}], replica=first["id"])
    assert reused(chat(cluster, [opening, message(9)], replica=second["id"])["memplane"]) == {"dram": 64}


def test_what_cannot_be_right_for_a_state_is_refused_by_name(cluster):
    body = {"model": "hybrid", "messages": [message(5), message(5, "assistant"), message(5)]}
    directives = [{"op": "drop", "messages": [0, 1], "mode": "splice"}]
    refused = cluster.http.post("/v1/chat/completions", json=body | {"memplane": {"directives": directives}})
    assert refused.status_code == 400 and "recurrent layers" in refused.text

    first, second = cluster.replicas("hybrid")
    assert first["why_not_coded"] == "it has recurrent layers"
    expected, _ = cluster.complete(first, prompt := new_tokens(150))
    tokens, account = cluster.complete(second, prompt)
    assert (tokens, reused(account), account["exact"]) == (expected, {"dram": 128}, True)
    assert post(cluster, "/v1/cluster/verify", samples=1)["unchecked"] == ["hybrid"]


def test_a_state_goes_from_a_prefill_replica_to_a_decoder_and_on_with_a_stream_that_moves(cluster):
    body = {"model": "hybrid", "prompt": new_tokens(300), "max_tokens": 200, "temperature": 0, "ignore_eos": True}
    body |= {"return_token_ids": True}
    model = cluster.ingress._models[0]
    first, second = cluster.replicas("hybrid")
    with replace_member(cluster, first["id"], only_prefills=True):
        until(model.prefillers.router.answering)
        handed_over = stream(cluster, body)
    assert handed_over[-1]["memplane"]["prefill_replica"] == first["id"]
    assert joined(handed_over)[1] == cluster.complete(second, body["prompt"], 200, cache="off")[0]

    until(lambda: len(model.router.answering()) == 2)
    moved = stream(cluster, body, drain)
    assert joined(moved) == joined(handed_over)
    assert sum(moved[-1]["memplane"]["moves"][0]["reused"].values()) >= 256
    until(lambda: len(model.router.answering()) == 2)


def test_an_image_in_a_chat_is_reused_on_another_replica(cluster):
    from PIL import Image

    def asking_of(seed):
        Image.frombytes("RGB", (384, 384), random.Random(seed).randbytes(3 * 384**2)).save(file := io.BytesIO(), "png")
        image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
        parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is it? " * 40}]
        return [{"role": "user", "content": parts}]

    first, second = (replica["id"] for replica in cluster.replicas("images"))
    chat(cluster, asking_of(1), "images", replica=first)
    assert not reused(chat(cluster, asking_of(2), "images", replica=second)["memplane"])
    assert reused(chat(cluster, asking_of(1), "images", replica=second)["memplane"]) == {"dram": 256}
