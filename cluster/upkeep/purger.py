"""Brings every shard and engine up to date with the log of purges, and knows which of them are behind."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from memplane.actors.peers import find_shard
from memplane.actors.shard import shard_nodes
from memplane.cluster.routing.replica_set import ReplicaSet
from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.kvpool.purge import Purged
from memplane.memory.purge_log import PurgeLog
from memplane.storage.database import OUTAGES

logger = logging.getLogger(__name__)
TICK_S, POLL_LOG_S, LIST_SHARDS_S = 0.25, 1.0, 5.0
RECEIPT_S = 5.0  # After this, a node that has not answered is reported as pending.
SETTLE_POLL_S = 0.01, 1.0
RETRY_S = 1.0


class _Shard(NamedTuple):
    epoch: str | None
    purged: Purged


class Purger:
    """Each ingress has one. A purge that arrives twice does nothing more."""

    def __init__(self, log: PurgeLog, watch: ShardWatch, models: Sequence[ReplicaSet]) -> None:
        self._log, self._watch, self._models = log, watch, models
        self.latest = log.latest()
        self._nodes: set[str] = set()
        self._shards: dict[str, _Shard] = {}
        self._engines: dict[str, int] = {}  # By replica: the last purge that it has taken.
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def lets_serve(self, replica: str, node: str) -> bool:
        """For a replica that comes back. A shard that is down holds nobody up: it purges before it opens its disks."""
        shard = self._shards.get(node)
        is_shard_behind = self._epoch(node) is not None and (shard.purged.applied if shard else 0) < self.latest
        return self._engines.get(replica, 0) >= self.latest and not is_shard_behind

    async def run(self) -> None:
        polled_s = listed_s = 0.0
        while True:
            try:
                if (now_s := time.monotonic()) - polled_s > POLL_LOG_S:
                    polled_s, latest = now_s, await asyncio.to_thread(self._log.latest)
                    self.latest = max(self.latest, latest)
                if now_s - listed_s > LIST_SHARDS_S:
                    listed_s = now_s
                    await self._list_shards()
            except (*OUTAGES, RayError) as error:
                logger.warning("The log of purges cannot be followed: %s", type(error).__name__)
            self._push()
            await asyncio.sleep(TICK_S)

    async def see_through(self, number: int, patience_s: float = RECEIPT_S) -> tuple[int, list[str]]:
        """How many chunks that purge has removed, and the nodes that have not confirmed it."""
        self.latest, deadline_s = max(self.latest, number), time.monotonic() + patience_s
        await self._list_shards()
        while (behind := self._behind(number)) and time.monotonic() < deadline_s:
            self._push()
            await asyncio.sleep(SETTLE_POLL_S[0])
        behind |= await asyncio.to_thread(self._log.nodes_behind, number) - self._nodes
        return sum(shard.purged.counts.get(number, 0) for shard in self._shards.values()), sorted(behind)

    def _behind(self, number: int) -> set[str]:
        nodes = {node for node in self._nodes if node not in self._shards or self._shards[node].purged.settled < number}
        for model in self._models:
            nodes |= {node for name, node in model.nodes().items() if node and self._engines.get(name, 0) < number}
        return nodes

    async def _list_shards(self) -> None:
        with_disks = await asyncio.to_thread(
            self._log.nodes_with_disks
        )  # First, or a newcomer would seem to have left.
        self._nodes = set(await asyncio.to_thread(shard_nodes))
        self._shards = {node: shard for node, shard in self._shards.items() if node in self._nodes}
        if gone := with_disks - self._nodes:
            await asyncio.to_thread(self._log.note_departures, gone)

    def _push(self) -> None:
        for node in self._nodes | self._watch.speeds.keys():
            shard = self._shards.get(node)
            if not shard or shard.purged.settled < self.latest or self._epoch(node) not in (None, shard.epoch):
                self._spawn(node, partial(self._catch_up_shard, node))
        replicas = {name: model for model in self._models for name in model.nodes()}
        self._engines = {name: number for name, number in self._engines.items() if name in replicas}
        for name, model in replicas.items():
            if self._engines.get(name, 0) < self.latest:
                self._spawn(name, partial(self._catch_up_engine, model, name))

    def _epoch(self, node: str) -> str | None:
        return self._watch.view.position(node)[0]

    def _spawn(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        """One at a time for each. A call to a frozen node waits, and is the first that it hears when it wakes."""

        async def attempt() -> None:
            try:
                await work()
            except (*OUTAGES, RayError, RayServeException, ValueError):
                await asyncio.sleep(RETRY_S)
            finally:
                del self._tasks[name]

        if name not in self._tasks:
            self._tasks[name] = asyncio.create_task(attempt())

    async def _catch_up_shard(self, node: str) -> None:
        actor, (pause_s, longest_s) = await asyncio.to_thread(find_shard, node), SETTLE_POLL_S
        known = self._shards.get(node)
        applied = known.purged.applied if known else self.latest  # If that is wrong, the first answer says so.
        while True:
            page = await asyncio.to_thread(self._log.page, applied) if applied < (latest := self.latest) else []
            epoch, disks, purged = await actor.purge.remote([purge for purge, _ in page], latest)
            if disks and (not known or (known.epoch, known.purged.settled) != (epoch, purged.settled)):
                await asyncio.to_thread(self._log.note_disks, node, disks, purged.settled)
            known = self._shards[node] = _Shard(epoch, purged)
            if purged.settled >= self.latest:
                return
            if (applied := purged.applied) >= self.latest:
                await asyncio.sleep(pause_s := min(1.3 * pause_s, longest_s))

    async def _catch_up_engine(self, model: ReplicaSet, name: str) -> None:
        while page := await asyncio.to_thread(self._log.page, self._engines.get(name, 0)):
            if tags := [tag for _, tags in page for tag in tags]:
                await model.call(name, "purge", tags)
            self._engines[name] = page[-1][0].number
