"""The Ray Serve replica that hosts one vLLM engine."""

import asyncio
import os
import re
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import serve

from memplane.actors.listening import listen_on_node_address
from memplane.actors.peers import find_shard
from memplane.actors.shard import ensure_shard, keep_shard
from memplane.actors.shard_client import RayShardClient, local_shard_arguments
from memplane.actors.start_errors import explained
from memplane.engine.channel.backlog import Backlog
from memplane.engine.channel.messages import Generation, Heartbeat, Tokens
from memplane.engine.config import ModelConfig
from memplane.engine.download import ModelError
from memplane.engine.verification.findings import Sample, TierCheck
from memplane.kvpool.config import PoolConfig
from memplane.wire.errors import ApiError

if TYPE_CHECKING:
    from memplane.engine.verification.check import Check

WATCH_PERIOD_S = 0.25
INSPECT_DEADLINE_S = 30.0


class Replica:
    async def __init__(self, model: ModelConfig, pool: PoolConfig, num_threads: int | None, is_alone: bool) -> None:  # type: ignore[misc]
        listen_on_node_address()
        if num_threads:
            os.environ["OMP_NUM_THREADS"] = str(num_threads)
        self._id, self._model = serve.get_replica_context().replica_id.unique_id, model
        self._node = ray.get_runtime_context().get_node_id()
        self._backlogs: dict[str, Backlog] = defaultdict(Backlog)  # By ingress.
        self._num_running: Counter[str] = Counter()
        if not is_alone:
            ensure_shard(pool, is_alone=False)
            threading.Thread(target=keep_shard, args=(pool,), daemon=True).start()
        with explained(model.alias[0]):
            from memplane.engine.channel.server import EngineHost  # Not at the top: the launcher imports this file too.

            client = f"{RayShardClient.__module__}:{RayShardClient.__name__}"
            try:
                self._host = EngineHost(model, pool.codec, client, local_shard_arguments())
            except RuntimeError as error:
                raise ModelError(_last_logged_error() or str(error)) from error
            self._card = await self._host.warm_up(self._node)
        self._watcher = asyncio.create_task(self._exit_with_engine())

    # The `replica` of these calls is for the handle's router.

    async def generate(self, call: Generation, *, replica: str) -> AsyncIterator[Tokens | ApiError]:
        backlog, request = self._backlogs[call.ingress], object()
        backlog.add(request, call.work_s, time.monotonic())
        self._num_running[call.ingress] += 1
        try:
            async for message in self._host.generate(call):
                backlog.remove(request, time.monotonic())
                yield message
        finally:
            backlog.remove(request, time.monotonic())
            self._num_running[call.ingress] -= 1

    async def heartbeat(self, ingress: str, *, replica: str) -> Heartbeat:
        work_s = sum(backlog.left_s(time.monotonic()) for name, backlog in self._backlogs.items() if name != ingress)
        num_running = self._num_running.total() - self._num_running[ingress]
        return Heartbeat(self._card, self._host.tokens_per_s, self._host.is_well_timed, num_running, work_s)

    async def purge(self, tags: list[str], *, replica: str) -> None:
        await self._host.purge(tags)

    async def seed(self, sample: Sample, *, replica: str) -> None:
        await self._check().seed(sample)

    async def verify(self, sample: Sample, *, replica: str) -> list[TierCheck]:
        found = await self._check().run(sample)
        return [each.model_copy(update={"model": self._model.alias[0], "node": self._node}) for each in found]

    def _check(self) -> "Check":
        from memplane.engine.verification.check import Check

        shard = find_shard(self._node)
        return Check(
            self._host, self._card, lambda *call: asyncio.wait_for(shard.inspector.remote(*call), INSPECT_DEADLINE_S)
        )

    async def describe(self, *, replica: str | None = None) -> dict[str, Any]:
        return {
            "id": self._id,
            "model": self._model.alias[0],
            "node": self._node,
            "pid": os.getpid(),
            "running": self._host.num_running,
            "why_not_pooled": self._card.cache.why_not_pooled,
            "attention": self._host.tally.ended.model_dump() if self._model.on_demand_attention else None,
        }

    async def _exit_with_engine(self) -> None:
        # Serve's health checks would leave a dead engine in rotation for 20 s. It replaces a dead actor at once.
        while not self._host.is_dead:
            await asyncio.sleep(WATCH_PERIOD_S)
        print("The engine has died; this replica exits to be replaced.", file=sys.stderr, flush=True)
        os._exit(1)

    def __del__(self) -> None:
        if hasattr(self, "_watcher"):
            self._watcher.cancel()
            self._host.close()


def _last_logged_error() -> str | None:
    """The engine is a child process. All it leaves of a failed start is a traceback in our common log."""
    log = Path("/proc/self/fd/2").resolve()
    errors = re.findall(r"\b\w+Error: (.+)", log.read_text(errors="replace")) if log.is_file() else []
    return errors[-1] if errors else None
