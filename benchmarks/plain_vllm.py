"""The baseline: `vllm serve`, with a replica's options and threads, and no part of memplane but the CPU platform."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

import httpx
from pydantic import JsonValue

from memplane.benchmarks.data import BenchmarkError
from memplane.cluster.launch.environment import EVERY_CLUSTER
from memplane.cluster.launch.preflight import free_port
from memplane.engine.config import ModelConfig
from memplane.engine.download import model_folder

START_DEADLINE_S = 1200.0


@contextmanager
def plain_vllm(
    model: ModelConfig,
    num_threads: int,
    count: int = 1,
    options: Mapping[str, JsonValue] = {},
    python: str = sys.executable,
) -> Iterator[list[str]]:
    """Yields the URLs of `count` servers. `options` override the model's."""
    command = [python, "-m", "vllm.entrypoints.cli.main", "serve", str(model_folder(model.name, model.revision))]
    command += ["--disable-log-stats", "--enable-prompt-tokens-details"]
    command += ["--enable-auto-tool-choice"] * ("tool_call_parser" in model.engine_args)
    given = model.engine_args | dict(options) | {"host": "127.0.0.1", "served_model_name": model.alias[0]}
    for key, value in given.items():
        command.append(f"--{key.replace('_', '-')}={value if isinstance(value, str) else json.dumps(value)}")
    ports: set[int] = set()
    while len(ports) < count:
        ports.add(free_port())
    with ExitStack() as stack:
        variables = {"OMP_NUM_THREADS": str(num_threads)}
        waits = [stack.enter_context(server("vllm serve", [*command, f"--port={port}"], variables)) for port in ports]
        urls = [f"http://127.0.0.1:{port}" for port in ports]
        for wait, url in zip(waits, urls, strict=True):
            wait(f"{url}/health")
        yield urls


@contextmanager
def server(name: str, command: Sequence[str], variables: Mapping[str, str]) -> Iterator[Callable[[str], None]]:
    """Runs it for the block. Yields a function that waits until a URL of its answers."""

    def wait(url: str) -> None:
        deadline_s = time.monotonic() + START_DEADLINE_S
        while not _is_healthy(url):
            if process.poll() is not None or time.monotonic() > deadline_s:
                log.seek(0)
                lines = log.read().splitlines() or [""]
                cause = next((line for line in lines if "Error: " in line), lines[-1])
                raise BenchmarkError(f"`{name}` did not start. Its log says: {cause[-400:]}")
            time.sleep(0.5)

    with tempfile.TemporaryFile("a+", errors="replace") as log:
        environment = {**os.environ, **EVERY_CLUSTER, **variables}
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            yield wait
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False
