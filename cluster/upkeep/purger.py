"""Brings every shard and engine, and the shared tier, up to date with the log of purges, and knows which are behind."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from memplane.engine.channel.server import ReplicaService
from memplane.kvpool.client import Shards
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.messages import SHARED
from memplane.kvpool.purge import Purged
from memplane.kvpool.server import ShardServer
from memplane.memory.purge_log import PurgeLog
from memplane.storage.database import OUTAGES
from memplane.wire.connection import Connection
from memplane.wire.errors import ApiError
from memplane.wire.members import Members

if TYPE_CHECKING:
    from memplane.kvpool.shared.coordinator_loop import CoordinatorLoop

logger = logging.getLogger(__name__)
LIST_SHARDS_S = 10.0
SETTLE_POLL_S = 0.01, 1.0
RETRY_S = 0.5
Follow = Callable[[], Awaitable[None]]


class Purger:
    """It has a task for each. A call to a frozen node waits, and is the first that it hears when it wakes."""

    def __init__(self, log: PurgeLog, replicas: Sequence[Members], shards: Shards, pool: PoolConfig) -> None:
        self.latest = log.latest()
        self._log = log
        self._dropped = 0
        self._are_disks_ephemeral = pool.ephemeral_disks
        self._shared = self._open_shared(pool) if pool.shared else None
        self._replicas = replicas
        self._shards = shards
        self._nodes: set[str] | None = None
        self._purged: dict[str, Purged] = {}  # By node.
        self._engines: dict[str, int] = {}  # By replica: the last purge that it has taken.
        self._shard_tasks: dict[str, asyncio.Task[None]] = {}
        self._engine_tasks: dict[str, asyncio.Task[None]] = {}
        self._listing = asyncio.Lock()
        self._members_changed = asyncio.Event()
        self._progress: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        for members in replicas:
            members.listeners.append(self._members_changed.set)

    async def run(self) -> None:
        while True:
            self._members_changed.clear()
            try:
                await self._list()
                if self._dropped < self.latest and not self._behind(self.latest):
                    self._dropped = await asyncio.to_thread(self._log.trim, self.latest)
            except (*OUTAGES, ConnectionError) as error:
                logger.warning("The log of purges cannot be followed: %s", type(error).__name__)
            with suppress(TimeoutError):
                async with asyncio.timeout(LIST_SHARDS_S):
                    await self._members_changed.wait()

    async def keep_shared_tier(self) -> None:
        if self._shared:
            await self._shared.run(self._listed_nodes, lambda: self.latest, self._note_progress)

    def note_latest(self, number: int) -> None:
        if number > self.latest:
            self.latest = number
            self._note_progress()

    async def wait_until_applied(self, number: int, patience_s: float) -> tuple[int, list[str]]:
        """How many chunks that purge has removed, and the nodes that have not confirmed it."""
        self.note_latest(number)
        await self._list()
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                while self._behind(number) or self._is_sweeping_for(number):
                    await asyncio.wait([self._progress])
        behind = self._behind(number)
        behind |= await asyncio.to_thread(self._log.nodes_behind, number) - self._shard_tasks.keys()
        if self._shared and SHARED not in await asyncio.to_thread(self._log.nodes_with_disks):
            behind.add(SHARED)  # It has never been reached, and an earlier cluster may have filled it.
        return sum(purged.counts.get(number, 0) for purged in self._purged.values()), sorted(behind)

    def _behind(self, number: int) -> set[str]:
        nodes = {node for node in self._shard_tasks if node not in self._purged or self._purged[node].settled < number}
        for members in self._replicas:
            nodes |= {member.node for name, member in members.running.items() if self._engines.get(name, 0) < number}
        return nodes

    def _open_shared(self, pool: PoolConfig) -> "CoordinatorLoop":
        from memplane.kvpool.shared.coordinator_loop import (
            CoordinatorLoop,  # Ingresses import this file too, and need no Arrow.
        )

        return CoordinatorLoop(pool, self._log, self._call_shard)

    def _is_sweeping_for(self, number: int) -> bool:
        """Nobody waits for a store that is away. It stays pending, and shards read nothing purged from it."""
        return bool(self._shared and not self._shared.fault and self._shared.settled < number)

    def _listed_nodes(self) -> list[str] | None:
        return None if self._nodes is None else list(self._shard_tasks)

    async def _call_shard(self, node: str, method: Callable[..., Any], *arguments: object) -> Any:
        return await (await self._shards.connection(node)).call(method, *arguments)

    def _note_progress(self) -> None:
        self._progress.set_result(None)
        self._progress = asyncio.get_running_loop().create_future()

    async def _list(self) -> None:
        async with self._listing:
            engines = {
                name: partial(self._follow_engine, each, name) for each in self._replicas for name in each.running
            }
            _keep_running(self._engine_tasks, engines)
            self._engines = {name: number for name, number in self._engines.items() if name in engines}
            nodes = set(await self._shards.nodes())
            _keep_running(self._shard_tasks, {node: partial(self._follow_shard, node) for node in nodes})
            self._purged = {node: purged for node, purged in self._purged.items() if node in nodes}
            self._note_progress()
            if nodes != self._nodes:
                with_disks = await asyncio.to_thread(self._log.nodes_with_disks)
                gone = with_disks - set(await self._shards.nodes())  # Second, or a newcomer would seem gone.
                gone -= {SHARED} if self._shared else set()
                await asyncio.to_thread(self._log.note_departures, gone, are_disks_lost=self._are_disks_ephemeral)
                self._nodes = nodes

    async def _until_behind(self, number: int, connection: Connection) -> None:
        """Or until it has closed: a shard that restarts must hear at once, since its disks wait for the log."""
        while number >= self.latest and connection.is_open:
            await asyncio.wait([self._progress, connection.closed], return_when=asyncio.FIRST_COMPLETED)

    async def _follow_shard(self, node: str) -> None:
        shard = await self._shards.connection(node)
        purged = await shard.call(ShardServer.purged)
        pause_s, longest_pause_s = SETTLE_POLL_S
        while True:
            latest = self.latest
            page = await asyncio.to_thread(self._log.page, purged.applied) if purged.applied < latest else []
            purged = await shard.call(ShardServer.purge, [purge for purge, _ in page], latest)
            known = self._purged.get(node)
            if purged.disk_ids and (not known or (known.epoch, known.settled) != (purged.epoch, purged.settled)):
                await asyncio.to_thread(self._log.note_disks, node, purged.disk_ids, purged.settled)
            self._purged[node] = purged
            if self._shared and (not known or (known.epoch, known.applied) != (purged.epoch, purged.applied)):
                self._shared.wake()
            self._note_progress()
            if purged.settled >= latest:
                pause_s = SETTLE_POLL_S[0]
                await self._until_behind(purged.settled, shard)
            elif purged.applied >= latest:
                pause_s = min(1.3 * pause_s, longest_pause_s)
                await asyncio.sleep(pause_s)

    async def _follow_engine(self, members: Members, name: str) -> None:
        replica = await members.connection(name)
        tags: list[str] = []
        through = 0
        while True:
            through = await replica.call(ReplicaService.purge, tags, through)
            self._engines[name] = through
            self._note_progress()
            await self._until_behind(through, replica)
            page = await asyncio.to_thread(self._log.page, through)
            tags = [tag for _, tags in page for tag in tags]
            through = page[-1][0].number if page else through


def _keep_running(tasks: dict[str, asyncio.Task[None]], wanted: Mapping[str, Follow]) -> None:
    for name in tasks.keys() - wanted.keys():
        tasks.pop(name).cancel()
    for name in wanted.keys() - tasks.keys():
        tasks[name] = asyncio.create_task(_retrying(wanted[name]))


async def _retrying(follow: Follow) -> None:
    while True:
        try:
            await follow()
        except (*OUTAGES, ConnectionError, ApiError):
            pass
        except Exception:
            logger.exception("A purge failed.")
        await asyncio.sleep(RETRY_S)
