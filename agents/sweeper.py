"""Acts on what nobody announces: a worker that has died, a time limit that has passed, a run that never started."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from memplane.agents import sql_threads
from memplane.agents.durable import DurableRuns
from memplane.agents.ledger.effects import Effects
from memplane.agents.ledger.reader import Deadlines, LedgerReader
from memplane.agents.ledger.worker_registry import WorkerRegistry
from memplane.agents.ledger.workflows import Workflows
from memplane.agents.runner import Runner
from memplane.agents.workflow import ENDED, Owner

logger = logging.getLogger(__name__)
SWEEP_S = 1.0
IDLE_SWEEP_S = 10.0  # A worker that was not expected, such as a frozen one that wakes, is noticed within this.
UNSTARTED_S = 5.0
FORGET_PERIOD_S = 3600.0


@dataclass(repr=False)
class Sweeper:
    num_workers: int
    registry: WorkerRegistry
    reader: LedgerReader
    workflows: Workflows
    effects: Effects
    durable: DurableRuns
    runner: Runner
    start_run: Callable[[Owner, int], Awaitable[None]]
    on_take_over: Callable[[], None]
    _woken: asyncio.Event = field(default_factory=asyncio.Event)

    def wake(self) -> None:
        """The ledger has changed, and may hold an earlier deadline."""
        self._woken.set()

    async def run(self) -> None:
        """Sweeps at most once in SWEEP_S, however often it is woken."""
        while True:
            self._woken.clear()
            try:
                next_at = await self._sweep()
            except Exception:
                logger.exception("The sweep for dead workers and overdue workflows failed")
                next_at = time.time()
            await asyncio.sleep(SWEEP_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(next_at - time.time(), IDLE_SWEEP_S)):
                    await self._woken.wait()

    async def keep_forgetting(self) -> None:
        while True:
            await asyncio.sleep(FORGET_PERIOD_S)
            try:
                await self.durable.forget_old_runs()
            except Exception:
                logger.exception("Old runs could not be deleted")

    async def _sweep(self) -> float:
        """Returns the time of the next one."""
        for worker in await sql_threads.read(self.registry.find_dead, time.monotonic()):
            await sql_threads.write(self.effects.abandon, worker)
            await self.durable.take_over(worker)
            self.on_take_over()
        deadlines = await sql_threads.read(self.reader.deadlines)
        due_at = _earliest(deadlines)
        if due_at <= time.time():
            await self._handle_overdue()
        has_peers = self.num_workers > 1 or self.registry.has_peers
        # Another process may correct a capsule, and so wake a workflow that awaits approval. It tells no worker.
        return time.time() if has_peers or deadlines.approval_expires_at is not None else due_at

    async def _handle_overdue(self) -> None:
        expired, unstarted = await sql_threads.read(self.reader.overdue, UNSTARTED_S)
        for owner in expired:
            await sql_threads.write(self.workflows.expire, owner)
            row = await sql_threads.read(self.reader.row, owner)
            if row.status in ENDED:
                self.runner.interrupt(owner, row.kv)
        for owner, run in unstarted:
            await self.start_run(owner, run)


def _earliest(deadlines: Deadlines) -> float:
    start_by = None if deadlines.woken_at is None else deadlines.woken_at + UNSTARTED_S
    times = (deadlines.workflow_expires_at, deadlines.approval_expires_at, start_by)
    return min((each for each in times if each is not None), default=math.inf)
