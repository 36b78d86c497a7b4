"""No method runs for a caller without the secret, and no call goes to a server without it."""

import asyncio

import pytest
from wire_peers import SECRET, Service, call_frame

from memplane.wire.client import BlockingClient, connect
from memplane.wire.frames import NONCE_BYTES, PROOF_BYTES, prove

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("secret", [b"", b"another secret"])
async def test_a_caller_with_no_secret_or_the_wrong_one_is_refused(new_caller, address, service, secret):
    with pytest.raises(ConnectionError):
        await new_caller(address, secret).call(Service.note, "stranger")
    assert service.connections == []
    assert await new_caller(address).call(Service.note, "member") == 1


async def test_calls_in_place_of_a_proof_do_not_run_and_get_no_proof_back(sockets, address, service):
    peer = await sockets.raw_client(address)
    await peer.receive(NONCE_BYTES)
    peer.send(call_frame(Service.note, 1, "stranger") * 20)
    assert await peer.rest() == b""
    assert (service.connections, service.notes) == ([], [])


async def test_a_proof_is_good_for_one_connection_and_one_side(sockets, address, service):
    first, second = [await sockets.raw_client(address) for _ in range(2)]
    nonce = await first.receive(NONCE_BYTES)
    await second.receive(NONCE_BYTES)
    for peer, side in [(second, "client"), (first, "server")]:
        peer.send(bytes(NONCE_BYTES) + prove(SECRET, address.name, side, nonce) + call_frame(Service.note, 1, "a"))
        assert await peer.rest() == b""
    assert service.notes == []


@pytest.mark.parametrize("num_bytes", [0, NONCE_BYTES + PROOF_BYTES - 1])
async def test_a_caller_that_says_nothing_or_too_little_is_dropped(sockets, address, service, monkeypatch, num_bytes):
    monkeypatch.setattr("memplane.wire.frames.HANDSHAKE_S", 0.02)
    peer = await sockets.raw_client(address)
    peer.send(bytes(num_bytes))
    assert len(await peer.rest()) == NONCE_BYTES
    assert service.connections == []


async def test_a_handshake_may_come_a_byte_at_a_time_with_a_call_on_its_heels(sockets, address):
    peer = await sockets.raw_client(address)
    greeting = bytes(NONCE_BYTES) + prove(SECRET, address.name, "client", await peer.receive(NONCE_BYTES))
    for byte in greeting[:-1]:
        peer.send(bytes([byte]))
        await asyncio.sleep(0)
    peer.send(greeting[-1:] + call_frame(Service.add, 7, 1, 2))
    assert await peer.receive(PROOF_BYTES) == prove(SECRET, address.name, "server", bytes(NONCE_BYTES))
    assert (await peer.message()).number == 7


async def test_a_server_that_does_not_know_the_secret_is_sent_no_call(sockets, new_caller):
    address, peers = await sockets.raw_server()
    call = asyncio.create_task(new_caller(address).call(Service.note, "confidential"))
    peer = await peers.get()
    await peer.greet_client(b"a guess")
    with pytest.raises(ConnectionError):
        await call
    assert await peer.rest() == b""


async def test_a_server_of_another_name_is_not_taken_for_the_one_that_was_there(new_caller, address, service):
    with pytest.raises(ConnectionError):
        await new_caller(address._replace(name="its predecessor")).call(Service.note, "misdirected")
    assert service.connections == []


async def test_a_server_that_says_nothing_is_given_up(sockets, monkeypatch):
    monkeypatch.setattr("memplane.wire.frames.HANDSHAKE_S", 0.02)
    address, _ = await sockets.raw_server()
    with pytest.raises(ConnectionError):
        await connect(address, SECRET)
    with pytest.raises(ConnectionError):
        await asyncio.to_thread(BlockingClient(address, SECRET, 0.02).call, Service.add, 1, 2)


async def test_a_connect_that_is_cancelled_hangs_up(sockets, monkeypatch):
    monkeypatch.setattr("memplane.wire.frames.HANDSHAKE_S", 600)
    address, peers = await sockets.raw_server()
    connecting = asyncio.create_task(connect(address, SECRET))
    peer = await peers.get()
    peer.send(bytes(NONCE_BYTES))
    await peer.receive(NONCE_BYTES + PROOF_BYTES)
    connecting.cancel()
    assert await peer.rest() == b""
