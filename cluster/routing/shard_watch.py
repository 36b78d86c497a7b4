"""Keeps an ingress's view of what the shards hold, by following their journals."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from ray.actor import ActorHandle
from ray.exceptions import RayError

from memplane.actors.peers import find_shard
from memplane.kvpool.keys import Key
from memplane.kvpool.messages import Speeds
from memplane.kvpool.view import View

SILENCE_S = 5.0  # A shard answers every 2 s, news or none.
RETRY_S = 0.5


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

    async def _follow(self, node: str) -> None:
        try:
            with suppress(RayError, ValueError):
                shard = self._shards[node] = await asyncio.to_thread(find_shard, node)
                while True:
                    reply = asyncio.ensure_future(shard.news.remote(*self.view.position(node)))
                    if not (await asyncio.wait([reply], timeout=SILENCE_S))[0]:
                        self.view.forget(node)
                    news, self.speeds[node] = await reply
                    self.view.apply(node, news)
        finally:
            self.view.forget(node)
            self.speeds.pop(node, None)
            self._shards.pop(node, None)
            await asyncio.sleep(RETRY_S)
            del self._followers[node]
