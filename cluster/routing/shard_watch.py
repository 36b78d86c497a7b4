"""Keeps an ingress's view of what the shards hold, by following their events, and carries its calls to them."""

import asyncio
import contextvars
import time
from collections.abc import Sequence
from contextlib import suppress

from memplane.kvpool.client import Shards
from memplane.kvpool.events.view import PrefixIndex
from memplane.kvpool.index.keys import Key
from memplane.kvpool.messages import Pin, ReadSpeeds
from memplane.kvpool.server import EVENTS_PERIOD_S, ShardServer
from memplane.wire.connection import Connection
from memplane.wire.errors import ApiError

SILENCE_S = 5.0  # A shard answers every 2 s, with events or none.
GIVE_UP_S = 30.0
RETRY_S = 0.5
WANTED_S = 15.0  # Longer than any pause between a replica's heartbeats.
COUNT_S = 2.0
MAX_ANSWERS_PER_S = 200  # From all shards together. In a large fleet, each answer carries more.


def events_period_s(num_nodes: int) -> float:
    """How often a busy shard is heard from."""
    return max(EVENTS_PERIOD_S, num_nodes / MAX_ANSWERS_PER_S)


class ShardWatch:
    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self.view = PrefixIndex()
        self.speeds: dict[str, ReadSpeeds] = {}
        self._connections: dict[str, Connection] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._wanted_s: dict[str, float] = {}

    def follow(self, node: str) -> None:
        """Until its shard is gone. Call again for as long as the node has a replica."""
        self._wanted_s[node] = time.monotonic()
        if node not in self._followers:
            self._followers[node] = asyncio.create_task(self._follow(node), context=contextvars.Context())

    def note_tool_call(self, node: str, prompt_id: str) -> None:
        if shard := self._connections.get(node):
            shard.notify(ShardServer.note_tool_call, prompt_id)

    def has_slow_tiers(self) -> bool:
        return len(self.speeds) > 1 or any(speeds.disks for speeds in self.speeds.values())

    async def prefetch(
        self, node: str, guesses: Sequence[tuple[Sequence[Key], Sequence[str]]], budget_bytes: int
    ) -> None:
        if shard := self._connections.get(node):
            with suppress(ConnectionError, TimeoutError):
                await asyncio.wait_for(shard.call(ShardServer.prefetch, guesses, budget_bytes), SILENCE_S)

    async def count(self, node: str, chains: Sequence[Sequence[Key]]) -> list[int]:
        """How many chunks of each that node holds."""
        if shard := self._connections.get(node):
            with suppress(ConnectionError, TimeoutError):
                return await asyncio.wait_for(shard.call(ShardServer.count, chains), COUNT_S)
        return [0] * len(chains)

    async def pin(self, node: str, pin: Pin) -> int:
        """How many chunks are pinned: none if the shard does not answer. Raises ApiError if it refuses."""
        if shard := self._connections.get(node):
            with suppress(ConnectionError, TimeoutError):
                return await asyncio.wait_for(shard.call(ShardServer.pin, pin), SILENCE_S)
        return 0

    async def unpin(self, name: str, but_on: str | None = None) -> None:
        """A shard that is silent gets it when it wakes."""
        calls = [shard.call(ShardServer.unpin, name) for node, shard in self._connections.items() if node != but_on]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), COUNT_S)

    async def _follow(self, node: str) -> None:
        while time.monotonic() - self._wanted_s[node] < WANTED_S:
            with suppress(ConnectionError, ApiError):
                self._connections[node] = await self.shards.connection(node)
                while True:
                    await self._take_events(node, self._connections[node])
                    await asyncio.sleep(events_period_s(len(self._followers)) - EVENTS_PERIOD_S)
            self.view.forget(node)
            self.speeds.pop(node, None)
            self._connections.pop(node, None)
            await asyncio.sleep(RETRY_S)
        del self._followers[node], self._wanted_s[node]

    async def _take_events(self, node: str, shard: Connection) -> None:
        reply = asyncio.create_task(shard.call(ShardServer.events, *self.view.position(node)))
        if not (await asyncio.wait([reply], timeout=SILENCE_S))[0]:
            self.view.forget(node)
            if not (await asyncio.wait([reply], timeout=GIVE_UP_S))[0]:
                shard.close()
        events, self.speeds[node] = await reply
        self.view.apply(node, events)
