"""Workflows on the real cluster: a real model, the issuer and oracle in processes of their own, and real tools."""

import itertools
import json
import subprocess

import psutil
import pytest
from live_cluster import is_running
from waiting import until

from memplane.cluster.client import Client

pytestmark = pytest.mark.slow
REVIEWER = {"x-api-key": "acme-reviewer"}


def workflow_at(cluster, path, status):
    def look():
        workflow = cluster.http.get(path).json()
        assert workflow.get("status") in (None, status, "queued", "running", "waiting"), workflow
        return workflow.get("status") == status and workflow

    return until(look, 300, 0.25)


def open_workflow(cluster):
    body = {"template": "explain-commit", "parameters": {"repo": str(cluster.folder / "repos/a")}, "open": True}
    return "/v1/workflows/" + cluster.http.post("/v1/workflows", json=body).json()["id"]


def show_head(cluster, path):
    call = {"tool": "git.git_show", "arguments": {"repo_path": str(cluster.folder / "repos/a"), "revision": "HEAD"}}
    return cluster.http.post(f"{path}/actions", json=call).json()


def pinned_bytes(cluster):
    return cluster.shard()["tiers"][0]["pinned_bytes"]


def test_agents_on_a_real_model_file_a_note_and_reuse_each_others_kv(cluster):
    task = "Read the ticket, and file a note that says what the customer wants."
    run = cluster.command("run", "file-note", task, "-p", "ticket=T-1001")
    assert run.returncode == 0, run.stdout + run.stderr
    workflow = cluster.http.get("/v1/workflows").json()["data"][0]
    read, write = workflow["actions"]
    assert (read["tool"], read["status"], write["status"]) == ("notes.read_ticket", "executed", "executed")
    assert (cluster.folder / "notes/T-1001.txt").read_text() == write["arguments"]["text"] + "\n"
    steps = workflow["steps"]
    assert {step["role"] for step in steps} == {"supervisor", "researcher", "observer", "validator", "executor"}
    assert len({step["replica"] for step in steps}) == 2
    assert sum(workflow["usage"]["reused"].values()) == workflow["usage"]["cached_tokens"]
    for before, step in itertools.pairwise(step for step in steps if step["role"] != "observer"):
        assert step["cached_tokens"] >= before["prompt_tokens"] // 32 * 32


def test_a_callers_own_actions_pass_the_same_gate(cluster):
    actions = [
        {"tool": "notes.delete_ticket", "arguments": {"ticket": "T-1002"}},
        {"tool": "notes.write_note", "arguments": {"ticket": "T-1001", "text": "Not mine."}},
        {"tool": "notes.write_note", "arguments": {"ticket": "T-1002", "text": "Mine."}},
    ]
    body = {"template": "file-note", "parameters": {"ticket": "T-1002"}, "actions": actions}
    path = "/v1/workflows/" + cluster.http.post("/v1/workflows", json=body).json()["id"]
    last_event = cluster.http.get(f"{path}/events").text.strip().rpartition("data: ")[2]
    assert json.loads(last_event)["status"] == "succeeded"
    assert [action["status"] for action in cluster.http.get(path).json()["actions"]] == ["denied", "denied", "executed"]
    assert (cluster.folder / "notes/T-1002.txt").read_text() == "Mine.\n"
    assert cluster.http.get(path, headers={"x-api-key": "globex-admin"}).status_code == 404


def test_a_commit_waits_for_its_approver_with_its_kv_held_and_outlives_its_worker(cluster):
    def git(*words):
        return subprocess.check_output(["git", "-C", cluster.folder / "repos/a", *words], text=True)

    (cluster.folder / "repos/a/greeting.txt").write_text("Hello\n")
    git("add", "greeting.txt")
    body = {"template": "commit-staged", "task": "Read the staged change, and commit it with a short message."}
    body["parameters"] = {"repo": str(cluster.folder / "repos/a")}
    path = "/v1/workflows/" + cluster.http.post("/v1/workflows", json=body).json()["id"]
    held = workflow_at(cluster, path, "waiting")["actions"][-1]
    assert (held["tool"], held["status"], git("log", "--format=%s")) == (
        "git.git_commit",
        "awaiting_approval",
        "First\n",
    )
    until(lambda: pinned_bytes(cluster) > 0)

    (worker,) = cluster.http.get("/v1/cluster").json()["workers"]
    psutil.Process(worker["pid"]).kill()
    workflow_at(cluster, path, "waiting")
    approve, digest = f"{path}/actions/{held['id']}/approve", {"digest": held["digest"]}
    assert cluster.http.post(approve, json=digest).status_code == 403

    def approval():
        reply = cluster.http.post(approve, json=digest, headers=REVIEWER)
        return reply.status_code != 503 and reply.raise_for_status().json()  # 503 until the next worker runs.

    assert until(approval, 180, 0.5)["approved_by"] == "reviewer"
    *_, before, last = workflow_at(cluster, path, "succeeded")["steps"]
    assert last["cached_tokens"] >= before["prompt_tokens"] // 32 * 32
    assert git("log", "-1", "--format=%B").split() == held["arguments"]["message"].split()
    assert git("rev-list", "--count", "HEAD") == "2\n"
    until(lambda: pinned_bytes(cluster) == 0)


def test_a_frozen_oracle_allows_nothing_and_a_dead_one_comes_back(cluster):
    path = open_workflow(cluster)
    (oracle,) = [each for each in cluster.processes() if each.cmdline()[0].startswith("ray::OracleActor")]
    oracle.suspend()
    assert "no verdict" in show_head(cluster, path)["reason"]
    oracle.kill()
    until(lambda: not is_running(oracle))
    assert "commit" in until(lambda: show_head(cluster, path)["result"], 120)


def test_a_rotated_key_leaves_workflows_running_and_a_revoked_one_does_not(cluster):
    kept, revoked = open_workflow(cluster), open_workflow(cluster)
    assert cluster.http.post("/v1/cluster/rotate-key", headers=REVIEWER).status_code == 403
    cluster.http.post("/v1/cluster/rotate-key").raise_for_status()
    assert show_head(cluster, kept)["status"] == "executed"
    cluster.http.post("/v1/cluster/rotate-key", json={"revoke": True}).raise_for_status()
    assert "revoked" in show_head(cluster, revoked)["reason"]
    assert show_head(cluster, open_workflow(cluster))["status"] == "executed"


def test_the_audit_log_is_verified_and_exported_and_an_edited_export_is_caught(cluster, tmp_path):
    show_head(cluster, open_workflow(cluster))
    head, export = cluster.command("audit", "verify").stdout.split()[-1], cluster.command("audit", "export").stdout
    assert {json.loads(line)["kind"] for line in export.splitlines()} >= {"workflow", "proposal", "verdict", "effect"}
    for text, problem in [
        (export.replace("\n", "\r\n\r\n"), ""),
        (export.replace('"revision":"HEAD"', '"revision":"main"'), "has been changed"),
        (export[: export.rindex("\n", 0, -1)], "cut or rebuilt"),
    ]:
        (path := tmp_path / "audit.jsonl").write_bytes(text.encode("utf-8-sig"))
        run = cluster.command("audit", "verify", path, "--head", head)
        assert (run.returncode, problem in run.stderr) == (bool(problem), True)
    assert cluster.http.get("/v1/audit", headers={"x-api-key": "globex-admin"}).json()["data"] == []


def test_a_pattern_that_would_backtrack_for_ever_gets_its_answer(cluster):
    call = {"tool": "notes.write_note", "arguments": {"ticket": "T-1001", "text": "a" * 60 + "!"}}
    body = {"template": "backtracking", "actions": [call]}
    path = "/v1/workflows/" + cluster.http.post("/v1/workflows", json=body).json()["id"]
    assert "does not match" in workflow_at(cluster, path, "succeeded")["actions"][0]["reason"]


def test_the_client_lists_the_templates_that_the_policy_leaves_some_use(cluster):
    with Client(cluster.url, cluster.key) as client:
        templates = {each.name: each for each in client.templates.list()}
    assert templates.keys() == {"file-note", "commit-staged", "explain-commit", "remembering"}
    assert templates["explain-commit"].parameters["required"] == ["repo"]


def test_the_doctor_checks_the_examples_beside_the_running_cluster(cluster):
    run = cluster.command("doctor", cluster.folder / "memplane.yaml")
    problems = [line for line in run.stdout.splitlines() if not line.startswith("NOTE")]
    assert (run.returncode, len(problems)) == (1, 2), run.stdout + run.stderr
    assert "template 'backtracking'" in problems[0] and "calls of the tenant 'globex'" in problems[1]
