"""`chat`, `workflows` and `requests` against a scripted server, for what a real one will not do on cue."""

import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from typing import get_args
from urllib.parse import parse_qsl, urlsplit

import pytest
from terminal import Terminal
from typer.testing import CliRunner

from memplane.agents.workflow import ENDED, Status
from memplane.cli import chat, workflow_commands, workflow_words
from memplane.cli.api import route
from memplane.cli.main import app
from memplane.cli.output import CommandError, exact_json
from memplane.cli.reuse_words import SOURCES, describe_reuse
from memplane.cli.run import parse_call
from memplane.cluster.launch.preflight import free_port
from memplane.engine.reuse import Reused

CHAT = "/v1/chat/completions"
REPORT = {"replica": "r1", "reused": {"dram": 32}, "miss": {"cause": "end_of_prompt", "at_token": 32}, "capsules": []}
LAST_CHUNK = {"choices": [], "usage": {"prompt_tokens": 40}, "memplane": REPORT}


class Handler(BaseHTTPRequestHandler):
    """A route answers with JSON, or with an iterator of a stream's chunks. An error has its status in `code`."""

    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        given = json.loads(body) if body else dict(parse_qsl(url.query))
        self.server.calls.append((url.path, given))
        answer = self.server.routes[url.path](given)
        self.send_response(answer.get("code", 200) if isinstance(answer, dict) else 200)
        self.end_headers()
        if isinstance(answer, dict):
            self.wfile.write(json.dumps(answer).encode())
            return
        for chunk in answer:
            data = chunk if isinstance(chunk, str) else json.dumps(chunk, ensure_ascii=False)
            self.wfile.write(f"data: {data}\n\n".encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls = []
        server.routes = {"/v1/sessions": lambda _: {"id": "ses_1", "model": "m"}, CHAT: lambda _: reply("Hello")}
        monkeypatch.setenv("MEMPLANE_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def memplane(*words, input=None):
    return CliRunner().invoke(app, words, input=input)


def failure(result):
    assert isinstance(result.exception, CommandError), result.exception or result.output
    return str(result.exception)


def piece(text):
    return {"choices": [{"delta": {"content": text}}]}


def reply(*texts):
    return [*map(piece, texts), LAST_CHUNK, "[DONE]"]


def turns(server):
    return [body["messages"][0]["content"] for path, body in server.calls if path == CHAT]


def action(name, status="awaiting_approval", **arguments):
    fields = dict.fromkeys(("reason", "result", "approved_by", "expires_at", "untrusted", "resolvable"))
    return fields | {"id": name, "tool": "shop.pay", "arguments": arguments, "status": status, "digest": f"of-{name}"}


def workflow(name, *actions, **changes):
    fields = dict.fromkeys(("subject", "submitted_by", "parameters", "erased", "result", "error"))
    fields |= {"template": "pay", "task": "", "status": "waiting", "outcome": "awaiting_approval", "created_at": 0}
    return fields | {"id": name, "actions": list(actions), "steps": []} | changes


def serve_workflow(server, *actions):
    server.routes["/v1/workflows/wf"] = lambda _: workflow("wf", *actions)
    for each in actions:
        server.routes[f"/v1/workflows/wf/actions/{each['id']}/approve"] = lambda _, each=each: each


def approvals(server):
    return [body["digest"] for path, body in server.calls if path.endswith("/approve")]


def test_the_version_is_the_installed_one():
    assert memplane("--version").output == f"memplane {version('memplane')}\n"


def test_the_words_that_commands_repeat_are_the_servers():
    assert get_args(workflow_commands.Status) == get_args(Status)
    assert workflow_words.ENDED == ENDED
    assert SOURCES.keys() == Reused.model_fields.keys()


def test_reuse_is_told_by_source():
    assert describe_reuse({"engine": 0, "dram": 0}, 9) == "reused 0 of 9 prompt tokens"
    assert describe_reuse({"engine": 32, "disk": 64}, 99) == (
        "reused 96 of 99 prompt tokens: 32 from the replica's own cache, 64 from the pool's disk"
    )


def test_an_id_cannot_lead_to_another_route():
    assert route("workflows", "../a?b", subject="é &", after=None) == "/v1/workflows/%2E%2E%2Fa%3Fb?subject=%C3%A9+%26"
    assert "empty" in failure(memplane("workflows", "show", ""))


def test_a_pipe_gives_one_turn_for_each_line_that_is_not_blank(server):
    result = memplane("chat", input="\ufeffOne\r\n\r\n  \nZwölf".encode())
    assert turns(server) == ["One", "Zwölf"]
    assert result.stdout == "Hello\nHello\n"
    assert "Session ses_1" in result.stderr
    assert result.stderr.count("Replica r1 reused 32 of 40 prompt tokens, from the pool's memory.") == 2


def test_a_reply_keeps_its_lines_and_cannot_steer_the_terminal(server):
    server.routes[CHAT] = lambda _: reply("a\x1b", "[2J\r\n\tb\u2028c\x85\x9b\u202e")
    assert memplane("chat", input="Hi").stdout == "a\ufffd[2J\n\tb c \ufffd\ufffd\n"


@pytest.mark.parametrize(
    ("chunks", "message"),
    [([piece("Half")], "broke off"), ([piece("Half"), {"error": {"message": "No replica\x1b."}}], "No replica\ufffd.")],
)
def test_a_stream_that_fails_ends_a_piped_chat(server, chunks, message):
    server.routes[CHAT] = lambda _: chunks
    result = memplane("chat", input="One\nTwo\n")
    assert message in failure(result)
    assert (result.stdout, turns(server)) == ("Half\n", ["One"])


def test_a_turn_waits_a_little_for_a_busy_session_and_for_nothing_else(server, monkeypatch):
    monkeypatch.setattr(chat, "BUSY_PAUSES_S", (0, 0))
    busy = {"code": 409, "error": {"message": "Busy."}}
    answers = iter([busy, busy, reply("Free"), busy, busy, busy, {"code": 400, "error": {"message": "Bad."}}])
    server.routes[CHAT] = lambda _: next(answers)
    assert memplane("chat", input="One").stdout == "Free\n"
    assert failure(memplane("chat", input="Two")) == "Busy."
    assert failure(memplane("chat", input="Three")) == "Bad."
    assert turns(server) == ["One"] * 3 + ["Two"] * 3 + ["Three"]


def test_chat_names_bad_input_and_a_server_that_is_away(server, monkeypatch):
    assert "Line 2 of the input is not UTF-8" in failure(memplane("chat", input=b"One\n\xff\n"))
    assert "without --model" in failure(memplane("chat", "--session", "ses_1", "--model", "other"))
    monkeypatch.setenv("MEMPLANE_URL", f"http://127.0.0.1:{free_port()}")
    assert "Run `memplane up`" in failure(memplane("chat", input="Hi"))


def test_in_a_terminal_a_chat_outlives_ctrl_c_and_a_failed_turn(server):
    released = threading.Event()

    def stall():
        yield piece("Once upon")
        released.wait()

    answers = {"Story": stall(), "Break": [], "Again": reply("Back")}
    server.routes[CHAT] = lambda body: answers[body["messages"][0]["content"]]
    with Terminal("chat", "--subject", "ann lee") as terminal:
        try:
            terminal.answer("\n> ", "Story\n")
            terminal.read_until("Once upon")
            terminal.process.send_signal(signal.SIGINT)
            terminal.read_until("[Stopped.")
        finally:
            released.set()
        terminal.answer("> ", "Break\n")
        terminal.read_until("broke off")
        terminal.answer("> ", "\n")
        terminal.answer("> ", "Again\n")
        terminal.read_until("First token in")
        terminal.answer("> ", "\x04")
        terminal.read_until("memplane chat --session ses_1 --subject 'ann lee'")
        assert terminal.process.wait(60) == 0
    assert turns(server) == ["Story", "Break", "Again"]


def test_a_list_goes_past_the_first_page_and_says_where_it_stopped(server):
    def page(query):
        start = int(query.get("after", -1)) + 1
        return {"data": [workflow(str(number)) for number in range(start, start + 2)], "has_more": True}

    server.routes["/v1/workflows"] = page
    result = memplane("workflows", "list", "--limit", "5", "--status", "waiting", "--json")
    assert [json.loads(line)["id"] for line in result.stdout.splitlines()] == list("01234")
    assert "--after 4" in result.stderr
    assert [query["status"] for _, query in server.calls] == ["waiting"] * 3


def test_a_call_is_shown_whole_with_its_invisible_characters_spelt_out(server):
    text = "é\u202e\x1b\x7f\U000e0041" + "x" * 1000
    assert json.loads(exact_json(text)) == text
    serve_workflow(server, action("a", to=text))
    assert '"é\\u202e\\u001b\\u007f\\udb40\\udc41' + "x" * 1000 in memplane("workflows", "show", "wf").stdout


@pytest.mark.parametrize(("typed", "expected"), [("y\n", ["of-a"]), ("\n", []), ("\x04", [])])
def test_an_approval_is_of_the_call_that_was_shown(server, typed, expected):
    serve_workflow(server, action("done", "executed"), action("a", amount=5))
    with Terminal("workflows", "approve", "wf") as terminal:
        assert '{"amount": 5}' in terminal.read_until("Send this call?")
        serve_workflow(server, action("a", amount=5000) | {"digest": "another"})
        terminal.type(typed)
        assert terminal.process.wait(60) == (0 if expected else 1)
    assert approvals(server) == expected


def test_with_no_terminal_nothing_is_approved_unasked(server):
    serve_workflow(server, action("a"))
    assert "--digest of-a" in failure(memplane("workflows", "approve", "wf", input="y\n"))
    memplane("workflows", "approve", "wf", "--digest", "mine", "--yes")
    memplane("workflows", "approve", "wf", "--digest", "")
    memplane("workflows", "approve", "wf", "--yes")
    assert approvals(server) == ["mine", "", "of-a"]


def test_an_action_is_named_unless_just_one_waits(server):
    serve_workflow(server, action("a"), action("b"))
    assert "2 actions await approval" in failure(memplane("workflows", "approve", "wf", "--yes"))
    assert "no action 'c'" in failure(memplane("workflows", "reject", "wf", "c"))
    assert "No actions are in doubt" in failure(memplane("workflows", "resolve", "wf", "--outcome", "failed"))
    memplane("workflows", "approve", "wf", "b", "--yes")
    assert approvals(server) == ["of-b"]


def test_run_does_not_call_a_workflow_with_a_denied_action_a_success(server):
    actions = action("a", "executed"), action("b", "denied")
    ended = workflow("wf", *actions, status="succeeded", outcome="partial", result="All paid.")
    server.routes["/v1/workflows"] = lambda _: ended
    assert memplane("run", "pay", "Pay.").stdout.splitlines()[-1] == (
        "Workflow wf ended, but not every action ran. Of 2 actions: 1 executed, 1 denied. The agents report: All paid."
    )


@pytest.mark.parametrize("word", ["shop.pay", "={}", "shop.pay=[]", "shop.pay={a: 1}"])
def test_a_call_must_be_a_tool_and_a_json_object(word):
    with pytest.raises(CommandError, match="TOOL=JSON"):
        parse_call(word)
