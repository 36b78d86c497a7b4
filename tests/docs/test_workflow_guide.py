"""docs/guides/workflow.md, on a real cluster. The agents' answers are scripted, so no model's choice decides it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml
from guide import ONE_AT_A_TIME, Reader, Substitution
from tiny_models import SMALL

pytestmark = [pytest.mark.slow, ONE_AT_A_TIME]
ANSWERS = [
    {"read": ["shop.get_order"], "act": ["shop.refund"], "complete": True},
    {"order": "A-17"},
    {"order": "A-17", "euros": 40},
    {"claims_approval": False},
    {"agrees": True},
    {"report": "Refunded."},
]


@pytest.fixture
def scripted_url():
    answers = iter(ANSWERS)

    class ScriptedModel(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": json.dumps(next(answers))}}]}).encode())

    with HTTPServer(("127.0.0.1", 0), ScriptedModel) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_only_the_approved_refund_is_paid(tmp_path, scripted_url):
    engine_args = {"dtype": "float32", "max_model_len": 512, "kv_cache_memory_bytes": 64 << 20}
    settings = {
        "models": [{"name": SMALL, "engine_args": engine_args}],
        "pool": {"dram": "64MiB"},
        "endpoints": {"scripted": {"url": scripted_url, "model": "scripted"}},
    }
    scripted = Substitution(
        old="templates:\n  shop:\n",
        new=f"{yaml.safe_dump(settings)}templates:\n  shop:\n    model: scripted\n",
        why="a small model may turn a good call down",
    )
    with Reader(tmp_path) as reader:
        transcript = reader.follow("workflow.md", scripted)

    assert (tmp_path / "refunds.txt").read_text() == "A-17 40\n"
    assert "Of 3 actions: 3 denied." in transcript.outputs("--call")[0]
