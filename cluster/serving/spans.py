"""Sends a request's phases to an OpenTelemetry collector. Only an ingress that has one imports this file."""

import asyncio
import os
import threading

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers

from memplane.cluster.config.schema import ConfigError
from memplane.cluster.serving.request_log import CALLERS_HEADERS
from memplane.cluster.serving.request_record import RequestRecord

TRACES_PATH = "/v1/traces"
_PROPAGATOR = TraceContextTextMapPropagator()


class Spans:
    """They are made when a request has ended. A thread sends them, and drops the oldest if too many wait."""

    def __init__(self, ingress: str, endpoint: str | None) -> None:
        """With no `endpoint`, the standard variables name the collector."""
        service = Resource.create({"service.instance.id": ingress})
        if str(service.attributes["service.name"]).startswith("unknown_service"):
            service = service.merge(Resource({"service.name": "memplane"}))
        self._provider = TracerProvider(resource=service, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("memplane")

    def add(self, tenant: str, record: RequestRecord) -> None:
        """No span names a subject, since no erasure reaches a collector."""
        parent = _PROPAGATOR.extract(Headers(raw=CALLERS_HEADERS.get([])))
        now_ns = int(1e9 * record.created)
        request = self._tracer.start_span("request", parent, SpanKind.SERVER, start_time=now_ns)
        if not request.is_recording():
            return
        request.set_attributes(_attributes(tenant, record))
        if record.status == "failed":
            request.set_status(StatusCode.ERROR)
        for move in record.moves:
            fields = move.model_dump(include={"replica", "cause", "at_token"})
            request.add_event("move", fields, int(1e9 * move.created))
        inside = set_span_in_context(request)
        for phase, time_ms in record.ms:
            if time_ms > 0:
                span = self._tracer.start_span(phase, inside, start_time=now_ns)
                now_ns += int(1e6 * time_ms)
                span.end(now_ns)
        request.end(now_ns)

    async def close(self, patience_s: float) -> None:
        """Sends what waits. The SDK would wait far longer for a collector that is away."""
        thread = threading.Thread(target=self._provider.shutdown, daemon=True)
        thread.start()
        await asyncio.to_thread(thread.join, patience_s)


def _exporter(endpoint: str | None) -> SpanExporter:
    if endpoint:
        return HttpExporter(endpoint.rstrip("/").removesuffix(TRACES_PATH) + TRACES_PATH)
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol == "grpc":
        return GrpcExporter()
    if protocol and protocol not in ("http/protobuf", "http/json"):  # A collector takes both at one address.
        fix = "Set it to http/protobuf or grpc, or set OTEL_TRACES_EXPORTER=none to send no spans."
        raise ConfigError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol}. {fix}")
    return HttpExporter()


def _attributes(tenant: str, record: RequestRecord) -> dict[str, str | int]:
    attributes: dict[str, str | int | None] = {
        "gen_ai.request.model": record.model,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.output_tokens": record.output_tokens,
        "http.response.status_code": record.http_status,
        "memplane.request_id": record.id,
        "memplane.tenant": tenant,
        "memplane.status": record.status,
        "memplane.replica": record.replica,
        "memplane.prefill_replica": record.prefill_replica,
        "memplane.attempts": record.attempts,
        "memplane.miss": record.miss.cause.value if record.miss else None,
    }
    attributes |= {f"memplane.reused.{tier}": count for tier, count in record.reused or ()}
    return {name: value for name, value in attributes.items() if value is not None}
