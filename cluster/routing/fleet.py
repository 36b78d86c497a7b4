"""Keeps a channel open to each replica of a model, and tells the router what they say and which are silent.

A node that is cut off closes no socket, and nor does a frozen process. So silence is what counts.
"""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from memplane.cluster.routing.router import Router
from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.engine.channel.messages import Heartbeat
from memplane.engine.channel.server import ReplicaService
from memplane.wire.members import Members

if TYPE_CHECKING:
    from memplane.engine.channel.client import ReplicaChannel

logger = logging.getLogger(__name__)
TICK_S = 0.25
BUSY_HEARTBEAT_S = 1.0
IDLE_HEARTBEAT_S = 4.0
ACTIVE_S = 10.0
AVOID_S = 2.0  # After this much silence, a replica gets no more requests;
RETRY_S = 3.0  # it loses those that can go on elsewhere;
GIVE_UP_S = 30.0  # and it loses the rest.


def shared_heartbeat_s(num_replicas: int) -> float:
    """How often a busy ingress asks each replica what the other ingresses have sent it."""
    return min(TICK_S * (1 + num_replicas // 16), IDLE_HEARTBEAT_S)


class Fleet:
    def __init__(
        self,
        members: Members,
        router: Router,
        shards: ShardWatch,
        new_channel: Callable[[], "ReplicaChannel"],
        is_caught_up: Callable[[Heartbeat], Awaitable[bool]],
        *,
        is_shared: bool,
    ) -> None:
        """`is_caught_up` is asked of a replica that answers again after a silence. `is_shared`: by other ingresses."""
        self.count_queued: Callable[[], int] = int
        self.on_heartbeat: Callable[[], object] = int
        self.has_other_replicas: Callable[[], object] = router.answering
        """A silent replica keeps its requests while they have nowhere else to go."""
        self._members = members
        self._router = router
        self._shards = shards
        self._new_channel = new_channel
        self._is_caught_up = is_caught_up
        self._is_shared = is_shared
        self._channels: dict[str, ReplicaChannel] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._pauses: dict[str, asyncio.Timeout] = {}  # Until each replica's next heartbeat.
        self._active_until_s = 0.0
        members.listeners.append(self._on_members)
        self._on_members()

    def channel(self, replica: str) -> "ReplicaChannel":
        """For a request. From now on, that replica is watched closely. Raises ConnectionError."""
        now_s = time.monotonic()
        if self._is_shared and now_s >= self._active_until_s:
            for name in self._pauses:
                self._ask_within(name, shared_heartbeat_s(len(self._followers)))
        self._active_until_s = now_s + ACTIVE_S
        self._ask_within(replica, BUSY_HEARTBEAT_S)
        if replica not in self._channels:
            raise ConnectionError("the replica is lost")
        return self._channels[replica]

    def avoid(self, name: str) -> None:
        """Until its next heartbeat."""
        self._router.avoid(name)

    def _on_members(self) -> None:
        for name in self._router.replicas.keys() - self._members.running.keys():
            self._router.remove(name)
        for name in self._members.running.keys() - self._followers.keys():
            self._followers[name] = asyncio.create_task(self._follow(name), context=contextvars.Context())

    async def _follow(self, name: str) -> None:
        while member := self._members.running.get(name):
            try:
                channel = self._new_channel()
                await channel.open(member.address, self._members.secret)
                self._channels[name] = channel
                await self._keep_asking(name, channel)
            except ConnectionError:
                pass
            except Exception:
                logger.exception("The ingress failed to follow a replica.")
            finally:
                self.avoid(name)
                if name in self._channels:
                    self._channels.pop(name).connection.close()
            await asyncio.sleep(TICK_S)
        del self._followers[name]

    async def _keep_asking(self, name: str, channel: "ReplicaChannel") -> None:
        """A replica that is leaving still serves what it has."""
        while name in self._members.running or not channel.is_idle:
            heartbeat = await self._ask(name, channel)
            known = self._router.replicas.get(name)
            is_fit = known is None or known.is_answering or await self._is_caught_up(heartbeat)
            if name in self._members.running:
                self._router.update(name, heartbeat, time.monotonic())
                if not is_fit:
                    self.avoid(name)
                self._shards.follow(heartbeat.info.node)
                self.on_heartbeat()
            await self._pause(name, channel)

    async def _pause(self, name: str, channel: "ReplicaChannel") -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._period_s(name)) as pause:
                self._pauses[name] = pause
                await asyncio.wait([channel.connection.closed])
        del self._pauses[name]

    def _ask_within(self, name: str, delay_s: float) -> None:
        due_s = asyncio.get_running_loop().time() + delay_s
        pause = self._pauses.get(name)
        if pause and (pause.when() or 0) > due_s:
            pause.reschedule(due_s)

    async def _ask(self, name: str, channel: "ReplicaChannel") -> Heartbeat:
        loop = asyncio.get_running_loop()
        tick: asyncio.TimerHandle

        def note_silence(silent_s: float) -> None:
            """It is counted in ticks, so that our own stalls blame no one."""
            nonlocal tick
            tick = loop.call_later(TICK_S, note_silence, silent_s + TICK_S)
            if silent_s >= AVOID_S:
                self.avoid(name)
            if silent_s >= RETRY_S and self.has_other_replicas():
                channel.give_up(only_movable=True)
            if silent_s >= (GIVE_UP_S if name in self._members.running else RETRY_S):
                channel.connection.close()

        num_queued = self.count_queued() / max(len(self._members.running), 1)
        tick = loop.call_later(TICK_S, note_silence, TICK_S)
        try:
            return await channel.connection.call(ReplicaService.heartbeat, num_queued)
        finally:
            tick.cancel()

    def _period_s(self, name: str) -> float:
        replica = self._router.replicas.get(name)
        is_idle = replica and replica.is_answering and not replica.num_running
        period_s = IDLE_HEARTBEAT_S if is_idle else BUSY_HEARTBEAT_S
        if self._is_shared and time.monotonic() < self._active_until_s:
            return min(period_s, shared_heartbeat_s(len(self._followers)))
        return period_s
