"""The cluster as its operator sees it."""

import ipaddress
from contextlib import suppress

import psutil
import pytest

pytestmark = pytest.mark.slow


def test_three_replicas_started_together_with_no_restart(cluster):
    assert len(cluster.http.get("/v1/cluster").json()["replicas"]) == 3
    assert len(list((cluster.folder / "state/logs/serve").glob("replica_memplane_model-*"))) == 3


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


def test_a_failed_command_says_why_in_one_line(cluster):
    run = cluster.command("run", "file-note", "Do it.", "-p", "ticket=12")
    assert run.returncode == 1
    assert run.stderr.startswith("memplane: The parameter 'ticket' does not fit") and run.stderr.count("\n") == 1


def test_a_model_that_the_pool_cannot_carry_is_named_at_the_start(cluster):
    assert "Warning: 'unpooled' is served without the KV pool, because its recurrent layers need" in cluster.output
    (replica,) = cluster.replicas("unpooled")
    assert cluster.complete(replica, list(range(100, 400)))[1]["miss"]["cause"] == "not_pooled"
    body = {"model": "unpooled", "messages": [{"role": "user", "content": "Hi"}]}
    refused = cluster.http.post("/v1/chat/completions", json=body | {"memplane": {"directives": [{"op": "pin"}]}})
    assert refused.status_code == 400 and "cannot be pinned" in refused.text


def test_engines_and_ingresses_run_at_the_priority_of_whoever_started_them(cluster):
    assert {process.nice() for process in cluster.processes()} == {psutil.Process().nice()}
