"""A router with more replicas than it compares, and how a fleet of any size is watched."""

import asyncio
from collections import Counter
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stepped_pool import chain

from memplane.cluster.routing import fleet as fleet_module
from memplane.cluster.routing.fleet import Fleet
from memplane.cluster.routing.replica_index import FleetTotals
from memplane.cluster.routing.router import Prompt, Router
from memplane.engine.channel.messages import Heartbeat, ReplicaInfo
from memplane.engine.reuse import CacheShape
from memplane.kvpool.events.journal import Change, ShardEvents
from memplane.kvpool.events.view import Holders, PrefixIndex
from memplane.wire.frames import Address
from memplane.wire.members import Member, Members

CACHE = CacheShape(root="00", chunk_tokens=100, chunk_bytes=10_000_000, capacity_tokens=20_000)
SYSTEM = chain("system", 8)
HISTORY = chain("history", 50, SYSTEM)


def heartbeat(node, cache=CACHE, slots=8, **others):
    return Heartbeat(ReplicaInfo(node, cache, {}, slots, 0.05), 1000, **others)


def large_router(view, seed=0):
    router = Router(view, {}, seed=seed)
    for number in range(200):
        router.update(str(number), heartbeat(f"node {number // 4}"), 0)
    return router


def view_with(**others):
    """Every node holds the system prompt."""
    view = PrefixIndex()
    for node, keys in ({f"node {number}": SYSTEM for number in range(50)} | others).items():
        view.apply(node, ShardEvents("", 0, None, [Change(0, keys, [])]))
    return view


def send(router, keys):
    return router.assign(Prompt(100 * len(keys), lambda info: keys), 0)


def test_a_turn_finds_its_node_with_few_replicas_costed():
    router = large_router(view_with(**{"node 37": HISTORY}))
    with patch.object(router, "_cost", wraps=router._cost) as cost:
        route = send(router, chain("question", 1, HISTORY))
    assert (route.replica.heartbeat.info.node, route.work_s) == ("node 37", pytest.approx(0.1))
    assert cost.call_count <= 16


def test_the_replays_of_a_prefix_include_its_holders():
    estimates = large_router(view_with(**{"node 37": HISTORY})).estimate_reuse("00", HISTORY, 8, 0)
    assert len(estimates) <= 16
    assert min(load for _, load, _ in estimates) == pytest.approx(0.01)


def test_with_no_pool_a_conversation_keeps_its_engine():
    router = large_router(PrefixIndex())
    keys = HISTORY
    chosen = set()
    for turn in range(6):
        keys = chain(turn, 3, keys)
        route = send(router, keys)
        router.end(route, 0)
        chosen.add(route.replica)
    assert len(chosen) == 1


@pytest.mark.parametrize("why", ["full", "silent", "another router's"])
def test_a_holder_that_cannot_take_a_turn_is_read_from(why):
    holder = "a prefill node" if why == "another router's" else "node 0"
    router = large_router(view_with(**{holder: HISTORY}))
    for name in "0123":
        if why == "full":
            router.update(name, heartbeat("node 0", others_running=8), 0)
        elif why == "silent":
            router.avoid(name)
    route = send(router, HISTORY)
    assert route.replica.heartbeat.info.node != holder
    assert route.holders[0] == holder


def test_ingresses_with_the_same_view_send_new_conversations_to_different_replicas():
    view = view_with()
    chosen = Counter(send(large_router(view, seed), chain(seed, 10, SYSTEM)).replica.id for seed in range(16))
    assert max(chosen.values()) <= 2


def test_the_last_slot_is_found_and_a_full_fleet_still_takes_a_prompt():
    router = large_router(PrefixIndex())
    for number in range(200):
        router.update(str(number), heartbeat(f"node {number // 4}", others_running=7 if number == 123 else 8), 0)
    assert send(router, HISTORY).replica.id == "123"
    assert not router.has_room(0)
    assert send(router, SYSTEM).replica.load == 9


def test_replicas_of_another_root_are_matched_by_their_own_keys():
    other_keys = chain("in another layout", 58)
    router = large_router(view_with(new=other_keys))
    router.update("new", heartbeat("new", CACHE.model_copy(update={"root": "01"})), 0)
    route = router.assign(Prompt(5800, lambda info: HISTORY if info.cache.root == "00" else other_keys), 0)
    assert (route.replica.id, route.work_s) == ("new", 0)


@given(st.lists(st.integers(0, len(HISTORY)), min_size=1, max_size=6))
def test_a_ranking_is_exact_for_the_best_holder_and_within_half_for_the_rest(counts):
    holders = Holders()
    for holder, count in enumerate(counts):
        holders.add(holder, HISTORY[:count])
    found = holders.rank(HISTORY).counts()
    for holder, count in enumerate(counts):
        assert (count if count == max(counts) else count // 2) <= found.get(holder, 0) <= count


@given(st.lists(st.tuples(st.sampled_from(["update", "avoid", "remove", "send", "start", "end"]), st.integers(0, 3))))
def test_the_totals_are_those_of_the_replicas_that_answer(steps):
    router = Router(PrefixIndex(), {})
    routes = []
    for index, (step, number) in enumerate([("update", 0), *steps]):
        if step == "update":
            router.update(str(number), heartbeat(str(number // 2), slots=3, others_running=index % 3), 0)
        elif step in ("avoid", "remove"):
            getattr(router, step)(str(number))
        elif step == "send" and router.answering():
            routes.append(send(router, chain(index, 120)))
        elif step == "start" and routes:
            router.start(routes[-1], 0)
        elif step == "end" and routes:
            router.end(routes.pop(number % len(routes)), 0)
        replicas = [each for each in router.replicas.values() if each.is_answering]
        assert router.answering() == replicas
        assert Counter(router._index.with_free_slots.members) == Counter(
            each for each in replicas if each.has_free_slot
        )
        assert router.totals == FleetTotals(
            num_replicas=len(replicas),
            num_nodes=len({each.heartbeat.info.node for each in replicas}),
            num_idle=sum(not each.load for each in replicas),
            num_overbooked=sum(each.turnovers > 0 for each in replicas),
            num_slots=3 * len(replicas),
            load=sum(each.load for each in replicas),
            num_running=sum(each.num_running for each in replicas),
            capacity_tokens=CACHE.capacity_tokens * len(replicas),
        )


class FakeChannel:
    def __init__(self):
        self.connection = self
        self.closed = asyncio.Future()
        self.given_up = asyncio.Future()
        self.is_frozen = False
        self.told_queued = []

    async def open(self, address, secret):
        pass

    async def call(self, method, num_queued):
        self.told_queued.append(num_queued)
        return await asyncio.Future() if self.is_frozen else heartbeat("node")

    def give_up(self, *, only_movable):
        if not self.given_up.done():
            self.given_up.set_result(only_movable)

    def close(self):
        pass


@pytest.mark.anyio
@pytest.mark.parametrize("is_shared", [False, True])
async def test_a_request_has_its_replica_asked_soon_and_is_given_up_on_silence(monkeypatch, is_shared):
    times_s = {"TICK_S": 0.01, "BUSY_HEARTBEAT_S": 0.01, "AVOID_S": 0.02, "RETRY_S": 0.03, "IDLE_HEARTBEAT_S": 600}
    for name, time_s in times_s.items():
        monkeypatch.setattr(fleet_module, name, time_s)
    monkeypatch.setattr(fleet_module, "shared_heartbeat_s", lambda num_replicas: 600)
    members = Members(b"")
    members.update({name: Member("node", Address("nowhere")) for name in "ab"})
    router = Router(PrefixIndex(), {})
    fleet = Fleet(members, router, SimpleNamespace(follow=str), FakeChannel, None, is_shared=is_shared)
    fleet.count_queued = lambda: 6
    while len(router.answering()) < 2:
        await asyncio.sleep(0)
    channel = fleet.channel("a")
    channel.is_frozen = True
    assert await asyncio.wait_for(channel.given_up, 10)
    assert [each.id for each in router.answering()] == ["b"]
    assert (channel.told_queued, fleet._channels["b"].told_queued) == ([3, 3], [3])
    for follower in fleet._followers.values():
        follower.cancel()
