"""A peer that is slow, dead or too wordy costs its own calls, and bounded memory."""

import asyncio
import tracemalloc

import msgspec
import pytest
from wire_peers import SECRET, Service, call_frame, eventually, status_of

from memplane.wire import frames
from memplane.wire.client import BlockingClient
from memplane.wire.methods import Reply, encode

pytestmark = pytest.mark.anyio
LIMIT_BYTES = 1 << 16
OVER_THE_LIMIT = (LIMIT_BYTES + 1).to_bytes(4, "little")


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr("memplane.wire.frames.MAX_FRAME_BYTES", LIMIT_BYTES)
    monkeypatch.setattr("memplane.wire.connection.MAX_UNSENT_BYTES", 4 * LIMIT_BYTES)


@pytest.fixture
def peak_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


async def test_a_slow_reader_is_dropped_in_bounded_memory_and_the_others_go_on(sockets, address, service, peak_bytes):
    bystander = await sockets.connection(address)
    peer = await sockets.raw_client(address)
    await peer.greet_server(address.name)
    peer.writer.transport.pause_reading()
    peer.send(call_frame(Service.zeros, 1, 60_000) * 2000)  # It asks for 120 MB.
    await eventually(service.connections[1].closed.done)
    assert peak_bytes() < 4 << 20
    assert await bystander.call(Service.add, 1, 2) == 3


async def test_a_reader_that_keeps_up_may_take_far_more_than_the_bound(caller, service):
    for _ in range(40):
        assert len(await caller.call(Service.zeros, 60_000)) == 60_000
    assert len(service.connections) == 1


async def test_a_server_that_stops_reading_is_dropped_in_bounded_memory_and_its_calls_fail(sockets, peak_bytes):
    address, peers = await sockets.raw_server()
    connecting = asyncio.create_task(sockets.connection(address))
    peer = await peers.get()
    await peer.greet_client()
    connection = await connecting
    call = asyncio.create_task(connection.call(Service.wait))
    await peer.message()
    peer.writer.transport.pause_reading()
    for _ in range(2000):
        connection.notify(Service.note, "x" * 60_000)
    with pytest.raises(ConnectionError):
        await call
    assert peak_bytes() < 4 << 20


async def test_a_blocking_client_gives_up_on_a_server_that_stops_reading(sockets):
    address, peers = await sockets.raw_server()
    client = BlockingClient(address, SECRET, 0.2)

    def flood():
        for _ in range(2000):
            client.notify(Service.note, "x" * 60_000)

    flooding = asyncio.create_task(asyncio.to_thread(flood))
    peer = await peers.get()
    await peer.greet_client()
    peer.writer.transport.pause_reading()
    with pytest.raises(ConnectionError, match="timed out"):
        await flooding


async def test_a_blocking_call_that_is_late_never_takes_the_next_calls_reply(address, service):
    client = BlockingClient(address, SECRET, 0.2)

    def call_twice():
        with pytest.raises(ConnectionError):
            client.call(Service.wait)
        client._deadline_s = 30
        return client.call(Service.add, 1, 2)

    assert await asyncio.to_thread(call_twice) == 3
    await eventually(lambda: service.num_waiting == 0)


@pytest.mark.parametrize("cut", [2, -1], ids=["in the length", "in the body"])
async def test_a_caller_that_dies_in_mid_frame_loses_only_its_own_calls(sockets, address, service, cut):
    bystander = asyncio.create_task((await sockets.connection(address)).call(Service.wait))
    peer = await sockets.raw_client(address)
    await peer.greet_server(address.name)
    peer.send(call_frame(Service.wait, 1) + call_frame(Service.note, 2, "half")[:cut])
    await eventually(lambda: service.num_waiting == 2)
    peer.die()
    await eventually(lambda: service.num_waiting == 1)
    service.may_return.set()
    assert await bystander == "done"
    assert service.notes == []


async def test_a_server_that_dies_in_mid_frame_costs_one_call_and_the_next_starts_clean(sockets, new_caller):
    address, peers = await sockets.raw_server()
    caller = new_caller(address)

    async def answer(num_bytes):
        peer = await peers.get()
        await peer.greet_client()
        reply = Reply((await peer.message()).number, msgspec.Raw(encode(3)))
        peer.send(frames.pack(encode(reply))[:num_bytes])
        peer.die()

    lost, _ = await asyncio.gather(caller.call(Service.add, 1, 2), answer(-1), return_exceptions=True)
    assert isinstance(lost, ConnectionError)
    assert await asyncio.gather(caller.call(Service.add, 1, 2), answer(None)) == [3, None]


async def test_a_server_that_closes_fails_the_calls_under_way_and_those_after(sockets, service, new_caller):
    server = await sockets.server(service)
    caller = new_caller(server.address)
    call = asyncio.create_task(caller.call(Service.wait))
    await eventually(lambda: service.num_waiting)
    server.close()
    with pytest.raises(ConnectionError):
        await call
    with pytest.raises(ConnectionError):
        await service.connections[0].call(Service.add, 1, 2)


@pytest.mark.parametrize(
    "call",
    [(Service.note, "x" * LIMIT_BYTES), (Service.zeros, LIMIT_BYTES), (Service.zeros_later, LIMIT_BYTES)],
    ids=["call", "reply", "reply of a task"],
)
async def test_a_frame_that_is_too_large_is_a_413_for_that_call_and_the_connection_lives(caller, service, call):
    await caller.call(Service.add, 1, 2)
    assert await status_of(caller.call(*call)) == 413
    assert await caller.call(Service.note, "small") == 1
    assert len(service.connections) == 1


async def test_a_notification_that_is_too_large_is_a_413(caller, service):
    assert await status_of(caller.notify(Service.note, "x" * LIMIT_BYTES)) == 413
    assert await caller.call(Service.note, "small") == 1


async def test_a_server_drops_a_caller_on_the_length_alone(sockets, address, caller):
    peer = await sockets.raw_client(address)
    await peer.greet_server(address.name)
    peer.send(OVER_THE_LIMIT)
    assert await peer.rest() == b""
    assert await caller.call(Service.add, 1, 2) == 3


async def test_a_caller_drops_a_server_on_the_length_alone(sockets, new_caller):
    address, peers = await sockets.raw_server()
    call = asyncio.create_task(new_caller(address).call(Service.add, 1, 2))
    peer = await peers.get()
    await peer.greet_client()
    await peer.message()
    peer.send(OVER_THE_LIMIT)
    assert await peer.rest() == b""
    with pytest.raises(ConnectionError):
        await call


async def test_calls_under_way_are_bounded_for_each_connection(sockets, address, service, monkeypatch):
    monkeypatch.setattr("memplane.wire.connection.MAX_RUNNING_CALLS", 2)
    connection = await sockets.connection(address)
    calls = asyncio.gather(connection.call(Service.wait), connection.call(Service.wait))
    await eventually(lambda: service.num_waiting == 2)
    assert await status_of(connection.call(Service.wait)) == 429
    assert await (await sockets.connection(address)).call(Service.zeros_later, 1) == b"\0"
    service.may_return.set()
    assert await calls == ["done", "done"]


async def test_a_notification_past_that_bound_drops_its_connection(sockets, address, service, monkeypatch):
    monkeypatch.setattr("memplane.wire.connection.MAX_RUNNING_CALLS", 1)
    connection = await sockets.connection(address)
    connection.notify(Service.wait)
    connection.notify(Service.wait)
    await asyncio.wait_for(connection.closed, 5)
    await eventually(lambda: not service.connections[0].is_open)
