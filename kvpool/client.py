"""Reaches the shard of any node from an event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from memplane.kvpool.directory import ShardDirectory
from memplane.kvpool.server import ShardServer
from memplane.wire.client import connect
from memplane.wire.connection import Connection

SILENCE_S = 30.0
PROBE_PERIOD_S = 1.0
_finders = ThreadPoolExecutor(64, "memplane-find")  # Nodes that are away must not hold up the loop's own threads.


class Shards:
    def __init__(self, directory: ShardDirectory) -> None:
        self._directory = directory
        self._connections: dict[str, Connection] = {}
        self._connecting: dict[str, asyncio.Task[Connection | ConnectionError]] = {}

    async def nodes(self) -> list[str]:
        """Raises ConnectionError."""
        return await asyncio.get_running_loop().run_in_executor(_finders, self._directory.nodes)

    async def connection(self, node: str) -> Connection:
        """The directory is asked again only after the connection has broken. Raises ConnectionError."""
        connection = self._connections.get(node)
        if connection and connection.is_open:
            return connection
        if node not in self._connecting:
            self._connecting[node] = asyncio.create_task(self._connect(node))
        outcome = await asyncio.shield(self._connecting[node])  # The attempt outlasts a caller's deadline.
        if isinstance(outcome, ConnectionError):
            raise ConnectionError(str(outcome))
        return outcome

    async def flush(self, node: str) -> int:
        """Write its DRAM to the slower tiers, for as long as that takes. Returns how many chunks found no place.

        Raises ConnectionError if the shard is dead, and TimeoutError if it has been silent for SILENCE_S.
        """
        connection = await self.connection(node)
        flushing = asyncio.create_task(connection.call(ShardServer.flush))
        try:
            while True:
                await asyncio.wait([flushing], timeout=PROBE_PERIOD_S)
                if flushing.done():
                    return flushing.result()
                async with asyncio.timeout(SILENCE_S):
                    await connection.call(ShardServer.describe)
        finally:
            flushing.cancel()

    async def flush_all(self) -> int:
        return sum(await asyncio.gather(*map(self.flush, await self.nodes())))

    def close(self) -> None:
        for attempt in self._connecting.values():
            attempt.cancel()
        for connection in self._connections.values():
            connection.close()

    async def _connect(self, node: str) -> Connection | ConnectionError:
        """It returns its error, since by then every caller may have left."""
        try:
            address = await asyncio.get_running_loop().run_in_executor(_finders, self._directory.address, node)
            connection = await connect(address, self._directory.secret)
        except ConnectionError as error:
            return error
        finally:
            del self._connecting[node]
        self._connections = {name: each for name, each in self._connections.items() if each.is_open}
        self._connections[node] = connection
        return connection
