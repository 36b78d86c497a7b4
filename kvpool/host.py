"""Serves a shard on its two sockets, from a thread and an event loop of its own."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from memplane.kvpool.client import Shards
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.directory import ShardDirectory
from memplane.kvpool.link import LOCAL_SECRET
from memplane.kvpool.server import ShardServer
from memplane.kvpool.tiers.slab import Buffer
from memplane.wire.frames import Address
from memplane.wire.server import Server

T = TypeVar("T")
PEER_DEADLINE_S = 60.0  # Those who wait for an answer give up sooner. This only ends the call.


class ShardHost:
    def __init__(
        self,
        config: PoolConfig,
        buffers: list[Buffer],
        directory: ShardDirectory,
        node: str,
        *,
        is_alone: bool,
        awaits_purges: bool,
    ) -> None:
        """Without `awaits_purges` no upkeep serves it, so it keeps any shared tier itself. Raises DiskError."""
        self._secret = directory.secret
        self._shards = Shards(directory)
        self._listeners: list[Server] = []
        self.server = ShardServer(config, buffers, None if is_alone else self, node=node, awaits_purges=awaits_purges)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="memplane-shard", daemon=True)
        self._thread.start()
        if config.shared and not awaits_purges:
            self._run(self._keep_shared(config, node))

    def listen(self, socket_path: Path, ip_address: str) -> Address:
        """The node's engines come by the path, which must lie in a private folder. All others use the address."""
        self.listen_locally(socket_path)
        public = self._run(Server(self._secret, lambda _: self.server).listen(ip_address)).result()
        self._listeners.append(public)
        return public.address

    def listen_locally(self, socket_path: Path) -> None:
        local = self._run(Server(LOCAL_SECRET, lambda _: self.server).listen_at(socket_path)).result()
        self._listeners.append(local)

    def call(self, node: str, method: str, *arguments: Any) -> Future[Any]:
        """Carries its own shard's call to another."""

        async def call() -> Any:
            async with asyncio.timeout(PEER_DEADLINE_S):
                connection = await self._shards.connection(node)
                return await connection.call(getattr(ShardServer, method), *arguments)

        return self._run(call())

    def close(self) -> None:
        self._run(self._hang_up()).result()
        self.server.close()
        self._run(self._hang_up()).result()  # A read that was under way has called its holder once more.
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _keep_shared(self, config: PoolConfig, node: str) -> None:
        from memplane.kvpool.shared.coordinator_loop import CoordinatorLoop, NoLog  # It imports Arrow.

        async def call(_: str, method: Callable[..., Any], *arguments: object) -> Any:
            return method(self.server, *arguments)

        await CoordinatorLoop(config, NoLog(), call).run(lambda: [node], lambda: 0, lambda: None)

    async def _hang_up(self) -> None:
        while self._listeners:
            self._listeners.pop().close()
        self._shards.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, asyncio.sleep(0), return_exceptions=True)
