import threading
from types import SimpleNamespace

import pytest

from memplane.actors.headless_shards import HeadlessShards
from memplane.wire.frames import Address
from memplane.wire.members import Member, Members

pytestmark = pytest.mark.anyio


async def test_while_the_head_is_away_one_thread_waits_for_it_and_the_replicas_nodes_stand_in(monkeypatch):
    is_back = threading.Event()
    calls = []

    def nodes():
        calls.append(1)
        is_back.wait(30)
        return ["busy", "idle"]

    replicas = Members(b"")
    replicas.update({name: Member("busy", Address("127.0.0.1", 1)) for name in "ab"})
    shards = HeadlessShards(SimpleNamespace(nodes=nodes), [replicas])
    with monkeypatch.context() as patch:
        patch.setattr("memplane.actors.headless_shards.LISTING_S", 0.01)
        assert [await shards.nodes() for _ in range(3)] == [["busy"]] * 3
    is_back.set()
    assert (await shards.nodes(), len(calls)) == (["busy", "idle"], 1)
