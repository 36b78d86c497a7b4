"""Listens for connections."""

import asyncio
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Self

from memplane.wire.connection import Connection
from memplane.wire.frames import Address


class Server:
    address: Address

    def __init__(self, secret: bytes, accept: Callable[[Connection], object]) -> None:
        """`accept` gives the service for each caller that knows the secret."""
        self._secret = secret
        self._accept = accept
        self._connections: set[Connection] = set()

    async def listen(self, host: str) -> Self:
        """On any free port of that address."""
        self._listener = await asyncio.get_running_loop().create_server(self._connect, host, 0, start_serving=False)
        self.address = Address(host, self._listener.sockets[0].getsockname()[1], uuid.uuid4().hex)
        await self._listener.start_serving()
        return self

    async def listen_at(self, path: Path) -> Self:
        """On a Unix socket that only this user can open. It takes the place of one that was left behind."""
        self.address = Address(str(path))
        self._listener = await asyncio.get_running_loop().create_unix_server(self._connect, path, start_serving=False)
        path.chmod(0o600)
        await self._listener.start_serving()
        return self

    def close(self) -> None:
        self._listener.close()
        for connection in list(self._connections):
            connection.close()

    def _connect(self) -> Connection:
        return Connection(self._secret, self.address.name, self._open, is_server=True)

    def _open(self, connection: Connection) -> object:
        self._connections.add(connection)
        connection.closed.add_done_callback(lambda _: self._connections.discard(connection))
        return self._accept(connection)
