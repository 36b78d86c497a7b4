"""The application as the Helm chart's `serveConfigV2` imports it."""

import hashlib
import logging
import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from ray import serve

from memplane.actors.membership import is_anything_running
from memplane.actors.mounted_secret import load_secret, secret_digest
from memplane.cluster.config.file import validate
from memplane.cluster.config.schema import ConfigError
from memplane.cluster.launch import preflight
from memplane.cluster.launch.application import Hardware, build_application

logger = logging.getLogger("ray.serve")
# Nobody is there to start it again once the database or the hub is back. The chart raises Serve's other limit to this.
NUM_TRIES = 1_000_000
FILES_DEADLINE_S = 180.0


class Arguments(BaseModel, extra="forbid"):
    config: dict[str, Any]
    folder: Path
    """Where its relative paths start."""
    files: dict[str, str]
    """The SHA-256 of each file there."""
    secret: str = ""
    """The digest of the Secret, if Helm could read it."""
    workers: int
    """The fewest that there will be. They may not have joined yet."""
    cores: int
    gpus: int
    """Both, of each worker."""


def build(arguments: Arguments) -> serve.Application:
    _await_files(arguments.folder, arguments.files)
    _await_secret(arguments.secret)
    load_secret()
    config = validate(arguments.config, arguments.folder)
    if config.tools:
        preflight.check_workflows(config, logger.warning, may_be_away=True)
    gpus = [arguments.gpus] * arguments.workers if arguments.gpus else []
    hardware = Hardware(gpus, [arguments.cores] * arguments.workers, is_alone=False)
    return build_application(config, hardware, NUM_TRIES)


def _await_files(folder: Path, digests: dict[str, str]) -> None:
    """A changed ConfigMap takes a minute to reach a pod. Until then, the old policy would be read as the new."""
    deadline_s = time.monotonic() + FILES_DEADLINE_S
    for name, digest in digests.items():
        while not (path := folder / name).is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != digest:
            if time.monotonic() > deadline_s:
                raise ConfigError(f"{path} is not the file that the release holds. Check the pod's ConfigMap.")
            time.sleep(1)


def _await_secret(digest: str) -> None:
    """So does a changed Secret. It may also have changed again since, and new pods have the latest."""
    if not digest or not is_anything_running():
        return
    deadline_s = time.monotonic() + FILES_DEADLINE_S
    while secret_digest() != digest:
        if time.monotonic() > deadline_s:
            return logger.warning("The Secret is not the one that Helm saw. It is used as this pod has it.")
        time.sleep(1)
