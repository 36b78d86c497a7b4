"""Sessions and directives on real engines."""

import json
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from live_cluster import new_tokens, reused
from notes import files_with
from tiny_models import CHUNK_TOKENS
from waiting import until

from memplane.benchmarks.directives.stored_kv import first_layer
from memplane.benchmarks.model_files import kv_shape

WORDS = ["red", "green", "blue", "river", "stone", "cloud", "seven", "table", "north", "bread", "glass", "horse"]


def message(num_words, role="user"):
    """A word is a token."""
    return {"role": role, "content": " ".join(random.SystemRandom().choices(WORDS, k=num_words))}


def history(*lengths):
    return [message(length, ["user", "assistant"][index % 2]) for index, length in enumerate(lengths)]


def post(cluster, path, **body):
    reply = cluster.http.post(path, json=body)
    assert reply.is_success, reply.text
    return reply.json()


def body_of(messages, model="tiny", fields=None, **options):
    body = {"model": model, "messages": messages, "max_tokens": 6, "temperature": 0, "return_token_ids": True}
    return body | {"memplane": options} | (fields or {})


def chat(cluster, *arguments, **options):
    return post(cluster, "/v1/chat/completions", **body_of(*arguments, **options))


def prefilled(reply):
    return reply["usage"]["prompt_tokens"] - sum(reply["memplane"]["reused"].values())


class Session:
    def __init__(self, cluster, made=None, **fields):
        self.cluster, self.made = cluster, made or post(cluster, "/v1/sessions", **{"model": "tiny"} | fields)
        self.id, self.path = self.made["id"], f"/v1/sessions/{self.made['id']}"

    def say(self, *messages, **options):
        return chat(self.cluster, list(messages), self.made["model"], session=self.id, **options)

    def direct(self, *directives, warm=False):
        return post(self.cluster, f"{self.path}/directives", directives=directives, warm=warm)["data"]

    def fork(self, **fields):
        return Session(self.cluster, post(self.cluster, f"{self.path}/fork", **fields))

    def messages(self):
        return self.cluster.http.get(self.path).json()["messages"]

    def statuses(self):
        return [each["status"] for each in self.messages()]

    def visible(self):
        return [
            {"role": each["role"], "content": each["content"]}
            for each in self.messages()
            if each["content"] is not None
        ]

    def log(self):
        return self.cluster.http.get(f"{self.path}/directives").json()["data"]


def flood(cluster):
    """Three times DRAM, and twice the engine's cache."""
    (replica,) = cluster.replicas("tiny")
    for _ in range(13):
        cluster.complete(replica, new_tokens(2000), 1)


def test_a_turn_prefills_only_what_is_new_on_any_replica_and_branches_share_kv(cluster):
    session, (first, second) = Session(cluster, model="small"), cluster.replicas("small")
    # It spells these letters one to a token, as no tokenizer would.
    odd = {"allowed_token_ids": [81, 82], "max_tokens": 12, "temperature": 1}
    one = session.say(message(100), replica=first["id"], fields=odd)
    two = session.say(message(10), replica=second["id"])
    assert (
        two["prompt_token_ids"][: one["usage"]["total_tokens"]]
        == one["prompt_token_ids"] + one["choices"][0]["token_ids"]
    )
    assert sum(reused(two["memplane"]).values()) >= 128 and two["memplane"]["message_index"] == 3
    branch = session.fork(messages=2)
    assert prefilled(branch.say(message(10))) < 64 and len(branch.messages()) == len(session.messages()) == 4
    assert len(post(cluster, f"{session.path}/rollback", messages=3)["messages"]) == 3
    assert session.say()["choices"][0]["token_ids"] == two["choices"][0]["token_ids"]
    assert cluster.http.get(session.path, headers={"x-api-key": "globex-admin"}).status_code == 404


def test_a_subjects_session_and_its_requests_are_not_reached_without_that_subject(cluster):
    subject, app = uuid.uuid4().hex, {"x-api-key": "acme-app"}
    session = Session(cluster, subject=subject)
    turn = partial(cluster.http.post, "/v1/chat/completions", headers=app | {"x-request-id": subject})
    assert turn(json=body_of([message(3)], session=session.id)).status_code == 404
    assert turn(json=body_of([message(3)], session=session.id, subject=subject)).status_code == 200
    for path in (session.path, "/v1/sessions", f"/v1/requests/{subject}", "/v1/requests"):
        for named in ({}, {"subject": "bob"}, {"subject": subject}):
            assert (subject in cluster.http.get(path, params=named, headers=app).text) == (subject in named.values())
    for path in ("/v1/sessions", "/v1/capsules", "/v1/chat/completions"):
        assert "in its body" in cluster.http.post(path, params={"subject": subject}, json={}).text
    post(cluster, "/v1/erasures", subject=subject)
    assert subject not in cluster.http.get("/v1/requests").text


def test_a_second_turn_gets_a_409_and_one_that_is_abandoned_is_not_kept(cluster):
    session, long = Session(cluster), {"max_tokens": 1500, "ignore_eos": True, "stream": True}
    other = partial(cluster.http.post, "/v1/chat/completions", json=body_of([message(3)], session=session.id))
    with cluster.http.stream(
        "POST", "/v1/chat/completions", json=body_of([message(9)], fields=long, session=session.id)
    ) as reply:
        next(lines := reply.iter_lines())
        assert other().status_code == 409 and next(lines) == ""
    until(lambda: other().is_success)
    with ThreadPoolExecutor(6) as threads:
        codes = [each.status_code for each in threads.map(lambda _: other(), range(6))]
    assert set(codes) <= {200, 409}
    assert [each["role"] for each in session.messages()] == ["user", "assistant"] * (1 + codes.count(200))


def test_recompute_equals_a_fresh_request_and_is_warmed(cluster):
    session = Session(cluster, messages=history(200, 50, 60, 300))
    session.say(message(20))
    drop, replace = session.direct(
        {"op": "drop", "messages": [1, 2]}, {"op": "replace", "messages": [2, 3], "content": "Short."}, warm=True
    )
    assert (drop["dropped"], drop["moved"], replace["mode"]) == (56, 0, "recompute") and 200 < drop["kept"] < 250
    edited, reply = [*session.visible(), last := message(5)], session.say(last)
    fresh = chat(cluster, edited, cache="off")
    assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == (
        fresh["prompt_token_ids"],
        fresh["choices"][0]["token_ids"],
    )
    assert prefilled(reply) < 50 and reply["memplane"]["exact"]


def test_splices_move_the_later_kv_and_leave_first_layer_keys_as_if_fresh(cluster, tiny_model):
    session = Session(cluster, messages=history(70, 130, 91, 203, 57, 111))
    session.say(message(20))
    for edit in [
        {"op": "replace", "messages": [1, 2], "content": message(17)["content"]},
        {"op": "drop", "messages": [2, 3]},
        {"op": "replace", "messages": [0, 1], "content": message(99)["content"]},
    ]:
        reply = session.say(message(40), directives=[edit | {"mode": "splice"}])
        (logged,) = reply["memplane"]["directives"]
        assert (
            not reply["memplane"]["exact"]
            and prefilled(reply) < 130
            and logged["moved"] > 300
            and logged["mode"] == "splice"
        )
    plain = session.say(message(5))
    assert prefilled(plain) < 64 and not plain["memplane"]["exact"]
    tokens, (replica,) = plain["prompt_token_ids"], cluster.replicas("tiny")

    keys_of = partial(
        first_layer, cluster.folder / "kv", kv_shape(str(tiny_model)), partial(post, cluster, "/v1/cluster/flush")
    )
    spliced = keys_of(lambda: session.direct({"op": "pin", "ttl_s": 2}))
    fresh = keys_of(lambda: (cluster.complete(replica, tokens, 1, cache_salt=uuid.uuid4().hex), time.sleep(0.5)))
    assert len(fresh) > 600 and np.allclose(spliced[: len(fresh)], fresh, atol=2e-3)
    assert (
        sum(cluster.complete(replica, tokens, 1)[1]["reused"].values()) <= 32
    )  # None of it is found under an exact key.

    session.direct({"op": "drop", "messages": [3, 4]})
    assert session.say(message(5))["memplane"]["exact"]


def test_a_spliced_session_is_put_together_again_on_another_replica(cluster):
    session, (first, second) = Session(cluster, model="small", messages=history(30, 60, 150)), cluster.replicas("small")
    session.say(message(5), replica=first["id"])
    session.direct({"op": "replace", "messages": [1, 2], "content": "Short.", "mode": "splice"}, warm=True)
    here = session.say(message(5), replica=first["id"])
    post(cluster, f"{session.path}/rollback", messages=6)
    there = session.say(replica=second["id"])
    assert there["choices"][0]["token_ids"] == here["choices"][0]["token_ids"] and prefilled(there) <= 32


def test_without_a_session_a_splice_uses_the_unedited_prompts_kv_or_else_recomputes(cluster):
    messages, splice = history(40, 100, 300), [{"op": "drop", "messages": [1, 2], "mode": "splice"}]
    cold = chat(cluster, messages, directives=splice)["memplane"]
    assert cold["exact"] and (cold["directives"][0]["mode"], cold["directives"][0]["moved"]) == ("recompute", 0)
    chat(cluster, messages)
    assert (
        prefilled(warm := chat(cluster, messages, directives=splice)) <= CHUNK_TOKENS and not warm["memplane"]["exact"]
    )


@pytest.mark.slow
def test_pins_outlast_a_flood_and_implied_ones_give_way_and_fail_nothing(cluster, claude, gpt):
    def pinned_chunks():
        return cluster.shard()["tiers"][0]["pinned_bytes"] >> 20

    until(lambda: pinned_chunks() == 0)
    for _ in range(2):  # The quota is 32 chunks.
        gpt.chat.completions.create(model="tiny", messages=[message(1200)], max_tokens=1, prompt_cache_key="k")
    until(lambda: pinned_chunks() == 19)
    session = Session(cluster, messages=history(500, 400))
    assert session.direct({"op": "pin", "ttl_s": 600})[0]["kept"] == 896 and pinned_chunks() == 14
    session.say(message(200))
    until(lambda: pinned_chunks() == 17)
    system = [{"type": "text", "text": message(300)["content"], "cache_control": {"type": "ephemeral"}}]
    ask = partial(claude.messages.create, model="tiny", system=system, messages=[message(3)], max_tokens=1)
    ask()
    until(lambda: pinned_chunks() == 21)
    large = Session(cluster, messages=history(1200, 10))
    refused = cluster.http.post(
        f"{large.path}/directives",
        json={"directives": [{"op": "pin", "messages": [0, 1]}, {"op": "drop", "messages": [1, 2]}]},
    )
    assert refused.status_code == 409 and "pinned" in refused.text
    assert (large.log(), large.statuses(), pinned_chunks()) == ([], ["active"] * 2, 21)

    flood(cluster)

    assert reused(session.say(message(5))["memplane"]) == {"dram": 17 * CHUNK_TOKENS} and reused(ask().memplane) == {
        "dram": 256
    }
    session.direct({"op": "release"})
    until(lambda: pinned_chunks() == 4)
    large.direct({"op": "prefetch"})
    until(lambda: cluster.http.get("/v1/requests?limit=1").json()["data"][0]["id"].startswith(large.id))
    assert reused(large.say(message(5))["memplane"]).keys() == {"engine"}
    assert Session(cluster, messages=history(1950)).direct({"op": "pin", "ttl_s": 4})[0]["kept"] == 30 * CHUNK_TOKENS
    until(lambda: pinned_chunks() == 0)  # It took the implied pin's room, and has expired.


def test_scratch_is_used_now_and_left_nowhere(cluster):
    session, (replica,), marker = Session(cluster), cluster.replicas("tiny"), uuid.uuid4().hex
    secret = {"role": "user", "content": f"{marker} {message(200)['content']}"}
    reply = session.say(message(150), secret, message(100), directives=[{"op": "scratch", "messages": [1, 2]}])
    kept = reply["memplane"]["directives"][0]["kept"]
    assert 150 < kept < 200 < len(reply["prompt_token_ids"]) - kept
    assert sum(cluster.complete(replica, reply["prompt_token_ids"], 1)[1]["reused"].values()) == kept // 32 * 32
    assert session.statuses() == ["active", "scratch", "active", "active"] and not files_with(
        cluster.folder / "state", marker
    )
    assert session.say(message(5))["usage"]["prompt_tokens"] < 350


@pytest.mark.parametrize("stream", [False, True])
def test_scopes_reach_neither_the_reply_nor_the_context_nor_any_cache(cluster, stream):
    session, (replica,), thought = (
        Session(cluster, policies={"scopes": True}),
        cluster.replicas("tiny"),
        uuid.uuid4().hex * 4,
    )
    forced = {"structured_outputs": {"choice": [f"So <think>{thought}</think><final>yes</final><scratch>{thought}"]}}
    asked = {"role": "user", "content": f"<think>only text</think> {message(100)['content']} <think>"}
    body = body_of([asked], fields=forced | {"max_tokens": 400, "stream": stream}, session=session.id)
    text = cluster.http.post("/v1/chat/completions", json=body).text
    chunks = (
        [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
        if stream
        else [json.loads(text)]
    )
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(each["delta" if stream else "message"].get("content") or "" for each in choices) == "So yes"
    assert session.visible() == [asked, {"role": "assistant", "content": "So yes"}]
    whole = chunks[0]["prompt_token_ids"] + [token for each in choices for token in each.get("token_ids") or ()]
    assert (
        sum(cluster.complete(replica, whole, 1)[1]["reused"].values())
        <= len(chunks[0]["prompt_token_ids"]) + 6
        < len(whole) - 128
    )


def test_a_reply_that_mentions_a_tag_is_whole(cluster):
    session, words = Session(cluster), "Write <think> or <scratch> to hide the rest."
    reply = session.say(message(5), fields={"structured_outputs": {"choice": [words]}, "max_tokens": 60})
    assert reply["choices"][0]["message"]["content"] == session.messages()[1]["content"] == words


def test_a_streamed_tool_call_is_kept_and_its_old_output_is_cut_by_splicing_unless_pinned(cluster):
    tool = {
        "type": "function",
        "function": {
            "name": "look",
            "strict": True,
            "parameters": {
                "type": "object",
                "properties": {"at": {"enum": ["sky"]}},
                "required": ["at"],
                "additionalProperties": False,
            },
        },
    }
    session = Session(
        cluster,
        model="small",
        tools=[tool],
        policies={"cut_tool_output": {"after_turns": 1, "keep_chars": 20, "mode": "splice"}},
    )
    named = {"tool_choice": {"type": "function", "function": {"name": "look"}}, "max_tokens": 60, "stream": True}
    cluster.http.post(
        "/v1/chat/completions", json=body_of([message(5)], "small", named, session=session.id)
    ).raise_for_status()
    (call,) = session.messages()[1]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("look", {"at": "sky"})
    results = [message(80, "tool") | {"tool_call_id": call["id"]} for _ in range(2)]
    session.say(*results, directives=[{"op": "pin", "messages": [3, 4], "ttl_s": 30}])
    reply = session.say(message(5))
    assert session.statuses()[2:4] == ["cut", "active"] and not reply["memplane"]["exact"]
    assert [(each["op"], each["source"]) for each in session.log()] == [("pin", "request"), ("cut", "policy")]
    session.direct({"op": "release"})


def test_a_summary_is_a_capsule_and_a_correction_reaches_it_and_the_replies_and_is_never_spliced(cluster):
    subject = uuid.uuid4().hex
    fact = post(cluster, "/v1/capsules", subject=subject, text="The door code is 4711.")["id"]
    session = Session(cluster, subject=subject, policies={"summarize": {"at": 0.2, "keep_turns": 1, "mode": "splice"}})
    session.say(
        {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Her name is Ada."}, capsules=[fact]
    )
    session.say(message(200))
    reply = session.say(message(150))
    assert session.statuses()[:4] == ["active", "summarized", "summarized", "active"] and not reply["memplane"]["exact"]
    summary = cluster.http.get(f"/v1/capsules/{reply['memplane']['directives'][0]['capsules'][0]}").json()
    transcript = cluster.http.get(f"/v1/capsules/{summary['depends_on'][0]}").json()
    assert (transcript["kind"], transcript["depends_on"]) == ("transcript", [fact]) and "Ada" in transcript["text"]
    found = post(cluster, "/v1/capsules/search", query="Her name is Ada. What is the door code?", subject=subject)
    assert [each["id"] for each in found["data"] if each["subject"]] == [fact]

    receipt = post(cluster, f"/v1/capsules/{fact}/correct", text="The door code is 9000.")

    assert {summary["id"], session.id} <= set(receipt["stale"]) and session.statuses()[1:] == ["active", "stale"] * 3
    post(cluster, f"{session.path}/rollback", messages=5)
    after = session.say(message(1), directives=[{"op": "drop", "messages": [1, 2], "mode": "splice"}])["memplane"]
    assert after["exact"] and after["capsules"] == [{"id": fact, "version": 2}]
    assert session.id in post(cluster, "/v1/erasures", subject=subject)["erased"]


def test_erasing_a_session_takes_its_text_and_kv_and_spares_what_others_share(cluster):
    system, (replica,), marker = message(200, "system"), cluster.replicas("tiny"), uuid.uuid4().hex
    doomed, other = Session(cluster, messages=[system]), Session(cluster, messages=[system])
    doomed.say({"role": "user", "content": f"{marker} {message(200)['content']}"})
    tokens = doomed.say(message(200))["prompt_token_ids"]
    other.say(message(200))
    doomed.fork(messages=1)

    erased = cluster.http.delete(doomed.path).json()

    assert (erased["status"], erased["erased"], cluster.http.get(doomed.path).status_code) == (
        "completed",
        [doomed.id],
        404,
    )
    assert not files_with(cluster.folder / "state", marker) and prefilled(other.say(message(5))) < 100
    assert sum(cluster.complete(replica, tokens, 1)[1]["reused"].values()) == 192


@pytest.mark.parametrize(
    ("model", "directives", "cause"),
    [
        ("tiny", [{"op": "forget", "messages": [0, 1]}], "'replace'"),
        ("tiny", [{"op": "drop", "messages": [0, 1]}, {"op": "drop", "messages": [2, 9]}], "passes the end"),
        ("tiny", [{"op": "drop", "messages": [0, 2]}, {"op": "summarize", "messages": [1, 3]}], "overlap"),
        ("tiny", [{"op": "drop", "messages": [0, 3]}], "No message"),
        ("tiny", [{"op": "replace", "messages": [0, 1], "content": "word " * 3000}], "context is 2048"),
        ("windowed", [{"op": "drop", "messages": [0, 1], "mode": "splice"}], "cannot splice"),
    ],
)
def test_a_refused_turn_changes_nothing(cluster, model, directives, cause):
    session = Session(cluster, model=model, messages=history(5, 5))
    reply = cluster.http.post(
        "/v1/chat/completions", json=body_of([message(3)], model, session=session.id, directives=directives)
    )
    assert reply.status_code == 400 and cause in reply.text
    assert (session.statuses(), session.log()) == (["active"] * 2, [])
    assert session.say(message(3))["memplane"]["message_index"] == 3
