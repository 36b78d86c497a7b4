"""Requests that go on from one real engine to another: after a fault, in a drain, and from prefill to decode."""

import json

import pytest
from live_cluster import new_tokens
from replica_faults import (
    busy_service,
    die_in_mid_frame,
    drain,
    fall_silent,
    freeze_engine,
    joined,
    replace_member,
    stream,
)
from waiting import until

from memplane.cluster.routing import fleet

GREEDY = {"model": "small", "max_tokens": 16, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
STORY = "Once upon a time, in a small town by the sea,"


@pytest.fixture(autouse=True)
def every_replica_answers(cluster, monkeypatch):
    monkeypatch.setattr(fleet, "RETRY_S", 0.5)
    monkeypatch.setattr(fleet, "BUSY_HEARTBEAT_S", 0.1)
    monkeypatch.setattr(fleet, "IDLE_HEARTBEAT_S", 0.1)
    yield until(lambda: len(cluster.ingress._models[0].router.answering()) == 2)
    until(lambda: len(cluster.ingress._models[0].router.answering()) == 2)
    until(lambda: not any(replica["running"] for replica in cluster.replicas("small")))


@pytest.fixture(scope="module")
def unmoved(cluster):
    return joined(stream(cluster, GREEDY | {"prompt": STORY}))


@pytest.mark.parametrize("fault", [die_in_mid_frame, fall_silent, freeze_engine, drain])
def test_a_stream_goes_on_from_its_last_token_on_another_replica(cluster, unmoved, fault):
    chunks = stream(cluster, GREEDY | {"prompt": STORY}, fault)
    assert joined(chunks) == unmoved
    (move,) = chunks[-1]["memplane"]["moves"]
    assert move["cause"] == ("drained" if fault is drain else "failed") and 5 <= move["at_token"] < 16
    assert move["replica"] != chunks[-1]["memplane"]["replica"]
    assert chunks[-1]["usage"]["completion_tokens"] == 16


def test_plain_text_on_the_other_protocols_and_a_sessions_record_are_whole_after_a_move(cluster):
    settings = {"model": "small", "temperature": 0}
    question = "Tell me a long story."
    body = settings | {"input": question, "max_output_tokens": 14, "store": False}
    events = stream(cluster, body, die_in_mid_frame, "/v1/responses", after=9)
    text = "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
    assert events[-1]["memplane"]["moves"] and events[-1]["response"]["output"][0]["content"][0]["text"] == text
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    session = cluster.http.post("/v1/sessions", json={"model": "small"}).json()["id"]
    body = settings | {"messages": [{"role": "user", "content": question}], "max_tokens": 14}
    events = stream(cluster, body | {"memplane": {"session": session}}, drain, "/v1/messages")
    assert "".join(event["delta"].get("text", "") for event in events if "delta" in event) == text
    assert events[-1]["memplane"]["moves"]
    assert json.dumps(text) in cluster.http.get(f"/v1/sessions/{session}").text


def test_seeds_penalties_logprobs_and_stop_strings_hold_across_a_move_for_every_choice(cluster):
    body = GREEDY | {"prompt": STORY, "n": 2, "temperature": 1, "seed": 3, "frequency_penalty": 2, "logprobs": 1}
    body |= {"stop": [joined(stream(cluster, body), 1)[0][-12:-2]]}
    expected = stream(cluster, body)
    chunks = stream(cluster, body, die_in_mid_frame)
    assert chunks[-1]["memplane"]["moves"] and joined(chunks, 1)[2] == "stop"
    assert [joined(chunks, index) for index in (0, 1)] == [joined(expected, index) for index in (0, 1)]
    logprobs = [each for chunk in chunks for choice in chunk["choices"] for each in choice["logprobs"]["tokens"]]
    assert len(logprobs) == chunks[-1]["usage"]["completion_tokens"]


def test_a_tool_call_under_its_grammar_is_the_same_after_a_move(cluster):
    colours = {"enum": ["dark red and very pale blue"]}
    parameters = {"type": "object", "properties": {"colour": colours}, "required": ["colour"]}
    parameters["additionalProperties"] = False
    tool = {"type": "function", "function": {"name": "paint", "parameters": parameters, "strict": True}}
    body = {"model": "small", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 60}
    body |= {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "paint"}}}
    chunks = stream(cluster, body, die_in_mid_frame, "/v1/chat/completions", after=3)
    calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    arguments = "".join(call["function"].get("arguments", "") for call in calls)
    assert json.loads(arguments) == {"colour": colours["enum"][0]} and chunks[-1]["memplane"]["moves"]


def test_a_whole_reply_moves_too_and_loads_the_kv_of_its_earlier_tokens(cluster, threads):
    prompt = new_tokens(127)
    body = GREEDY | {"prompt": prompt, "stream": True, "logprobs": 0}
    (move,) = (chunks := stream(cluster, body, drain))[-1]["memplane"]["moves"]
    assert move["reused"]["dram"] > len(prompt) and not any(chunks[-1]["memplane"]["reused"].values())

    coming = threads.submit(cluster.http.post, "/v1/completions", json=GREEDY | {"prompt": prompt})
    with die_in_mid_frame(cluster, until(lambda: busy_service(cluster), period_s=0.005)):
        reply = coming.result().raise_for_status()
    assert cluster.http.get(f"/v1/requests/{reply.headers['x-request-id']}").json()["attempts"] == 2
    assert reply.json()["choices"][0]["token_ids"] == joined(chunks)[1]


def test_a_stream_that_names_its_replica_ends_with_an_error_when_that_is_lost(cluster):
    body = GREEDY | {"prompt": STORY, "max_tokens": 2000, "memplane": {"replica": cluster.replicas("small")[0]["id"]}}
    assert "The replica stopped" in str(stream(cluster, body, die_in_mid_frame, after=1)[-2:])


@pytest.fixture
def prefiller(cluster):
    name, model = cluster.replicas("small")[0]["id"], cluster.ingress._models[0]
    with replace_member(cluster, name, only_prefills=True):
        until(model.prefillers.router.answering)
        yield name


def complete(cluster, prompt, **fields):
    body = GREEDY | {"prompt": prompt, "max_tokens": 3} | fields
    reply = cluster.http.post("/v1/completions", json=body).raise_for_status().json()
    return reply["choices"][0]["token_ids"], reply["memplane"]


def test_a_long_new_prompt_is_computed_by_the_prefill_replica_and_the_next_turn_is_not(cluster, prefiller, threads):
    roles = {replica["id"]: replica["role"] for replica in cluster.replicas("small")}
    assert roles.pop(prefiller) == "prefill" and list(roles.values()) == ["decode"]
    (decoder,) = roles
    engine, reports = cluster.replica_servers[decoder].engine, []
    timed_report = engine._timed_report
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "_timed_report", lambda *given: reports.append(timed_report(*given)) or reports[-1])
        tokens, account = complete(cluster, prompt := new_tokens(260))
    assert (account["prefill_replica"], account["replica"]) == (prefiller, decoder)
    assert reports[0].reused.dram == 256 and not any(account["reused"].values())
    _, account = complete(cluster, prompt + tokens + new_tokens(20))
    assert "prefill_replica" not in account and account["reused"]["engine"] >= 256

    coming = threads.submit(complete, cluster, prompt, cache_salt="another")
    with die_in_mid_frame(cluster, until(lambda: busy_service(cluster), period_s=0.005)):
        alone, account = coming.result()
    assert alone == tokens and "prefill_replica" not in account
