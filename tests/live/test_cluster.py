"""The cluster as its operator sees it."""

import ipaddress
import itertools
import json
from contextlib import suppress

import psutil


def test_four_replicas_started_together_with_no_restart(cluster):
    assert len(cluster.http.get("/v1/cluster").json()["replicas"]) == 4
    assert len(list((cluster.folder / "state/logs/serve").glob("replica_memplane_model-*"))) == 4


def test_every_listener_is_on_loopback(cluster):
    addresses = []
    for process in cluster.processes():
        with suppress(psutil.NoSuchProcess):
            addresses += [socket.laddr.ip for socket in process.net_connections() if not socket.raddr]
    assert len(addresses) > 10
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses


def test_status_shows_the_replicas_and_the_pool(cluster):
    output = cluster.command("status").stdout
    assert all(replica["id"] in output for replica in cluster.replicas("small"))
    assert "dram" in output


def test_agents_on_a_real_model_file_a_note_and_reuse_each_others_kv(cluster):
    task = "Read the ticket, and file a note that says what the customer wants."
    run = cluster.command("run", "file-note", task, "-p", "ticket=T-1001")
    assert run.returncode == 0, run.stdout + run.stderr
    workflow = cluster.http.get("/v1/workflows").json()["data"][0]
    read, write = workflow["actions"]
    assert (read["tool"], read["status"], write["status"]) == ("notes.read_ticket", "executed", "executed")
    assert (cluster.folder / "notes/T-1001.txt").read_text() == write["arguments"]["text"] + "\n"
    steps = workflow["steps"]
    assert {step["role"] for step in steps} == {"supervisor", "researcher", "validator", "executor"}
    assert len({step["replica"] for step in steps}) == 2
    for before, step in itertools.pairwise(steps):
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


def test_a_failed_command_says_why_in_one_line(cluster):
    run = cluster.command("run", "file-note", "Do it.", "-p", "ticket=12")
    assert run.returncode == 1
    assert run.stderr.startswith("memplane: The parameter 'ticket' does not fit") and run.stderr.count("\n") == 1
