"""Text that goes straight to the client must make the stream that vLLM would have made."""

import json
import re

import pytest

from memplane.engine.protocols.shortcut import TextShortcut

QUESTION = [{"role": "user", "content": "Hello"}]
ODD = 'Say "é", \\ \n\t 日本語 🙂 </s> "sequence_number":1 and so on, and so on'
FORCED = {"structured_outputs": {"choice": [ODD]}, "max_tokens": 120}
CASES = {
    "chat": ("/v1/chat/completions", {"messages": QUESTION, "max_tokens": 40}),
    "odd text": ("/v1/chat/completions", {"messages": QUESTION, **FORCED}),
    "a tool parser, and no tools": ("/v1/chat/completions", {"model": "small", "messages": QUESTION, "max_tokens": 8}),
    "completions": ("/v1/completions", {"prompt": "Hello", "max_tokens": 40}),
    "responses": ("/v1/responses", {"input": "Hello", "max_output_tokens": 40}),
    "messages": ("/v1/messages", {"messages": QUESTION, "max_tokens": 40}),
}
NOT_PLAIN = {
    "token ids": {"return_token_ids": True},
    "logprobs": {"logprobs": 1},
    "running usage": {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    "a stop string": {"stop": ["zzzz"]},
    "two samples": {"n": 2, "temperature": 1},
    "two prompts": {"prompt": ["Hello", "Hello"]},
}


@pytest.fixture
def written(monkeypatch):
    texts, write = [], TextShortcut.write
    monkeypatch.setattr(TextShortcut, "write", lambda self, text, ids: (texts.append(text), write(self, text, ids)))
    return texts


def stream(cluster, path, body):
    body = {"model": "tiny", "temperature": 0, "stream": True, "memplane": {"cache": "off"}} | body
    reply = cluster.http.post(path, json=body).raise_for_status()
    return [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: {")]


def joined(events):
    """Its text, and its other events less what differs from one request to the next."""
    text, others = "", []
    for event in events:
        (choice,) = event.get("choices", [{}])
        delta = event.get("delta") or choice.get("delta") or choice
        piece = delta if isinstance(delta, str) else delta.get("content") or delta.get("text") or ""
        text += piece
        is_only_text = "delta" in event.get("type", "") and event["type"] != "message_delta"
        if not is_only_text and (not choice or choice["finish_reason"] or "role" in delta):
            dumped = json.dumps(event | {"choices": choice.get("finish_reason")})
            others.append(re.sub(r'"(\w*id|created\w*|completed_at|sequence_number|replica)": [^,}]+', "", dumped))
    return text, others


@pytest.mark.parametrize("case", CASES)
def test_the_stream_is_vllms_own(cluster, monkeypatch, written, case):
    quick = stream(cluster, *CASES[case])
    assert written
    monkeypatch.setattr(TextShortcut, "is_ready", False)
    assert joined(quick) == joined(stream(cluster, *CASES[case]))
    if case == "odd text":
        assert joined(quick)[0] == ODD
    if case == "responses":
        assert [event["sequence_number"] for event in quick] == list(range(len(quick)))
        assert quick[-1]["response"]["output"][0]["content"][0]["text"] == joined(quick)[0]


def test_a_client_that_lags_now_and_then_gets_every_token_once_and_in_order(cluster, monkeypatch, written):
    expected, is_ready, calls = joined(stream(cluster, *CASES["responses"])), TextShortcut.is_ready.fget, []
    lagging = property(lambda self: is_ready(self) and (calls.append(1) or len(calls) % 5 < 3))
    monkeypatch.setattr(TextShortcut, "is_ready", lagging)
    events = stream(cluster, *CASES["responses"])
    assert joined(events) == expected and len(calls) > 5
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


@pytest.mark.parametrize("case", NOT_PLAIN)
def test_a_stream_whose_events_hold_more_than_text_takes_no_shortcut(cluster, written, case):
    assert len(stream(cluster, "/v1/completions", {"prompt": "Hello", "max_tokens": 12} | NOT_PLAIN[case])) > 1
    assert not written
