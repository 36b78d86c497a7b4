"""Starts a cluster, and later drains it and leaves nothing running."""

import asyncio
import logging
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray import serve
from ray.actor import ActorHandle
from ray.serve.exceptions import RayServeException

from memplane.actors.membership import (
    APP_NAME,
    INGRESS,
    MODEL_PREFIX,
    WORKERS,
    application_status,
    model_deployment,
    running_now,
    set_control_interval,
)
from memplane.actors.names import NAMESPACE
from memplane.actors.object_store import NO_ROOM, SlabError
from memplane.actors.shard import RayShardDirectory, all_shards, ensure_shard, open_shard
from memplane.actors.start_errors import find_reason
from memplane.agents.authority.issuer import lock_state
from memplane.cluster.config.schema import Config, ConfigError
from memplane.cluster.launch import pool_size, preflight
from memplane.cluster.launch.application import DRAIN_S, Hardware, build_application
from memplane.cluster.launch.environment import CONTROL_INTERVAL, EVERY_ACTOR, private_home
from memplane.cluster.launch.forwarding import stop_head_forwarder
from memplane.cluster.serving.internal import IngressService
from memplane.engine.channel.server import ReplicaService
from memplane.engine.config import count_gpus
from memplane.engine.download import model_folder
from memplane.kvpool.client import Shards
from memplane.kvpool.tiers.manifest import DiskError

START_DEADLINE_S = 1800.0
EXIT_DEADLINE_S = 3.0
PROGRESS_PERIOD_S = 10.0
BRISK_CONTROL_S = 0.2  # A start and a stop each wait for several rounds of Serve's controller.
Progress = Callable[[str], None]
_FAILED = ("DEPLOY_FAILED", "UNHEALTHY")
_RAY_SETTINGS = {
    "automatic_object_spilling_enabled": False,  # The store is meant to be nearly full of slabs.
    "enable_worker_prestart": False,  # Those workers would lack our environment, and never be used.
    "prestart_worker_first_driver": False,
    # Nothing reads these, and their timers run in every process.
    "enable_metrics_collection": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    # One node has nobody to tell ten times a second what it holds, and starts few processes.
    "raylet_report_resources_period_milliseconds": 2000,
    "gcs_pull_resource_loads_period_milliseconds": 10_000,
    "raylet_check_gc_period_milliseconds": 2000,
    "kill_idle_workers_interval_ms": 2000,
    "memory_monitor_refresh_ms": 1000,
    "local_fs_monitor_interval_ms": 5000,
    "report_worker_backlog_interval_ms": 10_000,
    "core_worker_internal_heartbeat_ms": 5000,
}


@contextmanager
def running_cluster(
    config: Config, progress: Progress, *, address: str | None = None, checks_tools: bool = True
) -> Iterator[None]:
    """Serve `config` inside the block. With `address`, on a Ray cluster that is already running."""
    preflight.check_state_dir(config.state_dir)
    if address is None:
        preflight.check_port(config.http)
        preflight.check_gpus(config)
        config = pool_size.for_this_machine(config, count_gpus())
        preflight.check_shared_memory(config)
        preflight.check_disks(config)
    if checks_tools and (config.tools or config.database):
        progress("Checking the tools and templates")
        preflight.check_workflows(config, progress)
    progress("Finding the models")
    folders = [model_folder(model.name, model.revision, with_weights=address is None) for model in config.models]
    if address is None:
        preflight.check_memory(config, folders, on_cpu=not count_gpus())

    with ExitStack() as stack:
        if not config.templates:  # Otherwise the issuer holds it.
            stack.enter_context(lock_state(config.state_dir))
        progress("Joining Ray" if address else "Starting Ray")
        stack.enter_context(joined_ray(address) if address else own_ray(config))
        stack.callback(_stop_serve, own_cluster=address is None)
        hardware = _hardware(is_alone=address is None)
        if address and hardware.gpus:
            config = pool_size.for_nodes(config, min(hardware.gpus), _least_store_bytes())
        if address and hardware.cores and config.pool.dram > _most_store_bytes():
            raise ConfigError(NO_ROOM)
        own_shard = ensure_shard(config.pool, is_alone=True) if address is None else None
        serve.start(proxy_location="Disabled")  # Each ingress has a socket of its own.
        if own_shard:
            _open(own_shard)
        _deploy(config, hardware, progress)
        for shard in all_shards():
            _open(shard)
        if config.pool.can_flush:
            stack.callback(_flush, progress)
        stack.callback(_drain, serve.get_deployment_handle(WORKERS, APP_NAME), progress)
        _print_room(config, progress)
        _warn_of_unpooled_models(config, progress)
        if address is None:
            set_control_interval(float(EVERY_ACTOR[CONTROL_INTERVAL]))
            stack.callback(set_control_interval, BRISK_CONTROL_S)
        yield


@contextmanager
def own_ray(config: Config) -> Iterator[None]:
    # Ray would start these whatever it is told. They copy logs to a driver, scale a cluster, and report its use.
    for unused in ("start_log_monitor", "start_monitor", "start_api_server"):
        setattr(ray._private.node.Node, unused, lambda *args, **kwargs: None)
    others = set(psutil.Process().children())
    with tempfile.TemporaryDirectory(prefix="memplane-") as home:
        worker_env = {"HOME": str(Path.home()), CONTROL_INTERVAL: str(BRISK_CONTROL_S)}
        try:
            with private_home(Path(home)):
                context = _init_ray(
                    "local",
                    worker_env,
                    num_gpus=count_gpus(),
                    object_store_memory=config.pool.dram + preflight.SPARE_STORE_BYTES,
                    include_dashboard=False,
                    _system_config=_RAY_SETTINGS,
                )
            logs = config.state_dir / "logs"
            if logs.is_symlink() or not logs.exists():
                logs.unlink(missing_ok=True)
                logs.symlink_to(Path(context["session_dir"], "logs"))
            yield
        finally:
            roots = set(psutil.Process().children()) - others
            started = [process for root in roots for process in _family(root)]
            ray.shutdown()
            _wait_or_kill(started)


def _wait_or_kill(processes: list[psutil.Process]) -> None:
    """A zombie counts as ended. A container's first process may reap it late, or never."""
    deadline_s = time.monotonic() + EXIT_DEADLINE_S
    while processes and time.monotonic() < deadline_s:
        _, present = psutil.wait_procs(processes, timeout=0.1)
        processes = [process for process in present if _is_running(process)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _family(root: psutil.Process) -> list[psutil.Process]:
    try:
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """To start memplane's actors there."""
    with visited_ray(address):
        if APP_NAME in serve.status().applications:
            raise ConfigError(f"memplane is already running on {address}. Stop it first.")
        yield


@contextmanager
def visited_ray(address: str) -> Iterator[None]:
    try:
        _init_ray(address, {})
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"Cannot join Ray at {address} ({cause}). Check --address and Ray's token.") from None
    try:
        yield
    finally:
        ray.shutdown()


def _init_ray(address: str, worker_env: dict[str, str], **options: object) -> ray.runtime_context.RuntimeContext:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    context = ray.init(
        address,
        namespace=NAMESPACE,
        runtime_env={"env_vars": EVERY_ACTOR | worker_env},
        log_to_driver=False,
        logging_level=logging.ERROR,
        **options,
    )
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would exit without a drain.
    logging.getLogger("ray.serve").disabled = True
    return context


def _open(shard: ActorHandle) -> None:
    try:
        open_shard(shard)
    except (SlabError, DiskError) as error:
        raise ConfigError(str(error)) from None


def _deploy(config: Config, hardware: Hardware, progress: Progress) -> None:
    application = build_application(config, hardware)
    device = "GPU" if hardware.gpus else "CPU"
    target = serve.RunTarget(application, name=APP_NAME, route_prefix=None)
    serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)
    started_s = time.monotonic()
    reported_s = 0.0
    logs = (config.state_dir / "logs").resolve()
    while (status := application_status()).app_status.status != "RUNNING":
        if status.app_status.status in _FAILED:
            failures = (part.message for part in status.deployment_statuses if part.status in _FAILED)
            raise ConfigError(f"{find_reason(next(failures, status.app_status.message))} Logs: {logs}")
        if (waited_s := time.monotonic() - started_s) > START_DEADLINE_S:
            raise ConfigError(f"The replicas did not start in {waited_s:.0f} s. See {logs}.")
        if time.monotonic() - reported_s > PROGRESS_PERIOD_S:
            reported_s = time.monotonic()
            parts = serve.status().applications[APP_NAME].deployments
            models = (part for name, part in parts.items() if name.startswith(MODEL_PREFIX))
            ready = sum(part.replica_states.get("RUNNING", 0) for part in models)
            wanted = sum(model.min_replicas for model in config.models)
            progress(f"Starting engines on {device}: {ready} of {wanted} ready, {waited_s:.0f} s")
        time.sleep(0.25)


def _hardware(*, is_alone: bool) -> Hardware:
    cores = [int(node["CPU"]) for node in _nodes_with("CPU")]
    if is_alone:
        cores = [min(count, len(os.sched_getaffinity(0))) for count in cores]
    return Hardware([int(node["GPU"]) for node in _nodes_with("GPU")], cores, is_alone)


def _least_store_bytes() -> int:
    return int(min(node["object_store_memory"] for node in _nodes_with("GPU")))


def _most_store_bytes() -> int:
    return int(max(node["object_store_memory"] for node in _nodes_with("CPU")))


def _nodes_with(resource: str) -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource, 0) >= 1]


def _print_room(config: Config, progress: Progress) -> None:
    for index, model in enumerate(config.models):
        heartbeats = _ask_all(model_deployment(index), ReplicaService.heartbeat, 30, 0.0).values()
        if info := min((each.info for each in heartbeats), key=lambda info: info.cache.capacity_tokens, default=None):
            progress(pool_size.describe_room(model.alias[0], info, config.pool))


def _warn_of_unpooled_models(config: Config, progress: Progress) -> None:
    for index, model in enumerate(config.models):
        replicas = _ask_all(model_deployment(index), ReplicaService.describe, 30).values()
        if reason := next((replica["why_not_pooled"] for replica in replicas), None):
            progress(f"Warning: '{model.alias[0]}' is served without the KV pool, because {reason}.")
        if reason := next((replica["why_not_coded"] for replica in replicas), None):
            progress(f"Warning: '{model.alias[0]}' is stored without the codec {config.pool.codec}, because {reason}.")


def _drain(worker: serve.handle.DeploymentHandle, progress: Progress) -> None:
    progress("Draining")
    _ask_all(INGRESS, IngressService.announce_stop, 5)
    with suppress(TimeoutError, ray.exceptions.RayError, RayServeException):
        # First, or the workflows would see their models go, and fail.
        worker.broadcast("close").results(timeout_s=DRAIN_S, return_exceptions=True)
    _ask_all(INGRESS, IngressService.drain, DRAIN_S)  # While the replicas still serve what waits there.
    serve.delete(APP_NAME, _blocking=False)
    deadline_s = time.monotonic() + DRAIN_S + 10
    while APP_NAME in serve.status().applications and time.monotonic() < deadline_s:
        time.sleep(0.1)


def _flush(progress: Progress) -> None:
    progress("Writing the pool to disk")
    try:
        if num_unwritten := asyncio.run(Shards(RayShardDirectory()).flush_all()):
            progress(f"Warning: there was no place for {num_unwritten} chunks. They will be computed again.")
    except (ConnectionError, TimeoutError):
        progress("Warning: a shard did not answer. What it held only in DRAM will be computed again.")


def _stop_serve(*, own_cluster: bool) -> None:
    if own_cluster:
        return  # It all ends with Ray.
    if set(serve.status().applications) <= {APP_NAME}:
        serve.shutdown()
    else:
        serve.delete(APP_NAME)
    stop_head_forwarder()
    for shard in all_shards():
        ray.kill(shard)


def _ask_all(deployment: str, method: Callable[..., Any], deadline_s: float, *arguments: object) -> dict[str, Any]:
    async def ask() -> dict[str, Any]:
        members = await running_now(deployment)
        return await members.ask_all(lambda each: each.call(method, *arguments), deadline_s)

    return asyncio.run(ask())
