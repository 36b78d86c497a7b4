"""`memplane up` as a child process, so that it runs as it does for a user and shares nothing with the load's client."""

import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from memplane.benchmarks.server_process import ServerProcess, server_process
from memplane.cluster.launch.preflight import free_port
from memplane.engine.config import ModelConfig


@contextmanager
def memplane_up(
    model: ModelConfig,
    sections: Mapping[str, object],
    address: str | None = None,
    variables: Mapping[str, str] = {},
) -> Iterator[ServerProcess]:
    """`sections` are further parts of the configuration. With `address` it uses that Ray cluster, and starts none."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="memplane-bench-") as folder:
        config = Path(folder, "memplane.yaml")  # Its state goes beside it.
        config.write_text(json.dumps({"http": {"port": port}, "models": [model.model_dump(mode="json")], **sections}))
        command = [sys.executable, "-P", "-c", "from memplane.cli.main import main; main()", "up", str(config)]
        if address:
            command.append(f"--address={address}")
        with server_process("memplane up", command, port, variables) as server:
            server.wait_until_printed("Ready at")  # /readyz would not wait for a second replica.
            yield server
