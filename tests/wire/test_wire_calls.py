"""What crosses a socket, and what a bad call costs."""

import asyncio
import stat
import threading

import msgspec
import pytest
from wire_peers import DEADLINE_S, SECRET, Order, Service, call_frame, eventually, status_of

from memplane.wire import frames
from memplane.wire.client import BlockingClient
from memplane.wire.errors import ApiError
from memplane.wire.methods import Call, encode, exposed
from memplane.wire.server import Server

pytestmark = pytest.mark.anyio


async def test_arguments_defaults_and_results_cross_with_their_types(caller):
    assert await caller.call(Service.add, 1, 2) == 3
    assert await caller.call(Service.add, 1) == 11
    assert await caller.call(Service.double, Order(item="jam", count=2)) == Order(item="jam", count=4)
    assert await caller.call(Service.zeros_later, 1 << 20) == bytes(1 << 20)
    assert await caller.call(Service.thread_id) != threading.get_ident()


async def test_notifications_and_calls_arrive_in_order_and_a_failed_notification_gets_no_reply(caller, service):
    for number in range(20):
        await caller.notify(Service.note, str(number))
    await caller.notify(Service.refuse)
    assert await caller.call(Service.note, "20") == 21
    assert service.notes == list(map(str, range(21)))


@pytest.mark.parametrize("method", [Service.refuse, Service.refuse_later, Service.refuse_on_a_thread])
async def test_an_api_error_crosses_whole_and_the_connection_lives(caller, service, method):
    with pytest.raises(ApiError) as caught:
        await caller.call(method)
    error = caught.value
    assert (error.status, error.message, error.param, error.retry_after_s) == (429, "Slow down.", "rate", 7)
    assert await caller.call(Service.add, 1, 2) == 3
    assert len(service.connections) == 1


async def test_any_other_error_is_logged_and_shown_as_a_bare_500(caller, caplog):
    with pytest.raises(ApiError) as caught:
        await caller.call(Service.crash)
    assert caught.value.status == 500
    assert "private" not in str(caught.value) and "a private detail" in caplog.text


async def test_wrongly_typed_arguments_cost_one_call_and_the_method_does_not_run(caller, service):
    bad_order = {"item": "jam", "count": 0}
    for call in [(Service.note, 5), (Service.note, None), (Service.note, "a", "b"), (Service.double, bad_order)]:
        assert await status_of(caller.call(*call)) == 500
    assert await caller.call(Service.note, "good") == 1
    assert len(service.connections) == 1


async def test_a_value_that_would_need_a_pickle_is_not_sent(caller, service):
    with pytest.raises(TypeError, match="cannot cross"):
        await caller.call(Service.note, object())
    assert await caller.call(Service.note, "good") == 1


@pytest.mark.parametrize("name", ["unexposed", "__init__", "absent"])
async def test_a_method_that_is_not_exposed_never_runs_and_its_caller_is_dropped(caller, service, name):
    def method(self) -> None: ...

    method.__name__ = name
    await caller.call(Service.note, "before")
    with pytest.raises(ConnectionError):
        await caller.call(exposed(method))
    assert service.notes == ["before"]


GARBAGE = {
    "empty": b"",
    "not MessagePack": b"\xc1\xc1\xc1",
    "another shape": encode({"method": "note"}),
    "an unknown tag": encode([9, 1, "note", ["a"]]),
    "cut short": encode(Call(1, "note", msgspec.Raw(encode(["a"]))))[:-1],
    "a name that is not UTF-8": b"\x94\x00\x01\xa2\xff\xfe\x90",
    "an error of another shape": encode([2, 1, 5]),
    "nested without end": b"\x94\x00\x01\xa4note" + b"\x91" * 200_000,
}


@pytest.mark.parametrize("garbage", GARBAGE)
async def test_garbage_costs_its_own_connection_and_nothing_behind_it_runs(sockets, address, service, garbage, caplog):
    caplog.set_level("WARNING", "memplane")
    bystander = await sockets.connection(address)
    peer = await sockets.raw_client(address)
    await peer.greet_server(address.name)
    peer.send(frames.pack(GARBAGE[garbage]) + call_frame(Service.note, 1, "behind"))
    assert await peer.rest() == b""
    assert await bystander.call(Service.note, "good") == 1
    assert [record.levelname for record in caplog.records] == ["WARNING"]


@pytest.mark.parametrize("garbage", GARBAGE)
async def test_garbage_from_a_server_is_a_lost_connection(sockets, new_caller, garbage):
    address, peers = await sockets.raw_server()
    call = asyncio.create_task(new_caller(address).call(Service.add, 1, 2))
    peer = await peers.get()
    await peer.greet_client()
    await peer.message()
    peer.send(frames.pack(GARBAGE[garbage]))
    with pytest.raises(ConnectionError):
        await call
    assert await peer.rest() == b""


async def test_a_slow_call_holds_up_no_other_and_a_late_reply_is_dropped(sockets, address, service):
    connection = await sockets.connection(address)
    abandoned = asyncio.create_task(connection.call(Service.wait))
    awaited = asyncio.create_task(connection.call(Service.wait))
    await eventually(lambda: service.num_waiting == 2)
    assert await connection.call(Service.add, 1, 2) == 3
    abandoned.cancel()
    service.may_return.set()
    assert await awaited == "done"
    assert await connection.call(Service.add, 2, 2) == 4


async def test_a_server_calls_its_clients_service(sockets, address, service):
    theirs = Service()
    await sockets.connection(address, service=theirs)
    assert await service.connections[0].call(Service.note, "hello") == 1
    assert (theirs.notes, service.notes) == (["hello"], [])


async def test_each_thread_of_a_blocking_client_has_its_own_connection(address, service):
    client = BlockingClient(address, SECRET, DEADLINE_S)
    calls = asyncio.gather(*(asyncio.to_thread(client.call, Service.wait) for _ in range(3)))
    await eventually(lambda: service.num_waiting == 3)
    service.may_return.set()
    assert await calls == ["done"] * 3
    assert len(service.connections) == 3


async def test_a_unix_socket_is_private_and_replaces_one_left_behind(sockets, service):
    path = sockets.new_path()
    (await Server(SECRET, service.accept).listen_at(path)).close()
    server = await Server(SECRET, service.accept).listen_at(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert await (await sockets.connection(server.address)).call(Service.add, 1, 2) == 3
    server.close()
