"""The baseline: `vllm serve`, with a replica's options and threads, and no part of memplane but the CPU platform."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

from memplane.benchmarks.data import BenchmarkError
from memplane.cluster.preflight import free_port
from memplane.engine.config import ModelConfig
from memplane.engine.download import model_folder

START_DEADLINE_S = 1200.0


@contextmanager
def plain_vllm(model: ModelConfig, num_threads: int) -> Iterator[str]:
    """Yields its URL."""
    port = free_port()
    options = model.engine_args | {"host": "127.0.0.1", "port": port, "served_model_name": model.alias[0]}
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        str(model_folder(model.name, model.revision)),
    ]
    command += ["--disable-log-stats", *(f"--{key.replace('_', '-')}={value}" for key, value in options.items())]
    environment = os.environ | {"OMP_NUM_THREADS": str(num_threads)}
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            url, deadline_s = f"http://127.0.0.1:{port}", time.monotonic() + START_DEADLINE_S
            while not _is_healthy(url):
                if server.poll() is not None or time.monotonic() > deadline_s:
                    log.seek(0)
                    raise BenchmarkError(f"`vllm serve` did not start. Its log ends: {log.read()[-400:]}")
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
