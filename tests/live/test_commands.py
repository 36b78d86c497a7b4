"""`memplane chat`, `requests`, `run` and `workflows` on the real cluster."""

import json
import re
import subprocess
import uuid

import pytest
from terminal import Terminal
from typer.testing import CliRunner

from memplane.cli.main import app
from memplane.cli.output import CommandError

pytestmark = pytest.mark.slow
SYSTEM = "You are the help desk of a small firm. You answer in one short sentence, and you never guess. " * 3


@pytest.fixture
def memplane(cluster):
    def run(*words, key="acme-app", input=None):
        environment = {"MEMPLANE_URL": cluster.url, "MEMPLANE_API_KEY": key}
        return CliRunner().invoke(app, words, input=input, env=environment, catch_exceptions=False)

    return run


def commit_in(folder):
    """The words of `memplane run` for a call that needs approval."""
    call = {"repo_path": str(folder), "message": "By hand"}
    return "run", "commit-staged", "-p", f"repo={folder}", "--call", f"git.git_commit={json.dumps(call)}"


def test_a_chat_is_resumed_with_its_reuse_and_outlasts_a_turn_that_is_too_long(cluster, memplane):
    chat = "chat", "--subject", "chatter", "--max-tokens", "4", "--temperature", "0"
    first = memplane(*chat, "--system", SYSTEM, input="Hello\r\n\r\n")
    session = re.search(r"Session (ses_\w+), with small", first.stderr)[1]
    with pytest.raises(CommandError, match="does not fit in the model's context"):
        memplane(*chat, "--session", session, input="word " * 3000)
    second = memplane(*chat, "--session", session, input="Again")
    assert "It has 3 messages so far" in second.stderr
    reused, length = map(int, re.search(r"reused (\d+) of (\d+) prompt tokens", second.stderr).groups())
    assert 64 <= reused < length
    stored = cluster.http.get(f"/v1/sessions/{session}?subject=chatter").json()["messages"]
    assert [each["content"].strip() for each in stored[1:]] == [
        "Hello",
        first.stdout.strip(),
        "Again",
        second.stdout.strip(),
    ]
    with pytest.raises(CommandError):
        memplane("chat", "--session", session, input="Whose is this?")


def test_a_request_shows_its_phases_and_where_its_prompt_left_the_last_one(cluster, memplane):
    subject = uuid.uuid4().hex
    ids = []
    for day in ("Monday", "Friday"):
        prompt = f"Today is {day}. " + " ".join(f"Rule {number} holds." for number in range(40))
        body = {"model": "small", "prompt": prompt, "max_tokens": 1, "cache_salt": subject, "subject": subject}
        ids.append(cluster.http.post("/v1/completions", json=body).raise_for_status().headers["x-request-id"])
    record = json.loads(memplane("requests", "show", ids[1], "--subject", subject, "--json").stdout)
    shown = memplane("requests", "show", "--subject", subject).stdout
    assert re.search(rf"prefill +{record['ms']['prefill']:.1f} ", shown)
    assert f"token {record['miss']['diverged_at_token']}" in shown and f"The earlier request was {ids[0]}." in shown
    listed = memplane("requests", "list", "--slowest", "--json", "--limit", "5", key="acme-admin").stdout
    times_ms = [json.loads(line)["total_ms"] for line in listed.splitlines()]
    assert len(times_ms) >= 2 and times_ms == sorted(times_ms, reverse=True)
    table = memplane("requests", "list", "--miss", "diverged", "--subject", subject).stdout
    assert ids[1] in table and ids[0] not in table
    with pytest.raises(CommandError, match="--subject"):
        memplane("requests", "show", ids[1])


def test_the_command_that_run_prints_approves_a_call_and_its_failure_is_resolved(cluster, memplane):
    folder = cluster.folder / "repos/not-a-repository"
    folder.mkdir()
    server = {"MEMPLANE_URL": cluster.url}
    with Terminal(*commit_in(folder), environment=server | {"MEMPLANE_API_KEY": "acme-app"}) as run:
        run.read_until("To approve it: memplane ")
        words = run.read_until("\n").split()
        with pytest.raises(CommandError, match="role 'approve'"):
            memplane(*words, "--yes")
        with pytest.raises(CommandError, match="digest is not this action's"):
            memplane(*words, "--digest", "0" * 64, key="acme-reviewer")
        with Terminal(*words, environment=server | {"MEMPLANE_API_KEY": "acme-reviewer"}) as approver:
            assert '"message": "By hand"' in approver.read_until("Send this call?")
            approver.type("y\n")
            approver.read_until("Approved: git.git_commit")
        run.read_until("FAILED")
        assert run.process.wait(60) == 1
    resolved = memplane("workflows", "resolve", words[2], "--outcome", "failed", "--json", key="acme-reviewer")
    assert json.loads(resolved.stdout)["reason"] == "reviewer found that it failed."


def test_detached_workflows_are_listed_and_then_approved_rejected_and_cancelled(cluster, memplane):
    subprocess.run(["git", "clone", "-q", cluster.folder / "repos/a", repo := cluster.folder / "repos/b"], check=True)
    (repo / "new.txt").write_text("New\n")
    subprocess.run(["git", "-C", repo, "add", "new.txt"], check=True)
    whose = "--subject", "committer"
    ids = [memplane(*commit_in(repo), *whose, "--detach").stdout.removesuffix("\n") for _ in range(3)]
    shown = [memplane("workflows", "show", each, *whose, "--wait").stdout for each in ids]
    waiting = "workflows", "list", "--status", "waiting"
    assert re.findall(r"wf_\w+", memplane(*waiting, *whose).stdout) == ids[::-1]
    assert ids[0] not in memplane(*waiting).stdout

    digest = re.search(r"Digest: +(\w+)", shown[0])[1]
    memplane("workflows", "approve", ids[0], "--digest", digest, key="acme-reviewer")
    memplane("workflows", "reject", ids[1], "--reason", "Twice.", key="acme-reviewer")
    memplane("workflows", "cancel", ids[2], *whose)
    approved, rejected, cancelled = (memplane("workflows", "show", each, *whose, "--wait").stdout for each in ids)
    assert approved.endswith(f"Workflow {ids[0]} succeeded.\n")
    assert "Rejected by reviewer: Twice." in rejected and rejected.endswith("Of 1 action: 1 denied.\n")
    assert "was cancelled" in cancelled
    assert subprocess.check_output(["git", "-C", repo, "log", "--format=%s"], text=True).count("By hand") == 1
