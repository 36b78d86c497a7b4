"""Keeps a router's list of replicas: those that Serve runs, with what each says of itself, and which are silent.

Ray takes a minute to give up on a node that is cut off, and never gives up on a frozen process.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from memplane.cluster.routing.router import Router
from memplane.cluster.routing.serve_handle import Deployment
from memplane.cluster.routing.shard_watch import ShardWatch

logger = logging.getLogger(__name__)
TICK_S = 0.25
BUSY_HEARTBEAT_S, IDLE_HEARTBEAT_S = 1.0, 4.0
# Silence, after which a replica gets no more requests; loses those that have not begun; and loses them for good.
AVOID_S, RETRY_S, GIVE_UP_S = 2.0, 5.0, 30.0
ACTIVE_S = 10.0


def shared_heartbeat_s(num_replicas: int) -> float:
    """How often a busy ingress asks each replica what the other ingresses have sent it."""
    return TICK_S * (1 + num_replicas // 16)


@dataclass
class _Asking:
    heartbeat: asyncio.Task[None] | None = None
    waited_s: float = 0.0
    """Since the last heartbeat was sent or answered. Counted in ticks, so that our own stalls blame no one."""


class Fleet:
    def __init__(
        self, deployment: Deployment, router: Router, shards: ShardWatch, ingress: str, *, is_shared: bool
    ) -> None:
        """`is_shared`: other ingresses send these replicas requests too."""
        self._deployment, self._router, self._shards = deployment, router, shards
        self._ingress, self._is_shared = ingress, is_shared
        self._asking: dict[str, _Asking] = {}
        self._waiters: dict[str, dict[asyncio.Timeout, bool]] = defaultdict(dict)
        self._active_s = 0.0
        self.lets_serve: Callable[[str, str], bool] = lambda replica, node: True
        """Asked of a replica that answers again after a silence."""

    async def run(self, on_tick: Callable[[], None]) -> None:
        while True:
            try:
                self._tick()
                on_tick()
            except Exception:
                logger.exception("The ingress failed to tend its replicas.")
            await asyncio.sleep(TICK_S)

    @asynccontextmanager
    async def unless_silent(self, replica: str, *, can_move: bool) -> AsyncIterator[None]:
        """Raises TimeoutError in the block when it is time to try elsewhere, or to give up."""
        self._active_s = time.monotonic()
        async with asyncio.timeout(None) as timeout:
            self._waiters[replica][timeout] = can_move
            try:
                yield
            finally:
                self._waiters[replica].pop(timeout, None)

    def _tick(self) -> None:
        running = self._deployment.replicas
        for name in self._asking.keys() - running:
            self._router.remove(name)
            # A replica that drains still serves what it has. One that was silent is dead.
            if self._waiters.get(name) and self._asking[name].heartbeat and self._asking[name].waited_s > AVOID_S:
                self._interrupt(name, everyone=True)
            del self._asking[name]
        for name in [name for name, waiters in self._waiters.items() if not waiters]:
            del self._waiters[name]
        for name in running:
            asking = self._asking.setdefault(name, _Asking(waited_s=IDLE_HEARTBEAT_S))
            asking.waited_s += TICK_S
            if replica := self._router.replicas.get(name):
                self._shards.follow(replica.heartbeat.info.node)
                if asking.heartbeat and asking.waited_s > AVOID_S:
                    replica.is_answering = False
            if asking.heartbeat is None and asking.waited_s >= self._period_s(name):
                asking.heartbeat, asking.waited_s = asyncio.create_task(self._ask(name, asking)), 0.0
            elif asking.heartbeat and asking.waited_s > RETRY_S:
                self._interrupt(name, everyone=asking.waited_s > GIVE_UP_S)

    def _period_s(self, name: str) -> float:
        if self._is_shared and time.monotonic() - self._active_s < ACTIVE_S:
            return shared_heartbeat_s(len(self._asking))
        replica = self._router.replicas.get(name)
        return IDLE_HEARTBEAT_S if replica and replica.is_answering and not replica.num_running else BUSY_HEARTBEAT_S

    async def _ask(self, name: str, asking: _Asking) -> None:
        try:
            heartbeat = await self._deployment.call(name, "heartbeat", self._ingress)
            if self._asking.get(name) is asking:
                was_away = name in self._router.replicas and not self._router.replicas[name].is_answering
                self._router.update(name, heartbeat, time.monotonic())
                self._router.replicas[name].is_answering = not was_away or self.lets_serve(name, heartbeat.info.node)
        except (RayError, RayServeException):
            if replica := self._router.replicas.get(name):
                replica.is_answering = False
        finally:
            asking.heartbeat, asking.waited_s = None, 0.0

    def _interrupt(self, name: str, *, everyone: bool) -> None:
        for timeout, can_move in list(self._waiters[name].items()):
            if everyone or (can_move and self._router.answering()):
                del self._waiters[name][timeout]
                timeout.reschedule(0)
