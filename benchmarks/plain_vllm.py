"""The baseline: `vllm serve`, with a replica's options and threads, and no part of memplane but the CPU platform."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from pydantic import JsonValue

from memplane.benchmarks.server_process import ServerProcess, server_process
from memplane.cluster.launch.preflight import free_port
from memplane.engine.config import ModelConfig
from memplane.engine.download import model_folder


@contextmanager
def plain_vllm(
    model: ModelConfig,
    num_threads: int,
    count: int = 1,
    options: Mapping[str, JsonValue] = {},
    python: str = sys.executable,
) -> Iterator[list[str]]:
    """Yields the URLs of `count` servers. `options` override the model's."""
    with vllm_servers(model, count, {"OMP_NUM_THREADS": str(num_threads)}, options, python) as servers:
        yield [server.url for server in servers]


@contextmanager
def vllm_servers(
    model: ModelConfig,
    count: int,
    variables: Mapping[str, str],
    options: Mapping[str, JsonValue] = {},
    python: str = sys.executable,
) -> Iterator[list[ServerProcess]]:
    """Starts them side by side, and yields them when all are ready."""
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
        servers = [
            stack.enter_context(server_process("vllm serve", [*command, f"--port={port}"], port, variables))
            for port in ports
        ]
        for server in servers:
            server.wait_until_ready("/health")
        yield servers
