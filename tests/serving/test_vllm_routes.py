"""/health, /tokenize and /detokenize."""

import httpx
import pytest
from capsule_calls import post

CHAT = [{"role": "user", "content": "Hello there."}]


def test_health_needs_no_key_and_fails_while_a_model_has_no_replica(cluster, monkeypatch):
    async def never():
        return False

    with httpx.Client(base_url=cluster.url, trust_env=False, verify=False) as anyone:
        reply = anyone.get("/health")
        assert (reply.status_code, reply.content) == (200, b"")
        assert anyone.post("/tokenize", json={"prompt": "a"}).status_code == 401
        monkeypatch.setattr(cluster.ingress._models[-1], "is_ready", never)
        assert anyone.get("/health").status_code == 503


def test_a_chat_has_the_tokens_that_the_model_is_given(cluster):
    given = post(cluster, "/v1/chat/completions", model="tiny", messages=CHAT, max_tokens=1, return_token_ids=True)
    reply = post(cluster, "/tokenize", model="org/tiny", messages=CHAT)
    assert reply["tokens"] == given["prompt_token_ids"]
    assert (reply["count"], reply["max_model_len"]) == (given["usage"]["prompt_tokens"], 2048)


def test_a_prompt_longer_than_the_context_comes_back_from_its_tokens(cluster):
    text = "Grüße, 世界! " * 300
    reply = cluster.http.post("/tokenize", json={"prompt": text, "return_token_strs": True, "hint": 1})
    assert reply.headers["x-memplane-ignored-fields"] == "hint"
    assert len(reply.json()["token_strs"]) == reply.json()["count"] > 2048
    assert post(cluster, "/detokenize", tokens=reply.json()["tokens"]) == {"prompt": text}


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/tokenize", {"messages": CHAT, "kv_transfer_params": {"prompt_token_ids": [1]}}, 400, "control channel"),
        ("/tokenize", {"messages": CHAT, "chat_template": "{{ 1 }}"}, 400, "untrusted chat template"),
        ("/tokenize", {"messages": CHAT, "memplane": {"recall": {}}}, 400, "memplane"),
        ("/tokenize", {"messages": [7]}, 400, "messages"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "org/tiny"),
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", [], 400, "JSON object"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens.0"),
        ("/detokenize", {"tokens": [2**62]}, 400, ""),
    ],
)
def test_a_bad_request_is_refused_by_name(cluster, path, body, status, named):
    reply = cluster.http.post(path, json=body)
    assert reply.status_code == status and named in reply.json()["error"]["message"]


def test_openapi_has_these_routes_and_those_of_the_encoder_and_mcp(cluster):
    paths = cluster.http.get("/openapi.json").json()["paths"]
    assert {"/health", "/tokenize", "/detokenize", "/v1/embeddings", "/mcp"} <= paths.keys()
