import asyncio

import pytest
from collector import Collector, attributes_of

from memplane.cluster.config.schema import ConfigError, HttpConfig
from memplane.cluster.serving.request_log import CALLERS_HEADERS
from memplane.cluster.serving.request_record import Milliseconds, Move, RequestRecord
from memplane.cluster.serving.spans import Spans

TRACE = "ab" * 16
RECORD = RequestRecord(
    id="one",
    created=1e9,
    model="tiny",
    status="failed",
    http_status=503,
    attempts=2,
    ms=Milliseconds(queue=1, load=2, prefill=3, decode=4),
    moves=[Move(replica="old", cause="failed", created=1e9, at_token=7)],
    prompt_tokens=9,
    output_tokens=8,
    attainable_tokens=0,
)


def send(spans, *traceparents):
    async def run():
        for each in traceparents:
            CALLERS_HEADERS.set([(b"traceparent", each.encode())])
            spans.add("acme", RECORD)
        await spans.close(30)

    asyncio.run(run())


@pytest.mark.parametrize("protocol", ["http/protobuf", "http/json", "grpc"])
def test_the_standard_variables_name_the_collector_its_protocol_and_the_service(protocol, monkeypatch):
    with Collector() as collector:
        url = collector.listen_for_grpc() if protocol == "grpc" else collector.url
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("OTEL_SERVICE_NAME", "agents")
        send(Spans("ingress", None), f"00-{TRACE}-{'cd' * 8}-01")
    *phases, request = collector.spans(TRACE)
    times = [(each.name, each.end_time_unix_nano - each.start_time_unix_nano) for each in phases]
    assert times == [("queue", 1e6), ("load", 2e6), ("prefill", 3e6), ("decode", 4e6)]
    assert request.status.code == request.status.STATUS_CODE_ERROR
    assert attributes_of(request.events[0]) == {"replica": "old", "cause": "failed", "at_token": 7}
    assert attributes_of(collector.exports[0].resource_spans[0].resource)["service.name"] == "agents"


def test_a_trace_that_its_caller_does_not_sample_has_no_spans_and_a_bad_header_begins_a_new_trace():
    with Collector() as collector:
        send(Spans("ingress", f"{collector.url}/v1/traces"), f"00-{TRACE}-{'cd' * 8}-00", "nonsense")
    assert not collector.spans(TRACE)
    assert [each.parent_span_id for each in collector.spans() if each.name == "request"] == [b""]


def test_a_collector_that_cannot_be_used_is_refused_at_the_start(monkeypatch):
    with pytest.raises(ValueError, match="such as http://HOST:4318"):
        HttpConfig(otlp_endpoint="127.0.0.1:4318")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "thrift")
    with pytest.raises(ConfigError, match="http/protobuf or grpc"):
        Spans("ingress", None)
