"""What `memplane doctor` finds of a machine."""

import re
import socket
import subprocess
import sys
from collections import namedtuple

import pytest
from live_cluster import MEMPLANE
from tiny_models import SMALL

from memplane.agents.authority.issuer import lock_state
from memplane.cluster.config.file import validate
from memplane.cluster.launch import machine_checks
from memplane.cluster.launch.preflight import free_port
from memplane.kvpool.tiers.disk_files import DiskFiles

DISK = {"path": "kv", "capacity": "16MiB"}


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """With a trial read that is only said to have come over TCP."""
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 0, "tcp\n", ""))
    monkeypatch.setattr(machine_checks, "RDMA_DEVICES", tmp_path / "infiniband")

    def examine(**document):
        usual = {"http": {"port": free_port()}, "models": [{"name": SMALL}], "pool": {"dram": "16MiB", "disks": [DISK]}}
        findings = machine_checks.examine_machine(validate(usual | document, tmp_path))
        return "\n".join(f"{level}: {message}" for level, message in findings if level != "note")

    return examine


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({}, "^$"),
        ({"pool": {"dram": "200TiB"}}, "error: This cluster needs at least.*\nerror: .*enlarge /dev/shm"),
        ({"pool": {"disks": [DISK | {"capacity": "200TiB"}]}}, "problem: .*Lower the capacity"),
        ({"pool": {"disks": [DISK | {"path": "/dev/null/kv"}]}}, "error: .*a writable folder"),
        ({"models": [{"name": "./absent"}]}, "error: .*holds no config.json"),
    ],
)
def test_each_finding_has_its_fix(faults, document, expected):
    assert re.search(expected, faults(**document))


def test_a_port_and_a_disk_in_use_are_faults_unless_the_cluster_is_up(faults, tmp_path):
    disk = DiskFiles(tmp_path / "kv", 16 << 20)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        http = {"port": taken.getsockname()[1]}
        assert re.search("Address already in use.*\n.*Another shard is using", faults(http=http))
        with lock_state(tmp_path / "state"):
            assert not faults(http=http)
    disk.close()


def test_a_disk_without_direct_io_and_another_version_of_ray(faults, monkeypatch):
    monkeypatch.setattr(DiskFiles, "_takes_direct_io", lambda _: False)
    real, other = machine_checks.metadata.distributions, namedtuple("Distribution", "version")("2.0.0")
    monkeypatch.setattr(
        machine_checks.metadata, "distributions", lambda name: [other] if name == "ray" else real(name=name)
    )
    assert re.search("found 2.0.0. Run `pip install ray==.*\n.*no direct I/O.*ext4", faults())


def test_beside_an_rdma_device_tcp_and_a_low_lock_limit_are_problems(faults, tmp_path, monkeypatch):
    (tmp_path / "infiniband").mkdir()
    monkeypatch.setattr(machine_checks.resource, "getrlimit", lambda _: (65536, 65536))
    monkeypatch.setattr(machine_checks, "_CAP_IPC_LOCK", 0)
    assert re.search("Only 64.0KiB .*LimitMEMLOCK.*\n.*came over tcp. Install libibverbs", faults())


def test_a_real_trial_read_fails_on_a_device_that_is_not_there(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "absent0")
    ((level, message),) = machine_checks._transport(None, False)
    assert level == "problem" and "NIXL cannot read" in message


def test_help_imports_nothing_heavy():
    run = subprocess.run([sys.executable, "-X", "importtime", MEMPLANE, "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "typer" in imported and not imported & {"ray", "torch", "pydantic", "httpx", "numpy", "rich", "yaml"}
