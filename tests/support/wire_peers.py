"""A service behind a real socket, and peers that speak the protocol by hand so that they can break it."""

import asyncio
import threading
from typing import NamedTuple

import pytest
from pydantic import BaseModel, Field

from memplane.wire import frames
from memplane.wire.errors import ApiError
from memplane.wire.frames import NONCE_BYTES, PROOF_BYTES, prove
from memplane.wire.methods import decode_message, exposed, exposed_blocking, method_of

SECRET = b"the cluster's secret"
DEADLINE_S = 30  # It only keeps a broken test from hanging.


class Order(BaseModel):
    item: str
    count: int = Field(ge=1)


class Service:
    def __init__(self):
        self.notes = []
        self.num_waiting = 0
        self.may_return = asyncio.Event()
        self.connections = []

    def accept(self, connection):
        self.connections.append(connection)
        return self

    @exposed
    def add(self, first: int, second: int = 10) -> int:
        return first + second

    @exposed
    def note(self, text: str) -> int:
        self.notes.append(text)
        return len(self.notes)

    @exposed
    def zeros(self, num_bytes: int) -> bytes:
        return bytes(num_bytes)

    @exposed
    async def zeros_later(self, num_bytes: int) -> bytes:
        return bytes(num_bytes)

    @exposed
    def double(self, order: Order) -> Order:
        return Order(item=order.item, count=2 * order.count)

    @exposed
    async def wait(self) -> str:
        self.num_waiting += 1
        try:
            await self.may_return.wait()
        finally:
            self.num_waiting -= 1
        return "done"

    @exposed_blocking
    def thread_id(self) -> int:
        return threading.get_ident()

    @exposed
    def refuse(self) -> None:
        raise ApiError(429, "Slow down.", "rate", 7)

    @exposed
    async def refuse_later(self) -> None:
        self.refuse()

    @exposed_blocking
    def refuse_on_a_thread(self) -> None:
        self.refuse()

    @exposed
    def crash(self) -> None:
        raise KeyError("a private detail")

    def unexposed(self) -> None:
        self.notes.append("unexposed")


def call_frame(method, number, *arguments):
    return frames.pack(method_of(method).encode_call(number, arguments))


async def eventually(condition):
    async with asyncio.timeout(DEADLINE_S):
        while not condition():
            await asyncio.sleep(0.002)


async def status_of(call):
    with pytest.raises(ApiError) as caught:
        await call
    return caught.value.status


class RawPeer(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def send(self, data):
        self.writer.write(data)

    async def receive(self, num_bytes):
        return await asyncio.wait_for(self.reader.readexactly(num_bytes), DEADLINE_S)

    async def message(self):
        length = int.from_bytes(await self.receive(4), "little")
        return decode_message(await self.receive(length))

    async def rest(self):
        """All that comes before the other end hangs up."""
        data = b""
        async with asyncio.timeout(DEADLINE_S):
            while True:
                try:
                    more = await self.reader.read(1 << 16)
                except ConnectionError:
                    return data
                if not more:
                    return data
                data += more

    async def greet_server(self, name):
        self.send(bytes(NONCE_BYTES) + prove(SECRET, name, "client", await self.receive(NONCE_BYTES)))
        await self.receive(PROOF_BYTES)

    async def greet_client(self, secret=SECRET):
        """Takes the client's proof on trust."""
        self.send(bytes(NONCE_BYTES))
        greeting = await self.receive(NONCE_BYTES + PROOF_BYTES)
        self.send(prove(secret, "", "server", greeting[:NONCE_BYTES]))

    def die(self):
        self.writer.close()
