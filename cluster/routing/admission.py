"""Prompts wait here until a replica has room. Tenants take turns, and past a limit the newest are refused."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from memplane.cluster.config.schema import Config
from memplane.cluster.routing.fair_queue import FairQueue
from memplane.cluster.routing.router import QUEUED_S, Prompt, Route, Router
from memplane.wire.errors import ApiError

NO_REPLICA_DEADLINE_S = 120.0  # Long enough for a dead engine to be replaced.
RECHECK_S = 0.25  # Room also comes with time alone, as the prefill that is queued runs.
SHARED_QUEUED_S = 0.25  # Of prefill in an engine, where tenants do not take turns.
SPARE_SHARE = 1 / 8
"""Of the seats. Only a tenant that holds fewer than that may take them, or queue for a cache that is overbooked."""


@dataclass(eq=False)
class _Waiting:
    tenant: str
    prompt: Prompt
    outcome: asyncio.Future[Route | ApiError]
    since_s: float = field(default_factory=time.monotonic)


class Admission:
    def __init__(self, router: Router, config: Config) -> None:
        self.num_waiting = 0
        self._router = router
        self._has_several_tenants = len(config.tenants) > 1
        self._tenants: dict[Route, str] = {}
        self._num_seated = Counter[str]()
        self._queue: FairQueue[_Waiting] = FairQueue(config.http.max_queued)
        self._recheck: asyncio.TimerHandle | None = None

    async def route(self, tenant: str, prompt: Prompt, request: Hashable | None) -> Route:
        """A prompt of no `request` is never refused for overload. Follow with `end`. Raises ApiError."""
        if not self.num_waiting and self._has_room() and self._may_sit(tenant):
            return self._seat(tenant, prompt)
        waiting = _Waiting(tenant, prompt, asyncio.get_running_loop().create_future())
        self._queue.push(tenant, waiting, prompt.num_tokens + 1, request)
        self.num_waiting += 1
        try:
            self.dispatch()
            for unlucky in self._queue.shed():
                unlucky.outcome.set_result(self._overloaded())
            while not waiting.outcome.done():
                await asyncio.wait([waiting.outcome], timeout=NO_REPLICA_DEADLINE_S)
                if not waiting.outcome.done() and not self._router.answering():
                    raise ApiError(503, "No replica of this model is running. Retry, and see `memplane status`.")
        except asyncio.CancelledError:
            if waiting.outcome.done() and isinstance(route := waiting.outcome.result(), Route):
                self.end(route)
            raise
        finally:
            self.num_waiting -= 1
            self._queue.remove(tenant, waiting)
        outcome = waiting.outcome.result()
        if isinstance(outcome, ApiError):
            raise outcome
        return outcome

    def end(self, route: Route) -> None:
        self._router.end(route, time.monotonic())
        if (tenant := self._tenants.pop(route, None)) is not None:
            self._num_seated[tenant] -= 1
        self.dispatch()

    def dispatch(self) -> None:
        """Call whenever a replica may have gained room."""
        if not self.num_waiting:
            return
        while self._has_room() and (waiting := self._queue.pop(self._may_sit)):
            waiting.outcome.set_result(self._seat(waiting.tenant, waiting.prompt))
        if self._recheck is None:
            self._recheck = asyncio.get_running_loop().call_later(RECHECK_S, self._dispatch_again)

    def _has_room(self) -> bool:
        return self._router.has_room(time.monotonic(), SHARED_QUEUED_S if self._has_several_tenants else QUEUED_S)

    def _may_sit(self, tenant: str) -> bool:
        if not self._has_several_tenants:
            return True
        replicas = self._router.answering()
        num_seats = sum(each.heartbeat.info.seats for each in replicas)
        num_spare = int(num_seats * SPARE_SHARE)
        is_crowded = sum(each.load for each in replicas) >= num_seats - num_spare
        return self._num_seated[tenant] < num_spare or not (is_crowded or all(each.turnovers for each in replicas))

    def _seat(self, tenant: str, prompt: Prompt) -> Route:
        route = self._router.assign(prompt, time.monotonic())
        self._tenants[route] = tenant
        self._num_seated[tenant] += 1
        return route

    def _dispatch_again(self) -> None:
        self._recheck = None
        self.dispatch()

    def _overloaded(self) -> ApiError:
        now_s = time.monotonic()
        wait_s = min((replica.wait_s(now_s) for replica in self._router.answering()), default=10)
        wait_s = max([wait_s, *(now_s - waiting.since_s for waiting in self._queue.heads())])
        seconds = min(max(math.ceil(wait_s), 1), 60)
        return ApiError(429, f"Too many requests are waiting for this model. Retry in {seconds} s.", None, seconds)
