"""Several real ingresses with PostgreSQL, before one engine of a tiny random model: no single one of them matters."""

import json
import logging
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import openai
import psutil
import pytest
from collector import Collector, attributes_of
from live_cluster import TENANTS, new_tokens
from local_cluster import LocalCluster
from waiting import until

pytestmark = pytest.mark.slow
RATE = 3000
LIMITED = ("burst", "counted", "refused")
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "A private word"}], "max_tokens": 4}
ENDLESS = {"model": "tiny", "prompt": "Hi", "max_tokens": 2000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, cpu_environment, tiny_model, postgres, collector):
    args = {"dtype": "float32", "max_model_len": 2048, "kv_cache_memory_bytes": 64 << 20}
    limited = {name: {"keys": [{"name": name, "secret": name}], "tokens_per_minute": RATE} for name in LIMITED}
    config = {
        "models": [{"name": str(tiny_model), "alias": "tiny", "engine_args": args}],
        "http": {"otlp_endpoint": collector.url},
        "pool": {"dram": "64MiB"},
        "database": postgres.new_database(),
        "tenants": TENANTS | limited,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        with LocalCluster(tmp_path_factory.mktemp("ingresses"), config, key="acme-admin") as cluster:
            cluster.clients = {"ingress": cluster.http} | {name: cluster.add_ingress(name) for name in "bc"}
            yield cluster


def complete(http, key, num_tokens, **fields):
    body = {"model": "tiny", "prompt": new_tokens(num_tokens), "max_tokens": 10, "ignore_eos": True}
    return http.post("/v1/completions", json=body | fields, headers={"x-api-key": key})


def ended(http, request_id, key="acme-admin"):
    def find():
        reply = http.get(f"/v1/requests/{request_id}", headers={"x-api-key": key})
        return reply.is_success and reply.json()

    return until(find, 30)


def test_a_burst_at_three_ingresses_gets_the_rate_once(cluster):
    clients, began_s = list(cluster.clients.values()), time.monotonic()
    with ThreadPoolExecutor(30) as threads:
        replies = list(threads.map(lambda n: complete(clients[n % 3], "burst", 290), range(30)))
    allowed = RATE * (1 + (time.monotonic() - began_s) / 60)
    assert {reply.status_code for reply in replies} == {200, 429}
    used = sum(reply.json()["usage"]["total_tokens"] for reply in replies if reply.is_success)
    assert RATE <= used < 2 * allowed  # Each alone would have admitted all of its ten.
    assert complete(cluster.http, "acme-app", 290).is_success


def test_every_protocol_is_refused_in_its_own_shape_by_every_ingress(cluster):
    def num_refused():
        lines = cluster.http.get("/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith("memplane_rate_limited_total"))

    assert complete(cluster.http, "refused", 1, prompt=[new_tokens(2000) for _ in range(3)]).is_success
    before, second, third = num_refused(), cluster.clients["b"], cluster.clients["c"]
    with openai.OpenAI(base_url=f"{second.base_url}/v1", api_key="refused", max_retries=0) as gpt:
        with pytest.raises(openai.RateLimitError, match="3,000 tokens a minute") as refusal:
            gpt.chat.completions.create(**CHAT, stream=True)
        with pytest.raises(openai.RateLimitError):
            gpt.responses.create(model="tiny", input="Hi")
    assert 0 < int(refusal.value.response.headers["retry-after"]) <= 61
    assert ended(third, refusal.value.request_id, "refused")["http_status"] == 429
    with anthropic.Anthropic(base_url=str(third.base_url), api_key="refused", max_retries=0) as claude:
        with pytest.raises(anthropic.RateLimitError) as refusal:
            claude.messages.create(**CHAT)
        assert claude.messages.count_tokens(model="tiny", messages=CHAT["messages"]).input_tokens
    assert refusal.value.body["error"]["type"] == "rate_limit_error" and refusal.value.response.headers["retry-after"]
    workflow = third.post("/v1/workflows", json={"template": "any"}, headers={"x-api-key": "refused"})
    assert workflow.status_code == 429 and num_refused() == before + 4
    assert cluster.run(cluster.ingress.chat("refused", dict(CHAT)))["usage"]["completion_tokens"]


def test_what_counts_is_what_usage_reports_and_what_an_abandoned_stream_had_made(cluster, monkeypatch, caplog):
    rates, spent = cluster.ingress._rates, []
    monkeypatch.setattr(rates, "spend", lambda tenant, num_tokens: spent.append(num_tokens))
    caplog.set_level(logging.INFO, "memplane.cluster.http.gateway")

    def counted(path, body):
        spent.clear()
        reply = cluster.http.post(path, json=body, headers={"x-api-key": "counted"})
        ended(cluster.http, reply.headers["x-request-id"], "counted")
        return reply

    prompt = new_tokens(200)
    for path, body in (
        ("/v1/completions", {"model": "tiny", "prompt": prompt, "n": 3, "max_tokens": 7}),
        ("/v1/completions", {"model": "tiny", "prompt": [prompt, prompt[:9]], "max_tokens": 7}),
        ("/v1/responses", {"model": "tiny", "input": "Hi", "max_output_tokens": 16}),
    ):
        assert counted(path, body).json()["usage"]["total_tokens"] == sum(spent)
    events = counted("/v1/completions", ENDLESS | {"max_tokens": 40}).text.split("\n\n")
    assert json.loads(events[-3].removeprefix("data: "))["usage"]["total_tokens"] == sum(spent)
    assert counted("/v1/completions", {"model": "tiny", "prompt": new_tokens(3000)}).status_code == 400
    assert sum(spent) == 0
    spent.clear()
    cluster.run(cluster.ingress.chat("counted", CHAT | {"is_upkeep": True}))
    assert not spent
    assert cluster.run(cluster.ingress.chat("counted", dict(CHAT)))["usage"]["total_tokens"] == sum(spent)

    opened = cluster.http.post("/v1/sessions", json={"model": "tiny"}, headers={"x-api-key": "counted"})
    session = opened.raise_for_status().json()["id"]
    long_chat = CHAT | {"max_tokens": 2000, "ignore_eos": True, "stream": True}
    for path, body in (
        ("/v1/completions", ENDLESS),
        ("/v1/completions", ENDLESS | {"prompt": ["Hi", "Ho"], "n": 2}),
        ("/v1/chat/completions", long_chat),
        ("/v1/chat/completions", long_chat | {"memplane": {"session": session}}),
    ):
        spent.clear()
        with cluster.http.stream("POST", path, json=body, headers={"x-api-key": "counted"}) as stream:
            lines = (line for line in stream.iter_lines() if line)
            assert len([next(lines) for _ in range(21)]) == 21
        record = ended(cluster.http, stream.headers["x-request-id"], "counted")
        assert record["status"] == "cancelled" and 20 <= record["output_tokens"] < 2000
        assert sum(spent) == record["prompt_tokens"] + record["output_tokens"]

    def logged():
        return [each.fields["status"] for each in caplog.records if each.getMessage().startswith("POST")]

    until(lambda: len(logged()) == 10, 30)  # A session's turn ends after its record is made.
    assert logged() == [200, 200, 200, 200, 400, 201, *["cancelled"] * 4]


def test_a_requests_phases_are_spans_under_its_callers_and_a_stuck_collector_holds_up_nothing(cluster, collector):
    trace, parent = uuid.uuid4().hex, "12" * 8
    headers = {"traceparent": f"00-{trace}-{parent}-01"}
    reply = cluster.http.post("/v1/chat/completions", json=CHAT | {"subject": "private"}, headers=headers)
    until(lambda: "request" in [each.name for each in collector.spans(trace)], 30)
    *phases, request = collector.spans(trace)
    assert request.parent_span_id.hex() == parent and {each.parent_span_id for each in phases} == {request.span_id}
    record = ended(cluster.clients["b"], reply.headers["x-request-id"])
    times_ms = {each.name: round((each.end_time_unix_nano - each.start_time_unix_nano) / 1e6, 1) for each in phases}
    assert times_ms == {name: time_ms for name, time_ms in record["ms"].items() if time_ms}
    attributes = attributes_of(request)
    assert (attributes["memplane.replica"], attributes["memplane.attempts"]) == (record["replica"], 1)
    assert attributes["memplane.reused.engine"] == record["reused"]["engine"]
    assert attributes["gen_ai.usage.output_tokens"] == reply.json()["usage"]["completion_tokens"]
    assert not any(b"private" in export.SerializeToString() for export in collector.exports)

    collector.is_answering.clear()
    assert complete(cluster.http, "acme-app", 10).is_success
    until(lambda: collector.num_calls > len(collector.exports), 30)
    assert all(complete(cluster.http, "acme-app", 10).is_success for _ in range(3))
    assert collector.num_calls > len(collector.exports)
    collector.is_answering.set()


@contextmanager
def frozen(postgres):
    server = psutil.Process(int((postgres._folder / "data/postmaster.pid").read_text().split()[0]))
    server.suspend()
    processes = [server, *server.children()]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def test_model_requests_go_on_without_postgresql_and_the_upkeep(cluster, postgres):
    def serves():
        choice = {"structured_outputs": {"choice": ["yes", "no", uuid.uuid4().hex]}}
        for path, body in (
            ("/v1/chat/completions", CHAT | {"stream": True}),
            ("/v1/messages", CHAT),
            ("/v1/responses", {"model": "tiny", "input": "Hi", "max_output_tokens": 16, "store": False}),
            ("/v1/chat/completions", CHAT | choice),
        ):
            reply = cluster.http.post(path, json=body, timeout=20).raise_for_status()
            assert ended(cluster.clients["b"], reply.headers["x-request-id"])["status"] == "succeeded"
        return cluster.http.get("/readyz").is_success

    assert serves()  # The first grammar takes seconds.
    upkeep = cluster.peers.upkeep.running
    cluster.call(cluster.peers.upkeep.update, {})
    with ThreadPoolExecutor(8) as threads, frozen(postgres):
        reads = [threads.submit(cluster.http.get, "/v1/capsules") for _ in range(8)]  # They take the tenant's threads.
        assert serves() and not any(each.done() for each in reads)
    postgres.stop()
    try:
        assert serves()
        assert cluster.http.post("/v1/responses", json={"model": "tiny", "input": "Hi"}).status_code == 503
    finally:
        postgres.start()
        cluster.call(cluster.peers.upkeep.update, upkeep)
    assert cluster.http.get("/v1/capsules").is_success


def test_any_ingress_answers_for_one_that_has_died_or_retired_and_an_erasure_reaches_every_copy(cluster):
    def holders(request_id):
        held = {name: each._recent._own["acme"] | each._recent._copies["acme"] for name, each in ingresses.items()}
        return {name for name in held if request_id in held[name]}

    ingresses, clients = cluster.ingresses, cluster.clients
    ids = [
        clients[name].post("/v1/chat/completions", json=CHAT | {"subject": subject}).headers["x-request-id"]
        for name, subject in (("b", None), ("c", None), ("b", "ann"))
    ]
    records = clients["c"].get("/v1/requests?limit=3").json()["data"]
    assert [each["id"] for each in records] == ids[::-1]
    until(lambda: len(holders(ids[2])) == 3)
    cluster.kill_ingress("b")
    assert cluster.http.get("/v1/requests?limit=3").json()["data"] == records
    cluster.remove_ingress("b")
    newcomer = cluster.add_ingress("d")
    until(lambda: "d" in holders(ids[2]))
    cluster.remove_ingress("c")
    assert newcomer.get(f"/v1/requests?limit=2&after={ids[2]}").json()["data"] == records[1:]
    assert newcomer.get(f"/v1/requests/{ids[0]}", headers={"x-api-key": "globex-admin"}).status_code == 404
    newcomer.post("/v1/erasures", json={"subject": "ann"}).raise_for_status()
    assert not holders(ids[2])
    assert cluster.http.get(f"/v1/requests/{ids[2]}?subject=ann").status_code == 404


def test_an_ingress_that_drains_is_not_ready_turns_new_requests_away_and_ends_its_streams(cluster):
    """It leaves the cluster draining, so it is the last."""
    http, service = cluster.http, cluster.ingress.service
    assert http.get("/readyz").is_success
    cluster.call(service.announce_stop)
    assert [http.get(path).status_code for path in ("/readyz", "/health", "/-/healthz")] == [503] * 3
    body = ENDLESS | {"max_tokens": 200}
    with ThreadPoolExecutor() as threads, http.stream("POST", "/v1/completions", json=body) as stream:
        drain = threads.submit(cluster.run, service.drain())
        until(lambda: http.get("/v1/models").status_code == 503)
        assert http.get("/readyz").status_code == 503 and http.get("/healthz").is_success
        assert stream.read().endswith(b"data: [DONE]\n\n")
        drain.result(30)
