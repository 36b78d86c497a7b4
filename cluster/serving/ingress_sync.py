"""What the ingresses tell each other, off every request's path: copies of records, erasures, and tokens spent.

A record is copied to two others. Erasures and tokens go to all. One that is alone or at rest does nothing here.
"""

import asyncio
import contextvars
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from memplane.cluster.serving.internal import IngressService, Update
from memplane.cluster.serving.recent_requests import (
    MAX_ERASURES,
    NUM_COPIES,
    Entry,
    Erased,
    Position,
    RecentRequests,
    RequestQuery,
    latest_of_each,
)
from memplane.cluster.serving.token_rates import TokenRates, TokensSpent, add_spent
from memplane.memory.access import Viewer
from memplane.wire.connection import Connection
from memplane.wire.errors import ApiError
from memplane.wire.members import Members

logger = logging.getLogger(__name__)
T = TypeVar("T")
BATCH_S = 0.02  # The least time between two updates to one ingress.
SPENDING_S = 1.0
SILENT_S = 1.0
RETRY_S = 1.0
ERASE_S = 5.0
ENTRIES_PER_UPDATE = 1000
MAX_UNSENT_ENTRIES = 200_000


class _Link:
    """What has yet to reach one other ingress."""

    def __init__(self) -> None:
        self.entries: deque[Entry] = deque(maxlen=MAX_UNSENT_ENTRIES)
        self.erased: list[Erased] = []
        self.spending: dict[str, TokensSpent] = {}
        self.is_due = asyncio.Event()
        self.is_connected = False
        self.asked_s: float | None = None
        """Since when an update has been on its way."""

    @property
    def is_answering(self) -> bool:
        return self.is_connected and (self.asked_s is None or time.monotonic() - self.asked_s < SILENT_S)

    @property
    def is_busy(self) -> bool:
        return self.is_due.is_set() or self.asked_s is not None


class IngressSync:
    def __init__(self, name: str, ingresses: Members, recent: RecentRequests, rates: TokenRates) -> None:
        """Call on the event loop."""
        self._name = name
        self._node: str | None = None
        self._ingresses = ingresses
        self._recent = recent
        self._rates = rates
        self._links: dict[str, _Link] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._keepers: list[str] = []
        """Of this ingress's copies."""
        self._spending_timer: asyncio.TimerHandle | None = None
        rates.on_spending = self._on_spending
        ingresses.listeners.append(self._on_members)
        self._on_members()

    @property
    def started_s(self) -> float:
        return self._recent.started_s

    def add(self, entry: Entry) -> None:
        """Of a request that this ingress has served."""
        if not self._recent.add_own(entry) or not self._links:
            return
        self._copy([entry], self._keepers)
        if len(self._keepers) < min(NUM_COPIES, len(self._links)) or self._has_silent_keeper():
            self._choose_keepers()

    def take(self, update: Update) -> None:
        self._erase(update.erased)
        for entry in update.entries:
            self._recent.add_copy(entry)
        self._rates.hear(update.spending, update.paid_by_s)

    async def find(self, viewer: Viewer, request_id: str) -> Entry | None:
        """Raises ApiError if it may be where nothing answers."""
        found, num_silent = await self._ask_others(lambda each: each.call(IngressService.find, viewer, request_id))
        found += self._recent.find(viewer, request_id)
        if not found and num_silent > NUM_COPIES:
            raise ApiError(503, f"{num_silent} ingresses are not answering, and the others lack that request. Retry.")
        return next(iter(latest_of_each(found)), None)

    async def page(self, viewer: Viewer, before: Position | None, limit: int, query: RequestQuery) -> list[Entry]:
        found, _ = await self._ask_others(lambda each: each.call(IngressService.page, viewer, before, limit, query))
        return query.first(latest_of_each(found + self._recent.page(viewer, before, limit, query)), limit)

    async def forget(self, tenant: str, subject: str) -> None:
        """Returns once the ingresses that answer have. Any other is told by each of those, when it answers again."""
        erased = self._recent.erasure(tenant, subject, time.time())
        self._erase([erased])
        await self._ask(lambda each: each.call(IngressService.take, Update([erased], [], {}, {})), self._links, ERASE_S)

    async def hand_over(self, patience_s: float) -> None:
        """Before this ingress ends."""
        self._choose_keepers()
        self._tell_spending()
        deadline_s = time.monotonic() + patience_s
        while any(link.is_busy and link.is_answering for link in self._links.values()):
            if time.monotonic() > deadline_s:
                return
            await asyncio.sleep(BATCH_S)

    def close(self) -> None:
        self._ingresses.listeners.remove(self._on_members)
        for name in list(self._links):
            self._drop(name)
        self._keepers = []

    async def _ask_others(self, ask: Callable[[Connection], Awaitable[list[Entry]]]) -> tuple[list[Entry], int]:
        """With how many were silent."""
        names = [name for name, link in self._links.items() if link.is_answering or link.asked_s is None]
        num_others = len(self._links)
        answers = await self._ask(ask, names, SILENT_S)
        entries = [entry for answer in answers for entry in answer if not self._recent.is_erased(entry)]
        return entries, num_others - len(answers)

    async def _ask(self, ask: Callable[[Connection], Awaitable[T]], names: Iterable[str], deadline_s: float) -> list[T]:
        answers = []

        async def ask_one(name: str) -> None:
            with suppress(ConnectionError, TimeoutError, ApiError):
                async with asyncio.timeout(deadline_s):
                    answers.append(await ask(await self._ingresses.connection(name)))

        await asyncio.gather(*map(ask_one, names))
        return answers

    def _erase(self, erasures: list[Erased]) -> None:
        if new := self._recent.erase(erasures):
            for link in self._links.values():
                link.entries = deque(filter(self._is_kept, link.entries), MAX_UNSENT_ENTRIES)
                link.erased = (link.erased + new)[-MAX_ERASURES:]
                link.is_due.set()

    def _is_kept(self, entry: Entry) -> bool:
        return not self._recent.is_erased(entry)

    def _on_members(self) -> None:
        others = self._ingresses.running.keys() - {self._name}
        gone = self._links.keys() - others
        for name in gone:
            self._drop(name)
        for name in others - self._links.keys():
            self._links[name] = _Link()
            self._tasks[name] = asyncio.create_task(self._follow(name), context=contextvars.Context())
        if gone:  # What has lost a holder gets another, so records outlast the replacement of every ingress.
            self._keepers = [name for name in self._keepers if name not in gone]
            self._copy(self._recent.orphans(self._ingresses.running), self._keepers)
        self._choose_keepers()

    def _drop(self, name: str) -> None:
        self._tasks.pop(name).cancel()
        del self._links[name]

    def _has_silent_keeper(self) -> bool:
        return not all(self._links[name].is_answering for name in self._keepers)

    def _choose_keepers(self) -> None:
        """The next that answer, in the ring of names. Those on other nodes come first."""
        running = self._ingresses.running
        if self._name in running:
            self._node = running[self._name].node
        answering = [name for name, link in self._links.items() if link.is_answering]
        answering.sort(key=lambda name: (running[name].node == self._node, name < self._name, name))
        chosen = answering[:NUM_COPIES]
        if new := [name for name in chosen if name not in self._keepers]:
            for name in new:
                self._links[name].entries.clear()
            self._copy(self._recent.orphans(running) + self._recent.own(), new)
        self._keepers = chosen

    def _copy(self, entries: list[Entry], keepers: list[str]) -> None:
        for name in keepers if entries else ():
            self._links[name].entries += entries
            self._links[name].is_due.set()

    def _on_spending(self, is_urgent: bool) -> None:
        if not self._links:
            self._rates.take_untold()
        elif is_urgent:
            self._tell_spending()
        elif not self._spending_timer:
            loop = asyncio.get_running_loop()
            self._spending_timer = loop.call_later(SPENDING_S, self._tell_spending, context=contextvars.Context())

    def _tell_spending(self) -> None:
        if self._spending_timer:
            self._spending_timer.cancel()
            self._spending_timer = None
        for tenant, spent in self._rates.take_untold().items():
            for link in self._links.values():
                add_spent(link.spending, tenant, spent)
                link.is_due.set()

    async def _follow(self, name: str) -> None:
        link = self._links[name]
        while True:
            try:
                await self._keep_telling(link, await self._ingresses.connection(name))
            except (ConnectionError, ApiError):
                pass
            except Exception:
                logger.exception("The ingress failed to update another.")
            link.is_connected = False
            link.asked_s = None
            self._choose_keepers()
            await asyncio.sleep(RETRY_S)

    async def _keep_telling(self, link: _Link, connection: Connection) -> None:
        """A call to a frozen ingress waits, and is the first that it hears when it wakes."""
        connection.closed.add_done_callback(lambda _: link.is_due.set())
        self._tell_spending()
        link.erased = self._recent.erasures()
        paid_by_s = dict(self._rates.paid_by_s)  # For one that is new, or has missed an update.
        link.is_connected = True
        self._choose_keepers()
        while True:
            entries = [link.entries.popleft() for _ in range(min(len(link.entries), ENTRIES_PER_UPDATE))]
            update = Update(link.erased, entries, link.spending, paid_by_s)
            link.erased = []
            link.spending = {}
            paid_by_s = {}
            if not link.entries:
                link.is_due.clear()
            link.asked_s = time.monotonic()
            started_s = await connection.call(IngressService.take, update)
            self._recent.started_s = min(self._recent.started_s, started_s)
            was_silent = not link.is_answering
            link.asked_s = None
            if was_silent:
                self._choose_keepers()
            await asyncio.sleep(BATCH_S)
            await link.is_due.wait()
