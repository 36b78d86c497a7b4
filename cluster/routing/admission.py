"""Prompts wait here until a replica has room. Tenants take turns, and past a limit the newest are refused.

Before that, a conversation's turn may be held back while the others' contexts fill the caches. See `holds.py`.

Tenants take turns by prompt tokens, and a batch of prompts counts as one request. A request that names its replica
skips the queue.

A replica has a slot for each request that vLLM may run at once (`max_num_seqs`). Where there are several tenants, the
last SPARE_SHARE of the slots are kept for those that hold less than that share. So is the queue for a cache, once every
replica's waiting prompts would fill its own.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from prometheus_client import Gauge

from memplane.cluster.config.schema import Config
from memplane.cluster.routing.capacity import estimate_capacity
from memplane.cluster.routing.conversations import Conversations, LiveConversation, mark_tokens, marks_of
from memplane.cluster.routing.fair_queue import FairQueue
from memplane.cluster.routing.holds import Holds
from memplane.cluster.routing.router import QUEUED_S, Prompt, Route, Router
from memplane.wire.errors import ApiError

NO_REPLICA_DEADLINE_S = 120.0  # Long enough for a dead engine to be replaced.
RECHECK_S = 0.25  # Room also comes with time alone, as the prefill that is queued runs.
SHARED_QUEUED_S = 0.25  # Of prefill in an engine, where tenants do not take turns.
SPARE_SHARE = 1 / 8
BUSY_LOAD = 2
"""Requests for each replica. Past this, one is idle only because the router prefers the others."""

_HELD = Gauge("memplane_held_conversations", "Turns that are held back until the caches have room.", ["model"])


@dataclass(eq=False)
class _Turn:
    tenant: str
    prompt: Prompt
    conversation: LiveConversation | None
    outcome: asyncio.Future[Route | ApiError]
    queued_s: float = field(default_factory=time.monotonic)


class Admission:
    def __init__(self, router: Router, config: Config) -> None:
        self.num_waiting = 0
        """Those that are held too."""
        self._router = router
        self._config = config
        self._has_several_tenants = len(config.tenants) > 1
        self._admitted: dict[Route, _Turn] = {}
        self._num_admitted = Counter[str]()
        self._queue: FairQueue[_Turn] = FairQueue(config.http.max_queued)
        self._conversations = Conversations()
        self._holds = Holds(config.http.max_hold_s)
        self._held: dict[LiveConversation, _Turn] = {}  # Until they are admitted, since the queue does not count them.
        self._recheck: asyncio.TimerHandle | None = None

    @property
    def num_held(self) -> int:
        return len(self._holds)

    def export(self, model: str) -> None:
        """As a metric."""
        _HELD.labels(model).set_function(lambda: self.num_held)

    async def route(self, tenant: str, prompt: Prompt, request: Hashable | None) -> Route:
        """With no `request`, it is never held or refused for overload. Follow with `end`. Raises ApiError."""
        turn = _Turn(tenant, prompt, self._recognise(tenant, prompt), asyncio.get_running_loop().create_future())
        if not self._hold(turn, may_hold=request is not None):
            if not self._queue and self._has_room() and self._may_admit(tenant):
                return self._admit(turn)
            self._enqueue(turn, request)
        self.num_waiting += 1
        try:
            return await self._wait(turn)
        except BaseException:
            self._queue.remove(tenant, turn)
            if turn.outcome.done() and isinstance(route := turn.outcome.result(), Route):
                self.end(route)
            else:
                self._end_turn(turn, None)
            raise
        finally:
            self.num_waiting -= 1

    def note_reuse(self, route: Route, num_tokens: int) -> None:
        """At its first token: how much of its prompt was not computed."""
        turn = self._admitted.get(route)
        if turn and turn.conversation and turn.conversation.has_advanced:
            num_marks = num_tokens / mark_tokens(route.replica.heartbeat.info.cache.chunk_tokens)
            capacity = estimate_capacity(self._router, self._config)
            self._holds.note_reuse(turn.conversation, num_marks, capacity, time.monotonic())

    def end(self, route: Route) -> None:
        started_s = route.started_s
        self._router.end(route, time.monotonic())
        if turn := self._admitted.pop(route, None):
            self._num_admitted[turn.tenant] -= 1
            self._end_turn(turn, started_s)
        self.dispatch()

    def dispatch(self) -> None:
        """Call whenever a replica may have gained room."""
        if not self.num_waiting:
            return
        self._admit_queued()
        while conversation := self._release():
            self._enqueue(self._held[conversation], None)
            self._admit_queued()
        if self._recheck is None:
            delay_s = min(RECHECK_S, self._holds.next_deadline_s - time.monotonic())
            self._recheck = asyncio.get_running_loop().call_later(delay_s, self._dispatch_again)

    async def _wait(self, turn: _Turn) -> Route:
        self.dispatch()
        for unlucky in self._queue.shed():
            unlucky.outcome.set_result(self._overloaded())
        while not turn.outcome.done():
            await asyncio.wait([turn.outcome], timeout=NO_REPLICA_DEADLINE_S)
            if not turn.outcome.done() and not self._router.totals.num_replicas:
                raise ApiError(503, "No replica of this model is running. Retry, and see `memplane status`.")
        outcome = turn.outcome.result()
        if isinstance(outcome, ApiError):
            raise outcome
        return outcome

    def _recognise(self, tenant: str, prompt: Prompt) -> LiveConversation | None:
        replica = self._router.any_replica()
        if replica is None or not self._config.http.max_hold_s:
            return None
        info = replica.heartbeat.info
        marks = marks_of(prompt.keys(info), info.cache.chunk_tokens)
        return self._conversations.begin_turn(tenant, marks, prompt.num_tokens, time.monotonic())

    def _hold(self, turn: _Turn, *, may_hold: bool) -> bool:
        if turn.conversation is None:
            return False
        capacity = estimate_capacity(self._router, self._config)
        may_hold = may_hold and len(self._held) < self._config.http.max_queued
        is_held = self._holds.arrive(turn.conversation, capacity, time.monotonic(), may_hold=may_hold)
        if is_held:
            self._held[turn.conversation] = turn
        return is_held

    def _release(self) -> LiveConversation | None:
        if not self._holds:
            return None
        totals = self._router.totals
        is_idle = totals.num_idle > 0 and totals.load < BUSY_LOAD * totals.num_replicas and not self._queue
        return self._holds.release(estimate_capacity(self._router, self._config), time.monotonic(), is_idle=is_idle)

    def _end_turn(self, turn: _Turn, started_s: float | None) -> None:
        if turn.conversation:
            now_s = time.monotonic()
            self._held.pop(turn.conversation, None)
            self._holds.end(turn.conversation, now_s, None if started_s is None else now_s - started_s)
            self._conversations.end_turn(turn.conversation, now_s)

    def _enqueue(self, turn: _Turn, request: Hashable | None) -> None:
        turn.queued_s = time.monotonic()
        self._queue.push(turn.tenant, turn, turn.prompt.num_tokens + 1, request)

    def _admit_queued(self) -> None:
        while self._queue and self._has_room() and (turn := self._queue.pop(self._may_admit)):
            turn.outcome.set_result(self._admit(turn))

    def _has_room(self) -> bool:
        return self._router.has_room(time.monotonic(), SHARED_QUEUED_S if self._has_several_tenants else QUEUED_S)

    def _may_admit(self, tenant: str) -> bool:
        if not self._has_several_tenants:
            return True
        totals = self._router.totals
        num_spare = int(totals.num_slots * SPARE_SHARE)
        is_crowded = totals.load >= totals.num_slots - num_spare
        is_overbooked = totals.num_overbooked == totals.num_replicas
        return self._num_admitted[tenant] < num_spare or not (is_crowded or is_overbooked)

    def _admit(self, turn: _Turn) -> Route:
        route = self._router.assign(turn.prompt, time.monotonic())
        self._admitted[route] = turn
        self._num_admitted[turn.tenant] += 1
        if turn.conversation:
            self._held.pop(turn.conversation, None)
        return route

    def _dispatch_again(self) -> None:
        self._recheck = None
        self.dispatch()

    def _overloaded(self) -> ApiError:
        now_s = time.monotonic()
        replica = self._router.any_replica()
        wait_s = replica.wait_s(now_s) if replica else 10
        wait_s = max([wait_s, *(now_s - turn.queued_s for turn in self._queue.heads())])
        seconds = min(max(math.ceil(wait_s), 1), 60)
        return ApiError(429, f"Too many requests are waiting for this model. Retry in {seconds} s.", None, seconds)
