"""Checks that a cluster on this machine can start, made before anything slow."""

import asyncio
import os
import random
import shutil
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from pydantic import ByteSize

from memplane.agents.authority.issuer import StateError, StateInUse, lock_state
from memplane.cluster.config.schema import Config, ConfigError, HttpConfig
from memplane.cluster.launch.gpu_shares import share_gpus
from memplane.engine import gpus
from memplane.engine.config import ModelConfig, count_gpus
from memplane.kvpool.tiers.disk_files import DiskFiles
from memplane.kvpool.tiers.manifest import DiskError

if TYPE_CHECKING:
    from memplane.agents.preflight import Finding

SPARE_STORE_BYTES = 256 << 20  # For Ray's other objects.
# Measured with small models, whose runtimes outweigh their weights.
_BASE_BYTES = 2 << 30
_REPLICA_RUNTIME_BYTES = 3 << 29
_QUIET_PORTS = range(20_000, 32_768)  # Above those of Ray's workers, and below Linux's ephemeral ones.


def check_port(http: HttpConfig) -> None:
    try:
        socket.create_server(
            (http.host, http.port), family=socket.AF_INET6 if ":" in http.host else socket.AF_INET
        ).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise ConfigError(
            f"Cannot listen on {http.host}:{http.port} ({cause}). Stop what uses it, or change http.host or http.port."
        ) from None


def free_port() -> int:
    """Not one that the kernel hands out: Ray's connections could be given that before the caller listens on it."""
    for port in random.SystemRandom().sample(_QUIET_PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise ConfigError(f"Found no free port from {_QUIET_PORTS[0]} to {_QUIET_PORTS[-1]}.")


def check_state_dir(folder: Path) -> None:
    try:
        lock_state(folder).close()
    except StateError as error:
        raise ConfigError(str(error)) from error


def is_state_locked(folder: Path) -> bool:
    """By a cluster that is up. Raises ConfigError if the folder cannot be written."""
    try:
        check_state_dir(folder)
    except ConfigError as error:
        if not isinstance(error.__cause__, StateInUse):
            raise
        return True
    return False


def examine_workflows(config: Config, *, repin: bool = False, may_be_away: bool = False) -> "list[Finding]":
    from memplane.agents.preflight import Finding, examine

    findings = asyncio.run(examine(config, config.tenant_names, repin=repin, may_be_away=may_be_away))
    if any(rule.approval for template in config.templates.values() for rule in template.allow):
        for name, tenant in config.tenants.items():
            if not any("approve" in key.roles for key in tenant.keys) or len({key.name for key in tenant.keys}) < 2:
                fix = "Give it a second key, with the role `approve`."
                findings.append(Finding("problem", f"Nobody can approve the calls of the tenant '{name}'. {fix}"))
    return findings


def check_workflows(config: Config, warn: Callable[[str], None], *, may_be_away: bool = False) -> None:
    """Before any worker starts, so that a mistake in the configuration fails no stored workflow."""
    for level, message in examine_workflows(config, may_be_away=may_be_away):
        if level == "error":
            raise ConfigError(message)
        if level == "problem":
            warn(f"Warning: {message}")


def check_gpus(config: Config) -> None:
    if reason := gpus.why_unusable():
        raise ConfigError(reason)
    if count := count_gpus():
        share_gpus(config.models, [count])


def check_disks(config: Config) -> None:
    try:
        for disk in config.pool.disks:
            DiskFiles(disk.path, disk.capacity).close()
    except DiskError as error:
        raise ConfigError(str(error)) from None


def check_shared_memory(config: Config, *, is_up: bool = False) -> None:
    usage = shutil.disk_usage("/dev/shm")
    free = usage.total if is_up else usage.free
    if config.pool.dram + SPARE_STORE_BYTES > free:
        raise ConfigError(
            f"pool.dram is {readable(config.pool.dram)} and Ray needs {readable(SPARE_STORE_BYTES)} more, "
            f"but /dev/shm has {readable(free)} free. Lower pool.dram, or enlarge /dev/shm (Docker's --shm-size)."
        )


def check_memory(config: Config, folders: Sequence[Path | None], *, on_cpu: bool) -> None:
    """A low estimate, so that it refuses only what could not run."""
    needed = runtime_bytes(config) + config.pool.dram
    if on_cpu:
        models = zip(config.models, folders, strict=True)
        needed += sum(model.min_replicas * _model_bytes(model, folder) for model, folder in models)
    if needed > (available := available_bytes()):
        raise ConfigError(
            f"This cluster needs at least {readable(needed)} of memory, and {readable(available)} is free. "
            "Lower pool.dram, `replicas` or engine_args.kv_cache_memory_bytes, or choose a smaller model."
        )


def runtime_bytes(config: Config) -> int:
    return _BASE_BYTES + _REPLICA_RUNTIME_BYTES * sum(model.min_replicas for model in config.models)


def _model_bytes(model: ModelConfig, folder: Path | None) -> int:
    cache = model.engine_args.get("kv_cache_memory_bytes")
    weights = sum(path.stat().st_size for path in folder.glob("*.safetensors")) if folder else 0
    return weights + (cache if isinstance(cache, int) else 0)


def available_bytes() -> int:
    limit = Path("/sys/fs/cgroup/memory.max")  # A container's own.
    allowed = limit.read_text().strip() if limit.exists() else "max"
    available = psutil.virtual_memory().available
    return available if allowed == "max" else min(available, int(allowed))


def readable(num_bytes: int) -> str:
    return ByteSize(num_bytes).human_readable()
