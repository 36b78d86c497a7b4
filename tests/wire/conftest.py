import asyncio
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from wire_peers import DEADLINE_S, SECRET, RawPeer, Service

from memplane.wire.client import BlockingClient, connect
from memplane.wire.frames import Address
from memplane.wire.server import Server


class Sockets:
    """Makes servers and peers on loopback or on Unix paths, and closes them after the test."""

    def __init__(self, is_unix, stack):
        self._is_unix = is_unix
        self._stack = stack

    async def server(self, service, secret=SECRET):
        server = Server(secret, service.accept)
        await (server.listen_at(self.new_path()) if self._is_unix else server.listen("127.0.0.1"))
        self._stack.callback(server.close)
        return server

    async def connection(self, address, secret=SECRET, service=None):
        connection = await connect(address, secret, service)
        self._stack.callback(connection.close)
        return connection

    async def raw_client(self, address):
        if self._is_unix:
            return self._raw(*await asyncio.open_unix_connection(address.host))
        return self._raw(*await asyncio.open_connection(address.host, address.port))

    async def raw_server(self):
        """Its address, and a queue of the peers that connect."""
        peers = asyncio.Queue()

        def accept(reader, writer):
            peers.put_nowait(self._raw(reader, writer))

        if self._is_unix:
            address = Address(str(self.new_path()))
            listener = await asyncio.start_unix_server(accept, address.host)
        else:
            listener = await asyncio.start_server(accept, "127.0.0.1", 0)
            address = Address(*listener.sockets[0].getsockname())
        self._stack.callback(listener.close)
        return address, peers

    def new_path(self):
        return Path(self._stack.enter_context(tempfile.TemporaryDirectory())) / "socket"  # It must be short.

    def _raw(self, reader, writer):
        self._stack.callback(writer.transport.abort)
        return RawPeer(reader, writer)


class AsyncCaller:
    """Connects when it must, as a BlockingClient does."""

    def __init__(self, sockets, address, secret):
        self._connect = lambda: sockets.connection(address, secret)
        self._connection = None

    async def call(self, *call):
        return await (await self._connected()).call(*call)

    async def notify(self, *call):
        (await self._connected()).notify(*call)

    async def _connected(self):
        if self._connection is None or not self._connection.is_open:
            self._connection = await self._connect()
        return self._connection


class ThreadCaller:
    """A BlockingClient on one thread."""

    def __init__(self, address, secret):
        self._client = BlockingClient(address, secret, DEADLINE_S)
        self._thread = ThreadPoolExecutor(1)

    async def call(self, *call):
        return await asyncio.wrap_future(self._thread.submit(self._client.call, *call))

    async def notify(self, *call):
        await asyncio.wrap_future(self._thread.submit(self._client.notify, *call))


@pytest.fixture(params=["loopback", "unix"])
async def sockets(request):
    with ExitStack() as stack:
        yield Sockets(request.param == "unix", stack)
    await asyncio.sleep(0)


@pytest.fixture
def service():
    return Service()


@pytest.fixture
async def address(sockets, service):
    return (await sockets.server(service)).address


@pytest.fixture(params=["asyncio", "blocking"])
def new_caller(request, sockets):
    def new_caller(address, secret=SECRET):
        return AsyncCaller(sockets, address, secret) if request.param == "asyncio" else ThreadCaller(address, secret)

    return new_caller


@pytest.fixture
def caller(new_caller, address):
    return new_caller(address)
