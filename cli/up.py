"""`memplane up`, and the running cluster that other commands borrow."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from memplane.cli.output import CommandError, progress
from memplane.cluster.config.file import load_config
from memplane.cluster.config.schema import Config, ConfigError
from memplane.cluster.launch.environment import prepare_process
from memplane.engine.download import ModelError


@contextmanager
def explaining_errors() -> Iterator[None]:
    try:
        yield
    except (ConfigError, ModelError) as error:
        raise CommandError(str(error)) from None


@contextmanager
def cluster(config: Config, address: str | None = None, *, checks_tools: bool = True) -> Iterator[None]:
    """SIGTERM acts as Ctrl-C does: the first drains, and a second stops at once."""
    prepare_process(own_cluster=address is None)
    from memplane.cluster.launch.launcher import running_cluster

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As it is under nohup.
            signal.signal(number, signal.default_int_handler)
    with explaining_errors(), running_cluster(config, progress, address=address, checks_tools=checks_tools):
        yield


def serve_until_stopped(path: Path | None, address: str | None) -> None:
    with explaining_errors():
        config = load_config(path)
    with cluster(config, address):
        names = ", ".join(name for model in config.models for name in model.served_names)
        print(f"Ready at {config.http.url}, serving {names}. Ctrl-C stops.", flush=True)
        try:
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            pass
