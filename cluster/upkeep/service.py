"""The upkeep: the work on memory that no model request waits for. Ingresses wake it after a change."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import sqlalchemy as sql

from memplane.agents.ledger.quoting import QuotingWorkflows
from memplane.cluster.config.schema import Config
from memplane.cluster.peers import Peers
from memplane.cluster.serving.internal import IngressClient
from memplane.cluster.serving.memory.summariser import Summariser
from memplane.cluster.upkeep.purger import Purger
from memplane.cluster.upkeep.warmer import PromptStart, Warmer
from memplane.memory import erasure, summaries
from memplane.memory.chores import find_due
from memplane.memory.purge_log import PurgeLog
from memplane.memory.recall.embedder import SentenceEncoder
from memplane.memory.store import Store
from memplane.storage.database import OUTAGES, outage_error
from memplane.wire import metrics
from memplane.wire.errors import ApiError
from memplane.wire.methods import exposed

logger = logging.getLogger(__name__)
LOOK_S = 2.0  # For what falls due with time, and what workflows write.
AFTER_FAILURE_S = 10.0
Chore = Callable[[], Awaitable[bool]]
"""Returns whether it did something, after which more may be due."""


class Upkeep:
    def __init__(self, name: str, config: Config, engine: sql.Engine, peers: Peers) -> None:
        """Call on the event loop."""
        self._name = name
        self._store = Store(engine, SentenceEncoder(config.memory.embedding_model), QuotingWorkflows())
        self._log = PurgeLog(engine)
        self._summariser = Summariser(self._store, IngressClient(peers.ingresses).chat, config.summary_model)
        self._purger = Purger(self._log, peers.replicas, peers.shards, config.pool)
        self._warmer = Warmer(engine, self._summariser)
        self._warmed_through = self._purger.latest
        self._woken = asyncio.Event()
        self._compacting = asyncio.Lock()
        self._running: dict[str, asyncio.Task[None]] = {}
        works = self._run(), self._purger.run(), self._purger.keep_shared_tier()
        self._tasks = [asyncio.create_task(work, context=contextvars.Context()) for work in works]

    @exposed
    def wake(self) -> None:
        self._woken.set()

    @exposed
    def note_prompt(self, start: PromptStart, tags: frozenset[str]) -> None:
        self._warmer.note_prompt(start, tags)

    @exposed
    async def wait_until_applied(self, number: int, patience_s: float) -> tuple[int, list[str]]:
        """How many chunks that purge has removed, and the nodes that have not confirmed it in that time."""
        try:
            return await self._purger.wait_until_applied(number, patience_s)
        except OUTAGES as error:
            raise outage_error(error) from None

    @exposed
    async def compact(self) -> bool:
        async with self._compacting:
            await asyncio.to_thread(erasure.compact, self._store.engine)
        return False

    @exposed
    def metrics(self) -> list[metrics.MetricFamily]:
        return metrics.collect("memplane_", {"process": self._name})

    async def _run(self) -> None:
        while True:
            self._woken.clear()
            await _guarded(self._start_what_is_due)
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_S):
                    await self._woken.wait()

    async def _start_what_is_due(self) -> bool:
        due = await asyncio.to_thread(find_due, self._store.engine, self._store.embedder.name, time.time())
        self._purger.note_latest(due.latest_purge)
        chores: dict[str, tuple[object, Chore]] = {
            "expiry": (due.expiry, partial(asyncio.to_thread, self._store.expire_due)),
            "embedding": (due.embedding, partial(asyncio.to_thread, self._store.embed_due)),
            "erasure": (due.erasure, partial(asyncio.to_thread, erasure.erase_due, self._store)),
            "session expiry": (due.session_expiry, partial(asyncio.to_thread, erasure.expire_sessions, self._store)),
            "compaction": (due.compaction, self.compact),
            "rebuild": (due.rebuild, self._rebuild_one),
            "warming": (self._warmer.cold or self._warmed_through < due.latest_purge, self._warm_one),
        }
        for name, (is_due, chore) in chores.items():
            if is_due and name not in self._running:
                self._running[name] = asyncio.create_task(self._do(name, chore))
        return False

    async def _do(self, name: str, chore: Chore) -> None:
        if await _guarded(chore):
            self.wake()
        del self._running[name]

    async def _rebuild_one(self) -> bool:
        rebuild = await asyncio.to_thread(summaries.take_rebuild, self._store)
        if rebuild is None:
            return False
        old = rebuild.summary
        try:
            summary = await self._summariser.summarise(old.tenant, old.subject, rebuild.sources)
            await asyncio.to_thread(summaries.finish_rebuild, self._store, rebuild, summary)
        except ApiError as refusal:
            if refusal.status in (404, 409):  # A source has changed meanwhile.
                await asyncio.to_thread(summaries.put_off, self._store, old, summaries.WAIT_FOR_SOURCES_S)
            elif refusal.status != 503:
                logger.warning("The summary %s stays stale: its model answered %s.", old.id, refusal.status)
                await asyncio.to_thread(summaries.put_off, self._store, old, None)
        return True

    async def _warm_one(self) -> bool:
        for purge, tags in await asyncio.to_thread(self._log.page, self._warmed_through):
            self._warmer.note_purge(tags, is_erasure=purge.scrubs)
            self._warmed_through = purge.number
        return await self._warmer.warm_one()


async def _guarded(chore: Chore) -> bool:
    try:
        return await chore()
    except (*OUTAGES, ApiError) as error:
        logger.warning("The upkeep of memory waits: %s", getattr(error, "message", type(error).__name__))
    except Exception:
        logger.exception("The upkeep of memory failed.")
    await asyncio.sleep(AFTER_FAILURE_S)
    return False
