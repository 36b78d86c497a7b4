"""Keeps an ingress's view of what the shards hold, by following their journals."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from ray.actor import ActorHandle
from ray.exceptions import RayError

from memplane.actors.peers import find_shard
from memplane.kvpool.events.view import View
from memplane.kvpool.index.keys import Key
from memplane.kvpool.messages import Pin, Speeds

SILENCE_S = 5.0  # A shard answers every 2 s, events or none.
RETRY_S = 0.5
COUNT_S = 2.0


class ShardWatch:
    def __init__(self) -> None:
        self.view = View()
        self.speeds: dict[str, Speeds] = {}
        self._shards: dict[str, ActorHandle] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}

    def follow(self, node: str) -> None:
        """Until its shard is gone. Call again for as long as the node has a replica."""
        if node not in self._followers:
            self._followers[node] = asyncio.create_task(self._follow(node))

    def note_tool_call(self, node: str, ticket: str) -> None:
        if shard := self._shards.get(node):
            shard.note_tool_call.remote(ticket)

    def has_slow_tiers(self) -> bool:
        return len(self.speeds) > 1 or any(speeds.disks for speeds in self.speeds.values())

    async def prefetch(
        self, node: str, guesses: Sequence[tuple[Sequence[Key], Sequence[str]]], budget_bytes: int
    ) -> None:
        if shard := self._shards.get(node):
            with suppress(RayError, TimeoutError):
                await asyncio.wait_for(shard.prefetch.remote(guesses, budget_bytes), SILENCE_S)

    async def count(self, node: str, chains: Sequence[Sequence[Key]]) -> list[int]:
        """How many chunks of each that node holds."""
        if shard := self._shards.get(node):
            with suppress(RayError, TimeoutError):
                return await asyncio.wait_for(shard.count.remote(chains), COUNT_S)
        return [0] * len(chains)

    async def pin(self, node: str, pin: Pin) -> int | str | None:
        """How many chunks are pinned, or why none is. None if the shard does not answer."""
        if shard := self._shards.get(node):
            with suppress(RayError, TimeoutError):
                return await asyncio.wait_for(shard.pin.remote(pin), SILENCE_S)
        return None

    async def release(self, name: str, but_on: str | None = None) -> None:
        """A shard that is silent gets it when it wakes."""
        replies = [shard.hold.remote(name, [], 0) for node, shard in self._shards.items() if node != but_on]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*replies, return_exceptions=True), COUNT_S)

    async def _follow(self, node: str) -> None:
        try:
            with suppress(RayError, ValueError):
                shard = self._shards[node] = await asyncio.to_thread(find_shard, node)
                while True:
                    reply = asyncio.ensure_future(shard.events.remote(*self.view.position(node)))
                    if not (await asyncio.wait([reply], timeout=SILENCE_S))[0]:
                        self.view.forget(node)
                    events, self.speeds[node] = await reply
                    self.view.apply(node, events)
        finally:
            self.view.forget(node)
            self.speeds.pop(node, None)
            self._shards.pop(node, None)
            await asyncio.sleep(RETRY_S)
            del self._followers[node]
