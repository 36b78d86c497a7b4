"""A server that a benchmark starts as a child process, with all the processes that it starts in turn."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO

import httpx
import psutil

from memplane.benchmarks.data import BenchmarkError
from memplane.cluster.launch.environment import EVERY_CLUSTER

START_DEADLINE_S = 1200.0
DRAIN_DEADLINE_S = 60.0
ABORT_DEADLINE_S = 5.0  # For one that is not ready. It has nothing to drain, and vLLM may miss a SIGTERM as it starts.
_POLL_PERIOD_S = 0.25


class ServerProcess:
    def __init__(self, name: str, port: int, process: subprocess.Popen[bytes], log: IO[str]) -> None:
        self.name = name
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self._process = process
        self._root = psutil.Process(process.pid)
        self._log = log
        self._is_ready = False

    def wait_until_ready(self, path: str) -> None:
        with httpx.Client(trust_env=False) as http:
            self._wait_until(lambda: _answers(http, self.url + path))

    def wait_until_printed(self, words: str) -> None:
        self._wait_until(lambda: words in self._output())

    def processes(self) -> set[psutil.Process]:
        """Itself and its descendants. One that has lost its parent is still in the session that this one leads."""
        found = set()
        with suppress(psutil.NoSuchProcess):
            found.update(self._root.children(recursive=True))
        for pid in psutil.pids():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(pid) == self._root.pid:
                    found.add(psutil.Process(pid))
        return found

    def stop(self) -> None:
        """Asks it to drain. Whatever is left afterwards is killed, so that nothing runs into the next measurement."""
        started = self.processes()
        try:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(DRAIN_DEADLINE_S if self._is_ready else ABORT_DEADLINE_S)
        finally:
            left = started | self.processes()
            for process in left:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()
            psutil.wait_procs(left, timeout=5)

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline_s = time.monotonic() + START_DEADLINE_S
        while not is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline_s:
                raise BenchmarkError(f"`{self.name}` did not start. Its log says: {self._cause()}")
            time.sleep(_POLL_PERIOD_S)
        self._is_ready = True

    def _output(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def _cause(self) -> str:
        lines = self._output().splitlines() or [""]
        return next((line for line in lines if "Error: " in line), lines[-1])[-400:]


@contextmanager
def server_process(
    name: str, command: Sequence[str], port: int, variables: Mapping[str, str]
) -> Iterator[ServerProcess]:
    """Runs `command` for the block. It is to serve HTTP on `port`."""
    environment = {**os.environ, **EVERY_CLUSTER, **variables}
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        server = ServerProcess(name, port, process, log)
        try:
            yield server
        finally:
            server.stop()


def _answers(http: httpx.Client, url: str) -> bool:
    try:
        return http.get(url).is_success
    except httpx.TransportError:
        return False
