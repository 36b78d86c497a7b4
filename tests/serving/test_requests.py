"""Who may ask what, and what a bad request is told."""

import httpx
import pytest
from live_cluster import new_tokens
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from prometheus_client import REGISTRY
from waiting import until

CHAT = "/v1/chat/completions"
BODY = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "temperature": 0}


@pytest.mark.parametrize(
    ("key", "path", "body", "status"),
    [
        ("", CHAT, BODY, 401),
        ("wrong", "/v1/models", None, 401),
        ("acme-reviewer", CHAT, BODY, 403),
        ("acme-app", CHAT, BODY | {"memplane": {"replica": "any"}}, 403),
        ("acme-app", "/v1/cluster", None, 403),
        ("acme-app", CHAT, BODY, 200),
        ("acme-admin", CHAT, BODY | {"memplane": {"replica": "gone"}}, 404),
        ("acme-app", "/v1/completions", {"model": "tiny", "prompt": [1 << 40] * 70}, 400),
        ("acme-app", CHAT, BODY | {"top_k": 1 << 70, "temperature": 1}, 400),
        ("acme-admin", "/invocations", BODY, 404),
        ("acme-admin", "/scale_elastic_ep", {}, 404),
        ("", "/healthz", None, 200),
        ("", "/readyz", None, 200),
    ],
)
def test_a_key_opens_what_its_roles_allow_and_every_reply_has_an_id(cluster, key, path, body, status):
    reply = cluster.http.request("GET" if body is None else "POST", path, json=body, headers={"x-api-key": key})
    assert reply.status_code == status
    assert reply.headers["x-request-id"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"messages": [{"role": "user", "content": "word " * 3000}]}, "maximum context length is 2048"),
        ({"messages": "Hello"}, "messages"),
        ({"temperature": -1}, "temperature"),
        ({"guided_json": {"type": "object"}}, "Use `structured_outputs`"),
        ({"kv_transfer_params": {"cache": "on"}}, "control channel"),
        ({"vllm_xargs": {"a": 1}}, "control channel"),
        ({"previous_response_id": "resp_1"}, "only /v1/responses"),
        ({"memplane": {"cache": "maybe"}}, "memplane.cache"),
        ({"logit_bias": {"999999": 1}}, "vocab"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": 5}}}}, "Grammar"),
        ({"structured_outputs": {"json": {"$ref": "#"}}}, "leads back to itself"),
        ({"structured_outputs": {"json": {"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}]}}}}}, "leads back"),
        ({"structured_outputs": {"json": {"properties": dict.fromkeys(map(str, range(501)), True)}}}, "too many"),
        ({"structured_outputs": {"regex": "a" * 600_000}}, "Shorten it"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_why(cluster, change, message):
    reply = cluster.http.post(CHAT, json=BODY | change)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]
    assert "Traceback" not in reply.text and ".py" not in reply.text


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"model": "a", "model": "b"}', b"[" * 5000, b"\xff"])
def test_a_malformed_body_is_refused(cluster, content):
    reply = cluster.http.post(CHAT, content=content, headers={"content-type": "application/json"})
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith("The body")


def text(reply):
    return reply["choices"][0]["message"]["content"]


TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
# For each field of the official client: a value, and how its effect shows, given the reply without it.
WORKS = {
    "frequency_penalty": (-2, lambda reply, plain: text(reply) != text(plain)),
    "presence_penalty": (-2, lambda reply, plain: text(reply) != text(plain)),
    "logit_bias": ({"28": 100}, lambda reply, plain: set(text(reply)) == {","}),
    "logprobs": (True, lambda reply, plain: reply["choices"][0]["logprobs"]["content"]),
    "max_completion_tokens": (1, lambda reply, plain: reply["usage"]["completion_tokens"] == 1),
    "max_tokens": (1, lambda reply, plain: reply["usage"]["completion_tokens"] == 1),
    "stop": (list("aeio"), lambda reply, plain: reply["choices"][0]["finish_reason"] == "stop"),
    "temperature": (2, lambda reply, plain: text(reply) != text(plain)),
    "response_format": ({"type": "json_object"}, lambda reply, plain: text(reply).startswith("{")),
}
REFUSED = {"n": 2, "top_logprobs": 2, "tools": [TOOL], "tool_choice": "required", "top_p": 7}
REFUSED |= {"seed": "x", "stream_options": {"include_usage": True}, "reasoning_effort": "some"}
REFUSED |= {"parallel_tool_calls": "x", "model": ["tiny"], "messages": 1, "user": 1}
PINS = {"prompt_cache_key", "prompt_cache_retention"}
MUST_BE_REFUSED = {"audio", "functions", "function_call", "web_search_options", *REFUSED}


@pytest.mark.parametrize("field", sorted(CompletionCreateParamsBase.__annotations__))
def test_every_field_of_the_official_client_works_is_refused_or_is_named(cluster, field):
    body = BODY | {"max_tokens": 24}
    if field in WORKS:
        value, shows = WORKS[field]
        assert shows(*(cluster.http.post(CHAT, json=body | change).json() for change in ({field: value}, {})))
    else:
        reply = cluster.http.post(CHAT, json=body | {field: REFUSED.get(field, "x")})
        is_named = reply.headers.get("x-memplane-ignored-fields") == field
        assert reply.status_code == 400 or (field not in MUST_BE_REFUSED and (is_named or field in PINS))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"), [(CHAT, BODY), ("/v1/messages", BODY), ("/v1/responses", {"input": "Hi", "max_output_tokens": 2})]
)
def test_a_field_of_next_month_is_served_named_and_counted(cluster, path, body, stream):
    def counted():
        return REGISTRY.get_sample_value("memplane_ignored_fields_total", {"field": "client_metadata"}) or 0

    before = counted()
    news = {"client_metadata": {"installation": "7"}, "é\r\nx: y": 1, "nothing": None}
    reply = cluster.http.post(path, json={"model": "tiny", "stream": stream} | body | news)
    assert reply.status_code == 200
    assert reply.headers["x-memplane-ignored-fields"] == "client_metadata, %C3%A9%0D%0Ax%3A%20y"
    assert counted() == before + 1


def test_openapi_describes_every_route(cluster):
    described = cluster.http.get("/openapi.json").json()
    assert {CHAT, "/v1/messages", "/v1/responses", "/v1/workflows", "/v1/cluster"} <= described["paths"].keys()
    assert "memplane" in described["components"]["schemas"]["ChatCompletionRequest"]["properties"]


def test_a_tenant_sees_where_its_own_requests_spent_their_time(cluster):
    body = {"model": "small", "prompt": new_tokens(100), "max_tokens": 30, "ignore_eos": True}
    replies = [cluster.http.post("/v1/completions", json=body | {"stream": stream}) for stream in (False, True)]
    ids = [reply.headers["x-request-id"] for reply in replies]
    record = cluster.http.get(f"/v1/requests/{ids[0]}").json()
    assert record | replies[0].json()["memplane"] == record
    assert (record["status"], record["attempts"], record["model"]) == ("succeeded", 1, "small")
    assert record["ms"]["decode"] > record["ms"]["prefill"] / 10 > 0 == record["ms"]["load"]
    assert sum(record["ms"].values()) <= 1000 * replies[0].elapsed.total_seconds() + 50
    first = cluster.http.get("/v1/requests?limit=1").json()
    assert ([each["id"] for each in first["data"]], first["has_more"]) == (ids[1:], True)
    assert first["data"][0]["status"] == "succeeded"
    assert cluster.http.get(f"/v1/requests?limit=1&after={ids[1]}").json()["data"] == [record]
    assert cluster.http.get(f"/v1/requests/{ids[0]}", headers={"x-api-key": "globex-admin"}).status_code == 404


def test_a_request_that_is_abandoned_or_refused_is_recorded_so(cluster):
    body = {"model": "small", "prompt": "Hi", "max_tokens": 2000, "ignore_eos": True}
    for number in range(4):
        with pytest.raises(httpx.ReadTimeout):
            cluster.http.post("/v1/completions", json=body, headers={"x-request-id": f"left-{number}"}, timeout=0.5)
    until(lambda: not any(replica["running"] for replica in cluster.replicas("small")), 30)
    refused = cluster.http.post("/v1/completions", json=body | {"prompt": new_tokens(3000)})
    records = cluster.http.get("/v1/requests?limit=5").json()["data"]
    assert [(each["status"], each["http_status"]) for each in records] == [("failed", 400)] + [("cancelled", None)] * 4
    assert records[0]["id"] == refused.headers["x-request-id"]


def test_a_schema_may_hold_itself(cluster):
    tree = {"type": "object", "properties": {"next": {"anyOf": [{"type": "null"}, {"$ref": "#"}]}}}
    assert cluster.http.post(CHAT, json=BODY | {"structured_outputs": {"json": tree}}).status_code == 200
