"""Receives OTLP on loopback, over HTTP and over gRPC, and decodes it with OpenTelemetry's own protobuf classes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


def attributes_of(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


class Collector:
    def __init__(self):
        self.exports = []
        self.num_calls = 0
        self.is_answering = threading.Event()
        self.is_answering.set()

    def __enter__(self):
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
                body = self.rfile.read(int(self.headers["content-length"]))
                collector._take(messages.ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *arguments):
                pass

        self._http, self._grpc = ThreadingHTTPServer(("127.0.0.1", 0), Handler), None
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.is_answering.set()
        self._http.shutdown()
        self._http.server_close()
        if self._grpc:
            self._grpc.stop(0).wait()

    def listen_for_grpc(self):
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(SimpleNamespace(Export=self._take), self._grpc)
        port = self._grpc.add_insecure_port("127.0.0.1:0")
        self._grpc.start()
        return f"http://127.0.0.1:{port}"

    def spans(self, trace_id=None):
        scopes = (scope for export in self.exports for each in export.resource_spans for scope in each.scope_spans)
        return [span for scope in scopes for span in scope.spans if trace_id in (None, span.trace_id.hex())]

    def _take(self, export, context=None):
        self.num_calls += 1
        self.is_answering.wait()
        self.exports.append(export)
        return messages.ExportTraceServiceResponse()
