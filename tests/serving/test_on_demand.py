import json
import random

import pytest
from live_cluster import new_tokens, reused
from prometheus_client.parser import text_string_to_metric_families

ON_DEMAND = {"attention": "on_demand"}


def complete(cluster, prompt, options, **fields):
    body = {"model": "tiny", "prompt": prompt, "max_tokens": 41, "temperature": 0, "ignore_eos": True}
    return cluster.http.post("/v1/completions", json=body | {"return_token_ids": True, "memplane": options} | fields)


def counted_steps(cluster):
    families = text_string_to_metric_families(cluster.http.get("/metrics").text)
    (family,) = [each for each in families if each.name == "memplane_attention_steps"]
    return {sample.labels["attention"]: sample.value for sample in family.samples if sample.labels["model"] == "tiny"}


def test_the_share_of_full_steps_is_in_the_reply_its_record_and_the_metrics(cluster):
    mixed = random.Random("70 0").choices(range(100, 40000), k=70)  # Its reply has steps of both kinds.
    before, reply = counted_steps(cluster), complete(cluster, [new_tokens(90), mixed], ON_DEMAND)
    account = reply.json()["memplane"]
    steps = account["attention"]
    assert steps["full"] + steps["local"] == 80 and 0 < steps["full_step_share"] == steps["full"] / 80 < 1
    assert not account["exact"]
    assert cluster.http.get(f"/v1/requests/{reply.headers['x-request-id']}").json()["attention"] == steps
    assert counted_steps(cluster) == {kind: before[kind] + steps[kind] for kind in before}
    assert cluster.http.get("/metrics", headers={"x-api-key": "acme-app"}).status_code == 403


def test_a_stream_of_several_samples_counts_them_all(cluster):
    lines = complete(cluster, new_tokens(90), ON_DEMAND, n=2, temperature=1, stream=True).text.split("\n\n")
    steps = json.loads(lines[-3].removeprefix("data: "))["memplane"]["attention"]
    assert steps["full"] + steps["local"] == 80


def test_the_threshold_runs_from_exact_to_all_local(cluster):
    prompt = new_tokens(90)
    plain, full, local = (
        complete(cluster, prompt, options).json()
        for options in ({}, *(ON_DEMAND | {"attention_threshold": value} for value in (-1000, 1000)))
    )
    assert plain["choices"][0]["token_ids"] == full["choices"][0]["token_ids"] != local["choices"][0]["token_ids"]
    assert "attention" not in plain["memplane"] and full["memplane"]["exact"]
    assert [each["memplane"]["attention"]["full_step_share"] for each in (full, local)] == [1, 0]


def test_its_prompt_reaches_the_pool_and_its_reply_never_does(cluster):
    (replica,), prompt = cluster.replicas("tiny"), new_tokens(150)
    reply = complete(cluster, prompt, ON_DEMAND | {"attention_threshold": 1000}, max_tokens=200).json()
    following = prompt + reply["choices"][0]["token_ids"]
    for _ in range(7):  # These drive it out of the engine's own cache.
        cluster.complete(replica, new_tokens(2000), max_tokens=1)
    tokens, account = cluster.complete(replica, following)
    assert sum(reused(account).values()) == 128 and "engine" not in reused(account) and account["exact"]
    assert tokens == cluster.complete(replica, following, cache="off")[0]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("windowed", ON_DEMAND, "no recall head"),
        ("tiny", {"attention": "local"}, "'full' or 'on_demand'"),
        ("tiny", {"attention_threshold": 0}, "needs"),
        ("tiny", ON_DEMAND | {"attention_threshold": "0"}, "valid number"),
    ],
)
def test_bad_options_are_refused(cluster, model, options, message):
    reply = complete(cluster, "Hi", options, model=model)
    assert reply.status_code == 400 and message in reply.json()["error"]["message"]
