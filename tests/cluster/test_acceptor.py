import asyncio
import errno
import socket
from contextlib import ExitStack

import pytest
import uvloop

from memplane.cluster.http import acceptor
from memplane.cluster.http.acceptor import MAX_ACCEPTS_PER_TURN, Acceptor


class Listening(socket.socket):
    """Notes how many connections each turn of the loop accepts. It can be out of file descriptors."""

    def __init__(self):
        super().__init__()
        self.bind(("127.0.0.1", 0))
        self.listen(256)
        self.by_turn = []
        self.num_refusals = 0
        self.is_exhausted = False
        self._is_in_turn = False

    def accept(self):
        if self.is_exhausted:
            self.num_refusals += 1
            raise OSError(errno.EMFILE, "Too many open files")
        accepted = super().accept()
        if not self._is_in_turn:
            self._is_in_turn = True
            self.by_turn.append(0)
            asyncio.get_running_loop().call_soon(setattr, self, "_is_in_turn", False)
        self.by_turn[-1] += 1
        return accepted


@pytest.fixture
def serve():
    """Runs `scenario(listening, connect, transports)` on uvloop, as Serve runs an ingress."""

    def serve(scenario):
        async def run():
            transports = asyncio.Queue()

            class Protocol(asyncio.Protocol):
                connection_made = transports.put_nowait

            with Listening() as listening, ExitStack() as clients:
                address = listening.getsockname()
                accepting = Acceptor(listening, Protocol)
                async with asyncio.timeout(30):
                    await scenario(
                        listening, lambda: clients.enter_context(socket.create_connection(address)), transports
                    )
                await accepting.close()
                with pytest.raises(ConnectionRefusedError):
                    socket.create_connection(address)

        uvloop.run(run())

    return serve


def test_a_burst_is_accepted_together_up_to_a_bound(serve):
    async def scenario(listening, connect, transports):
        for _ in range(MAX_ACCEPTS_PER_TURN + 3):
            connect()
        for _ in range(MAX_ACCEPTS_PER_TURN + 3):
            (await transports.get()).close()
        assert listening.by_turn == [MAX_ACCEPTS_PER_TURN, 3]

    serve(scenario)


def test_a_token_is_not_held_back_and_a_closed_connection_ends(serve):
    async def scenario(listening, connect, transports):
        client = connect()
        transport = await transports.get()
        await asyncio.sleep(0)
        assert transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        transport.close()
        client.setblocking(False)
        assert await asyncio.get_running_loop().sock_recv(client, 1) == b""

    serve(scenario)


def test_with_no_file_descriptor_left_it_rests_and_then_goes_on(serve, monkeypatch):
    monkeypatch.setattr(acceptor, "RETRY_S", 0.05)

    async def scenario(listening, connect, transports):
        listening.is_exhausted = True
        connect()
        num_turns = 0
        while listening.num_refusals < 2:
            await asyncio.sleep(0)
            num_turns += 1
        assert num_turns > 5
        listening.is_exhausted = False
        (await transports.get()).close()

    serve(scenario)
