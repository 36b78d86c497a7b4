"""The shards as an ingress finds them. It goes on while Ray's head, which has their list, is away."""

import asyncio
from collections.abc import Sequence

from memplane.kvpool.client import Shards
from memplane.kvpool.directory import ShardDirectory
from memplane.wire.members import Members

LISTING_S = 1.0


class HeadlessShards(Shards):
    """Not for purges, which must reach a shard whose replicas have left, too."""

    def __init__(self, directory: ShardDirectory, replicas: Sequence[Members]) -> None:
        super().__init__(directory)
        self._replicas = replicas
        self._listing: asyncio.Task[list[str] | None] | None = None

    async def nodes(self) -> list[str]:
        """Without the head, those that have a replica."""
        if self._listing is None or self._listing.done():  # Ray's call holds its thread until the head is back.
            self._listing = asyncio.create_task(self._list())
        listing = self._listing
        await asyncio.wait([listing], timeout=LISTING_S)
        listed = listing.result() if listing.done() else None
        if listed is not None:
            return listed
        return sorted({member.node for members in self._replicas for member in members.running.values()})

    async def _list(self) -> list[str] | None:
        try:
            return await super().nodes()
        except ConnectionError:
            return None
