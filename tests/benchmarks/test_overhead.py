import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.overhead.client import Load, Target, run_load
from memplane.benchmarks.overhead.prompts import short_prompt
from memplane.benchmarks.overhead.protocols import PROTOCOLS

TOKEN = {"choices": [{"delta": {"content": "a"}, "finish_reason": None}]}
LAST_TOKEN = {"choices": [{"finish_reason": "length"}]}
RESPONSE = {"status": "incomplete", "error": None, "usage": {"output_tokens": 5}}
WHOLE = {
    "chat": LAST_TOKEN | {"usage": {"completion_tokens": 5}},
    "completions": LAST_TOKEN | {"usage": {"completion_tokens": 5}},
    "responses": RESPONSE,
    "messages": {"stop_reason": "end_turn", "usage": {"output_tokens": 3}},
}
STREAMED = {
    "chat": [TOKEN, LAST_TOKEN],
    "completions": [TOKEN, LAST_TOKEN],
    "responses": [{"response": {"status": "in_progress", "usage": None}}, {"delta": "a"}, {"response": RESPONSE}],
    "messages": [
        {"delta": {"text": "a"}},
        {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 3}},
        {"type": "message_stop"},
    ],
}


def events(parts):
    return "".join(f"data: {json.dumps(part)}\n\n" for part in parts) + "data: [DONE]\n\n"


@contextmanager
def server(text, status=200, is_cut=False):
    """Yields its port, and the bodies that it has received. Its chunks end in the middle of events."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(status)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            chunks = [text[start : start + 17] for start in range(0, len(text), 17)] + ([] if is_cut else [""])
            self.wfile.write("".join(f"{len(chunk):x}\r\n{chunk}\r\n" for chunk in chunks).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        try:
            yield http.server_port, bodies
        finally:
            http.shutdown()


def send(ports, **options):
    load = Load(**{"prompt": short_prompt, "max_tokens": 5, "concurrency": 1, "num_requests": 1} | options)
    return run_load(Target(ports, "model", "key"), load)


@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.name)
def test_a_reply_counts_for_the_tokens_that_were_generated(protocol, is_streamed):
    name = protocol.name.removeprefix("unstored_")
    text = events(STREAMED[name]) if is_streamed else json.dumps(WHOLE[name])
    with server(text) as (port, bodies):
        (reply,) = send([port], protocol=protocol, is_streamed=is_streamed)
    assert reply.num_tokens == (3 if protocol.name == "messages" else 5)
    assert bodies[0]["stream"] == is_streamed


@pytest.mark.parametrize(
    "reply",
    [
        {"text": '{"error": {"message": "Too many"}}', "status": 429},
        {"text": events([TOKEN])},
        {"text": events([TOKEN, {"choices": [{"finish_reason": "abort"}]}])},
        {"text": events([LAST_TOKEN, {"error": {"message": "Lost"}}])},
        {"text": events([TOKEN, LAST_TOKEN]), "is_cut": True},
    ],
)
def test_a_reply_that_did_not_succeed_ends_the_benchmark(reply):
    with server(**reply) as (port, _), pytest.raises(BenchmarkError, match="No ratio would be fair"):
        send([port])


def test_each_request_is_sent_once_and_every_server_gets_some():
    text = events(STREAMED["chat"])
    with server(text) as (first, to_first), server(text) as (second, to_second):
        send([first, second], concurrency=4, num_requests=10)
    assert to_first and to_second
    sent = sorted(body["messages"][0]["content"] for body in to_first + to_second)
    assert sent == [short_prompt(number)[0]["content"] for number in range(10)]
