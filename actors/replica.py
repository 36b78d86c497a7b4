"""The Ray Serve replica that hosts one vLLM engine. Requests reach it over its own socket, and never through Ray."""

import asyncio
import os
import re
import sys
import threading
from contextlib import suppress
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import ray
from ray import serve

from memplane.actors.gpu_turns import sole_starter
from memplane.actors.json_logs import keep_serves_log_open
from memplane.actors.membership import SocketReplica
from memplane.actors.quick_start import long_lived_objects
from memplane.actors.shard import RayShardDirectory, keep_shard, local_shard
from memplane.actors.shard_upgrade import ensure_current_shard
from memplane.actors.start_errors import explained
from memplane.engine import gpus
from memplane.engine.channel.server import ReplicaServer
from memplane.engine.config import ModelConfig
from memplane.engine.download import ModelError, model_folder, weight_files
from memplane.kvpool.client import Shards
from memplane.kvpool.config import PoolConfig

WEIGHT_BYTES_PER_THREAD = 16 << 20
TRACKER_S = 5.0
CPU_EXIT_S = 0.25  # An idle engine would spend three seconds on collecting its garbage.
_DEMAND = "requests"


class Replica(SocketReplica):
    async def __init__(self, model: ModelConfig, pool: PoolConfig, num_cores: int | None, is_alone: bool) -> None:  # type: ignore[misc]
        keep_serves_log_open()
        if not is_alone:
            with explained("pool"):
                await ensure_current_shard(pool)
            threading.Thread(target=keep_shard, args=(pool,), daemon=True).start()
        context = ray.get_runtime_context()
        with explained(model.alias[0]), long_lived_objects():
            _check_device(on_cpu=bool(num_cores))
            if num_cores:
                os.environ["OMP_NUM_THREADS"] = str(_useful_threads(model, num_cores))
            from memplane.engine.channel.engine import Engine  # Not at the top: the launcher imports this file too.

            with sole_starter(Path(context.get_temp_dir(), context.get_session_name()), ray.get_gpu_ids()):
                try:
                    engine = Engine(model, pool.codec, local_shard())
                except RuntimeError as error:
                    raise ModelError(_last_logged_error() or str(error)) from error
                info = await engine.warm_up(context.get_node_id())
        name = serve.get_replica_context().replica_id.unique_id
        self._replica = ReplicaServer(name, model, engine, info, Shards(RayShardDirectory()))
        has_nothing_to_save = num_cores and is_alone and not pool.can_flush
        self._exit_grace_s = CPU_EXIT_S if has_nothing_to_save else None
        self.source = source_of(model)
        await self.listen(self._replica.accept)
        self._watcher = asyncio.create_task(self._exit_with_engine())

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {_DEMAND: self._replica.demand}

    async def __del__(self) -> None:
        """Serve awaits this as it retires the replica."""
        if hasattr(self, "_watcher"):
            await self._replica.drain()
            self._watcher.cancel()
            self._replica.engine.close(self._exit_grace_s)
            await _remove_engines_semaphores()

    async def _exit_with_engine(self) -> None:
        # Serve's health checks would leave a dead engine in rotation for 20 s. It replaces a dead actor at once.
        await self._replica.engine.until_dead()
        print("The engine has died; this replica exits to be replaced.", file=sys.stderr, flush=True)
        os._exit(1)


def source_of(model: ModelConfig) -> str:
    return repr((model.name, model.revision, model.engine_args.get("tokenizer")))


def scale_with_demand(context: Any) -> tuple[float, dict[str, Any]]:
    """Serve's own policy counts the requests that pass through Serve, and none of ours does."""
    demands = (context.aggregated_metrics or {}).get(_DEMAND)
    if not demands:
        return context.target_num_replicas, {}
    return sum(demands.values()) / context.config.get_target_ongoing_requests(), {}


async def _remove_engines_semaphores() -> None:
    """Python's resource tracker does that as it ends, and Ray may kill it first."""
    stop = resource_tracker._resource_tracker._stop  # type: ignore[attr-defined]
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.to_thread(stop), TRACKER_S)


def _check_device(*, on_cpu: bool) -> None:
    """The launcher may be on another machine."""
    if reason := gpus.why_unseen() if on_cpu else gpus.why_unusable():
        raise ModelError(reason)
    if on_cpu:
        gpus.hide()  # Ray was told to leave them alone, or would have counted them.
    elif not gpus.count_visible():
        raise ModelError("Ray gave it a GPU, and its node shows none. Check --num-gpus, and `nvidia-smi` there.")


def _useful_threads(model: ModelConfig, num_cores: int) -> int:
    """On a CPU. With too few weights to read in a step, a thread only spins, on a core that the ingress could use."""
    num_bytes = sum(path.stat().st_size for path in weight_files(model_folder(model.name, model.revision)))
    return min(num_cores, 1 + num_bytes // WEIGHT_BYTES_PER_THREAD)


def _last_logged_error() -> str | None:
    """The engine is a child process. All it leaves of a failed start is a traceback in our common log."""
    log = Path("/proc/self/fd/2").resolve()
    errors = re.findall(r"\b\w+Error: (.+)", log.read_text(errors="replace")) if log.is_file() else []
    return errors[-1] if errors else None
