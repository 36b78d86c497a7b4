"""`bench replay --url`, against a scripted server: it shows the generator's ways, and nothing of any model."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.parquet as pq
import pytest

from memplane.benchmarks.replay.figures import Objective, mark_ceilings, summarise
from memplane.benchmarks.replay.report import Pace
from memplane.benchmarks.replay.sender import Outcome
from memplane.cli.bench_traffic import Target, bench_replay
from memplane.cli.output import CommandError

CALL = {"function": {"name": "bash", "arguments": '{"command": "ls | wc"}'}}


class Scripted(BaseHTTPRequestHandler):
    """Refuses vLLM's own fields, as some servers do."""

    def log_message(self, *arguments):
        pass

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        is_known = self.headers.get("authorization") == "Bearer key"
        self.answer(200 if is_known else 401, json.dumps({"data": [{"id": "<b>model"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if "cache_salt" in body or not body.get("stream"):
            return self.answer(400 if "cache_salt" in body else 200, "{}")
        if body["max_tokens"] > 1:
            self.server.on_request()
        if body["messages"][0]["content"] == "refuse":
            return self.answer(500, "{}")
        parts = [{"name": "bash", "arguments": '{"comm'}, {"arguments": 'and": "ls"}'}]
        chunks = [{"choices": [{"delta": {"tool_calls": [{"index": 0, "function": part}]}}]} for part in parts]
        if body["messages"][0]["content"] != "break":
            usage = {"prompt_tokens": 10 * len(body["messages"]), "completion_tokens": 2}
            chunks.append({"choices": [{"finish_reason": "tool_calls"}], "usage": usage})
        return self.answer(200, "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks))


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.on_request = lambda: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def replay(server, tmp_path, monkeypatch):
    def run(*openings, concurrency=1, rate=None):
        turn = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "3"}]
        chats = [{"messages": [{"role": "user", "content": text}, *turn, turn[0]]} for text in openings]
        (trace := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
        target = Target(f"http://127.0.0.1:{server.server_port}/v1/", None, None, None, None)
        bench_replay(tmp_path / "out.json", target, str(trace), 20, 0, Pace(concurrency, rate, Objective()))
        return json.loads((tmp_path / "out.json").read_text())["figures"]

    monkeypatch.setenv("MEMPLANE_API_KEY", "key")
    return run


def test_calls_are_scored_a_broken_stream_is_a_failure_and_what_is_unknown_is_left_out(replay, tmp_path):
    figures = replay("a", "break")
    assert [figures[name] for name in ("requests", "failed", "tool_call_score", "growth_tokens_per_turn")] == [
        4,
        2,
        0.5,
        20,
    ]
    assert not {"reuse", "ceiling", "restart_ttft_s"} & figures.keys()
    rows = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert [(row["session"], row["turn"], bool(row["error"])) for row in rows if row["phase"] == "replay"] == [
        ("0", 0, False),
        ("0", 1, False),
        ("1", 0, True),
        ("1", 1, True),
    ]
    page = (tmp_path / "out.html").read_text()
    assert "&lt;b&gt;model" in page and page.count("src=") == page.count('src="data:image/png') == 3


def test_the_time_of_a_refused_request_counts(replay, tmp_path):
    figures = replay("a", "refuse")
    last = [row for row in pq.read_table(tmp_path / "out.parquet").to_pylist() if row["phase"] == "replay"][-1]
    assert last["error"].startswith("500") and figures["duration_s"] > last["sent_s"]


@pytest.mark.parametrize(("pace", "at_once"), [({"concurrency": 2}, 2), ({"rate": 1000}, 4)])
def test_a_closed_loop_runs_sessions_together_and_an_open_one_waits_for_no_reply(replay, server, pace, at_once):
    server.on_request = threading.Barrier(at_once, timeout=20).wait
    assert replay("a", "b", **pace)["failed"] == 0


def test_a_wrong_key_and_a_server_that_fails_everything_say_so(replay, monkeypatch):
    with pytest.raises(CommandError, match="Every request failed"):
        replay("break")
    monkeypatch.delenv("MEMPLANE_API_KEY")
    with pytest.raises(CommandError, match=r"401.*MEMPLANE_API_KEY"):
        replay("a")


def test_the_ceiling_is_whole_chunks_seen_before_and_goodput_needs_both_limits():
    def outcome(keys, num_tokens, cached, first_s, gap_s):
        sizes = {"prompt_tokens": num_tokens, "cached_tokens": cached, "output_tokens": 2}
        return Outcome("s", 0, 0, first_token_s=first_s, gaps_s=[gap_s], total_s=10, keys=list(keys), **sizes)

    outcomes = [outcome("ab", 70, 0, 3, 0.1), outcome("abc", 100, 32, 1, 0.1), outcome("abc", 96, 64, 1, 0.3)]
    assert mark_ceilings(outcomes, 32) == 96
    assert [each.ceiling_tokens for each in outcomes] == [0, 64, 64]  # The last token is always computed.
    figures = summarise(outcomes, Objective(2, 0.2))
    assert (figures["reuse_over_ceiling"], figures["goodput_per_s"], figures["requests_per_s"]) == (0.75, 0.1, 0.3)
