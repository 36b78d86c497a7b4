import subprocess
import sys

import psutil
import pytest

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.server_process import server_process
from memplane.cluster.launch.preflight import free_port

# One child leaves the session, and the other loses its parent. Neither ends when the server does.
SERVER = """
import http.server, os, pathlib, signal, subprocess, sys
subprocess.Popen(["sleep", "600"], start_new_session=True)
subprocess.run(["sh", "-c", "sleep 600 &"])
signal.signal(signal.SIGTERM, lambda *_: (pathlib.Path(sys.argv[2]).touch(), os._exit(0)))
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), http.server.SimpleHTTPRequestHandler).serve_forever()
"""


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_server_drains_and_only_what_it_started_is_counted_and_ended(tmp_path):
    port = free_port()
    drained = tmp_path / "drained"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        with server_process("server", [sys.executable, "-c", SERVER, str(port), str(drained)], port, {}) as server:
            server.wait_until_ready("/")
            started = server.processes()
            assert len(started) == 3
        assert drained.exists()
        assert not any(map(is_alive, started))
        assert bystander.poll() is None


def test_a_server_that_does_not_start_is_reported_with_its_own_words():
    with (
        server_process("server", [sys.executable, "-c", "raise ValueError('no model')"], free_port(), {}) as server,
        pytest.raises(BenchmarkError, match=r"`server` did not start.*no model"),
    ):
        server.wait_until_ready("/")


def test_a_server_is_waited_for_until_it_says_that_it_is_ready(tmp_path):
    script = f"""
import time
print("Starting", flush=True)
time.sleep(0.5)
open({str(tmp_path / "started")!r}, "w").close()
print("Ready at last", flush=True)
time.sleep(600)
"""
    with server_process("server", [sys.executable, "-c", script], free_port(), {}) as server:
        server.wait_until_printed("Ready at")
        assert (tmp_path / "started").exists()
