"""The coordinator's loop: it hears every shard, sweeps, and tells each what has changed."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from memplane.kvpool.config import PoolConfig
from memplane.kvpool.purge import Purge
from memplane.kvpool.server import ShardServer
from memplane.kvpool.shared.coordinator import Coordinator, PurgeSource
from memplane.kvpool.shared.messages import CatalogueUpdate, ShardReport
from memplane.kvpool.shared.store import cause_of
from memplane.wire.errors import ApiError

logger = logging.getLogger(__name__)
ROUND_S = 1.0
SHORTEST_PAUSE_S = 0.05
CALL_DEADLINE_S = 2.0
SLOW_SWEEP_S = 30.0  # A mount that hangs raises nothing.
Call = Callable[..., Awaitable[Any]]
"""Takes a node, a method of ShardServer, and its arguments."""


class NoLog:
    """For a shard that has no cluster, and so no purges."""

    def identity(self) -> str:
        return ""

    def after(self, number: int) -> list[Purge]:
        return []

    def note_store(self, identity: str, settled: int) -> int:
        return settled


class CoordinatorLoop:
    def __init__(self, pool: PoolConfig, log: PurgeSource, call: Call) -> None:
        assert pool.shared
        self.fault: str | None = None
        """Why the last sweep failed."""
        self._config = pool.shared
        self._quotas = pool.quotas_of("shared")
        self._log = log
        self._call = call
        self._coordinator: Coordinator | None = None
        self._thread = ThreadPoolExecutor(1, "memplane-coordinator")  # A store that hangs holds up no other work.
        self._woken = asyncio.Event()

    @property
    def settled(self) -> int:
        return self._coordinator.settled if self._coordinator else 0

    def wake(self) -> None:
        self._woken.set()

    async def run(
        self, nodes: Callable[[], Collection[str] | None], latest: Callable[[], int], on_change: Callable[[], None]
    ) -> None:
        """`nodes` gives None until they are known. `on_change` is told when `settled` or `fault` changes."""
        while True:
            self._woken.clear()
            before = self.settled, self.fault
            if (known := nodes()) is not None:
                await self.once(list(known), latest())
            if (self.settled, self.fault) != before:
                on_change()
            await asyncio.sleep(ROUND_S if self.fault else SHORTEST_PAUSE_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), ROUND_S)

    async def once(self, nodes: Collection[str], latest: int) -> None:
        replies = await asyncio.gather(*(self._ask(node, ShardServer.report_shared) for node in nodes))
        reports = {node: report for node, report in zip(nodes, replies, strict=True) if report}
        loop = asyncio.get_running_loop()
        sweep = loop.run_in_executor(self._thread, self._sweep, list(reports.values()), len(nodes), latest)
        try:
            await asyncio.wait([sweep], timeout=SLOW_SWEEP_S)
            if not sweep.done():
                await self._note_fault("it is too slow", reports)
            coordinator = await sweep
        except asyncio.CancelledError:
            sweep.cancel()
            raise
        except Exception as error:  # noqa: BLE001 - It is logged, and the next round tries again.
            await self._note_fault(cause_of(error), reports, is_ours=not isinstance(error, OSError))
        else:
            self.fault = None
            await asyncio.gather(*(self._tell(node, coordinator.updates(report)) for node, report in reports.items()))

    async def _note_fault(self, cause: str, nodes: Collection[str], *, is_ours: bool = False) -> None:
        if cause != self.fault:
            logger.warning("The shared tier at %s is not kept: %s.", self._config.url, cause, exc_info=is_ours)
        self.fault = cause
        await asyncio.gather(*(self._ask(node, ShardServer.note_shared_fault, cause) for node in nodes))

    def _sweep(self, reports: list[ShardReport], num_shards: int, latest: int) -> Coordinator:
        if self._coordinator is None:  # On this thread, since even finding credentials can block.
            self._coordinator = Coordinator(self._config, self._quotas, self._log)
        self._coordinator.sweep(reports, num_shards, latest, time.time())
        return self._coordinator

    async def _tell(self, node: str, updates: list[CatalogueUpdate]) -> None:
        for update in updates:
            if not await self._ask(node, ShardServer.update_shared, update):
                return

    async def _ask(self, node: str, method: Callable[..., Any], *arguments: object) -> Any:
        """None if it does not answer."""
        with suppress(ConnectionError, TimeoutError, ApiError):
            return await asyncio.wait_for(self._call(node, method, *arguments), CALL_DEADLINE_S)
        return None
