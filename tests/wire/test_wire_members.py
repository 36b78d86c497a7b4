import asyncio

import pytest
from wire_peers import DEADLINE_S, SECRET, Service, eventually

from memplane.wire.members import Member, Members

pytestmark = pytest.mark.anyio


@pytest.fixture
def members(monkeypatch):
    monkeypatch.setattr("memplane.wire.members.RETRY_S", 0.002)
    return Members(SECRET)


@pytest.fixture
async def stranger(sockets):
    """A member at whose address another cluster's server now listens."""
    return Member("node", (await sockets.server(Service(), b"another secret")).address)


async def test_callers_share_one_connection_and_a_lost_one_is_replaced(members, address, service):
    members.update({"a": Member("node", address)})
    connections = await asyncio.gather(*(members.connection("a") for _ in range(5)))
    assert len(set(connections)) == len(service.connections) == 1
    service.connections[0].close()
    await connections[0].closed
    assert await (await members.connection("a")).call(Service.add, 1, 2) == 3


async def test_a_member_that_has_left_answers_what_it_began_and_gets_nothing_new(members, address, service):
    seen = []
    members.listeners.append(lambda: seen.append(list(members.running)))
    members.update({"a": Member("node", address)})
    call = asyncio.create_task((await members.connection("a")).call(Service.wait))
    await eventually(lambda: service.num_waiting)
    members.update({})
    with pytest.raises(ConnectionError, match="has left"):
        await members.connection("a")
    service.may_return.set()
    assert await call == "done"
    assert seen == [["a"], []]


async def test_a_name_that_returns_is_reached_at_its_new_address(sockets, members, address, service):
    members.update({"a": Member("node", address)})
    await members.connection("a")
    members.update({})
    successor = Service()
    members.update({"a": Member("node", (await sockets.server(successor)).address)})
    await (await members.connection("a")).call(Service.note, "hello")
    assert (service.notes, successor.notes) == ([], ["hello"])


async def test_any_connection_waits_for_a_member_that_answers(members, address, stranger):
    members.update({"stranger": stranger})
    with pytest.raises(ConnectionError, match="none is running"):
        await members.any_connection(0.02)
    waiting = asyncio.create_task(members.any_connection(DEADLINE_S))
    await asyncio.sleep(0)
    members.update({"stranger": stranger, "a": Member("node", address)})
    assert await (await waiting).call(Service.add, 1, 2) == 3


async def test_ask_all_leaves_out_those_that_cannot_be_reached(sockets, members, address, stranger):
    other = await sockets.server(Service())
    members.update({"b": Member("node", address), "stranger": stranger, "a": Member("node", other.address)})
    answers = await members.ask_all(lambda connection: connection.call(Service.add, 1, 2), DEADLINE_S)
    assert list(answers.items()) == [("a", 3), ("b", 3)]


async def test_ask_all_leaves_out_those_that_are_late(sockets, members, address):
    late = await sockets.server(Service())
    members.update({"late": Member("node", late.address), "prompt": Member("node", address)})
    prompt = await members.connection("prompt")

    async def ask(connection):
        return "at once" if connection is prompt else await connection.call(Service.wait)

    assert await members.ask_all(ask, 0.02) == {"prompt": "at once"}
