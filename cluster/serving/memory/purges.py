"""What an ingress asks about purges: whether one has gone through, and whether a replica has missed any."""

import asyncio
from contextlib import suppress

import sqlalchemy as sql

from memplane.cluster.peers import Peers
from memplane.cluster.upkeep.service import Upkeep
from memplane.engine.channel.messages import Heartbeat
from memplane.kvpool.server import ShardServer
from memplane.memory.purge_log import PurgeLog
from memplane.storage.database import OUTAGES
from memplane.wire.errors import ApiError

RECEIPT_S = 5.0  # After this, a node that has not answered is reported as pending.
ASK_S = 2.0


class PurgeStatus:
    def __init__(self, engine: sql.Engine, peers: Peers) -> None:
        self.log = PurgeLog(engine)
        self._peers = peers
        self._latest = 0

    async def wait_until_applied(self, number: int, patience_s: float = RECEIPT_S) -> tuple[int, list[str]]:
        """How many chunks that purge has removed, and the nodes that have not confirmed it."""
        self._latest = max(self._latest, number)
        with suppress(ConnectionError, TimeoutError, ApiError):
            async with asyncio.timeout(patience_s + RECEIPT_S):
                upkeep = await self._peers.upkeep.any_connection(RECEIPT_S)
                return await upkeep.call(Upkeep.wait_until_applied, number, patience_s)
        nodes = {member.node for members in self._peers.replicas for member in members.running.values()}
        return 0, sorted(nodes | await asyncio.to_thread(self.log.nodes_behind, number)) or ["upkeep"]

    async def is_caught_up(self, heartbeat: Heartbeat) -> bool:
        """For a replica that comes back. A shard that is down holds nobody up: it purges before it opens its disks."""
        with suppress(TimeoutError, *OUTAGES):
            latest = await asyncio.wait_for(asyncio.to_thread(self.log.latest), ASK_S)
            self._latest = max(self._latest, latest)
        if heartbeat.purged_through < self._latest:
            return False
        with suppress(ConnectionError, TimeoutError, ApiError):
            async with asyncio.timeout(ASK_S):
                shard = await self._peers.shards.connection(heartbeat.info.node)
                return (await shard.call(ShardServer.purged)).applied >= self._latest
        return True
