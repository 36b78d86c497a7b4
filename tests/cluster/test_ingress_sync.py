"""The ingresses' records and buckets, over real sockets. tests/slow/test_ingresses.py has whole ingresses."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memplane.cluster.serving import ingress_sync, recent_requests
from memplane.cluster.serving.ingress_sync import IngressSync
from memplane.cluster.serving.internal import IngressService
from memplane.cluster.serving.recent_requests import Entry, RecentRequests, RequestQuery
from memplane.cluster.serving.token_rates import TokenRates
from memplane.memory.access import Viewer
from memplane.wire.errors import ApiError
from memplane.wire.members import Member, Members
from memplane.wire.server import Server

SECRET, ACME = b"secret", Viewer("acme")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(ingress_sync, "BATCH_S", 0.002)
    monkeypatch.setattr(ingress_sync, "RETRY_S", 0.05)
    monkeypatch.setattr(ingress_sync, "SPENDING_S", 0.02)


def entry(request_id, origin="a", subject=None, tenant="acme", time_s=None):
    time_s = time_s or time.time()
    return Entry(tenant, request_id, subject, time_s, time_s, origin, b"{}", "succeeded", "small", None, None)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class Ingresses(dict):
    def __init__(self):
        self.running, self.updates = {}, Counter()

    async def start(self, name, node="node"):
        members, recent, rates = Members(SECRET), RecentRequests(SECRET), TokenRates({"acme": 600}, 3)
        sync = IngressSync(name, members, recent, rates)

        def take(update):
            self.updates[name] += 1
            sync.take(update)

        service = IngressService(name, recent, take, *[None] * 5)
        server = await Server(SECRET, lambda _: service).listen("127.0.0.1")
        self[name] = SimpleNamespace(members=members, recent=recent, rates=rates, sync=sync, server=server)
        self._publish(self.running | {name: Member(node, server.address)})
        await self.settle()
        return self[name]

    def kill(self, name):
        self[name].sync.close()
        self.pop(name).server.close()

    async def remove(self, name):
        self._publish({other: member for other, member in self.running.items() if other != name})
        await self.settle()

    def freeze(self, name, is_frozen=True):
        for connection in self[name].server._connections:
            (connection._transport.pause_reading if is_frozen else connection._transport.resume_reading)()

    async def settle(self):
        links = [link for each in self.values() for name, link in each.sync._links.items() if name in self]
        await until(lambda: all(link.is_connected and not link.is_busy for link in links))

    def holders(self, request_id):
        return {name for name, each in self.items() if each.recent.find(ACME, request_id)}

    def _publish(self, running):
        self.running = running
        for each in self.values():
            each.members.update(running)


def with_ingresses(names):
    def decorate(test):
        async def run(monkeypatch):
            ingresses = Ingresses()
            for name in names:
                await ingresses.start(name)
            try:
                await test(ingresses, monkeypatch)
            finally:
                for name in list(ingresses):
                    ingresses.kill(name)

        return lambda monkeypatch: asyncio.run(run(monkeypatch))

    return decorate


@with_ingresses("a")
async def test_an_ingress_that_is_alone_starts_no_task_and_no_timer(ingresses, _):
    alone = ingresses["a"]
    alone.sync.add(entry("one"))
    alone.rates.spend("acme", 1)
    assert (await alone.sync.find(ACME, "one")).id == "one"
    assert len(asyncio.all_tasks()) == 1 and all(each.cancelled() for each in asyncio.get_running_loop()._scheduled)


@with_ingresses("abcd")
async def test_a_burst_is_copied_in_one_update_to_two_others_and_another_node_comes_first(ingresses, _):
    await ingresses.start("e", "another node")
    ingresses.updates.clear()
    for number in range(500):
        ingresses["a"].sync.add(entry(str(number)))
    await ingresses.settle()
    assert ingresses.holders("0") == ingresses.holders("499") == set("abe")
    assert ingresses.updates == {"b": 1, "e": 1}


@with_ingresses("abcd")
async def test_records_outlast_the_death_of_every_ingress_in_turn(ingresses, _):
    for name in "abcd":
        ingresses[name].sync.add(entry(name, name))
    await ingresses.settle()
    for old, new in zip("abcdefgh", "efghijkl", strict=True):
        ingresses.kill(old)
        for each in ingresses.values():
            assert [found.id for found in await each.sync.page(ACME, None, 9, RequestQuery())] == list("dcba")
        await ingresses.remove(old)
        assert all(len(ingresses.holders(name)) >= 2 for name in "abcd")
        await ingresses.start(new)


@with_ingresses("ab")
async def test_the_start_time_outlasts_each_ingress_but_not_all_at_once(ingresses, _):
    first_s = ingresses["a"].sync.started_s
    for old, new in ("ac", "bd"):
        ingresses.kill(old)
        await ingresses.remove(old)
        await ingresses.start(new)
        assert {each.sync.started_s for each in ingresses.values()} == {first_s}
    for name in "cd":
        ingresses.kill(name)
    assert (await ingresses.start("e")).sync.started_s > first_s


@with_ingresses("abcde")
async def test_every_ingress_gives_the_same_pages_of_the_slowest_that_match(ingresses, _):
    for number, name in enumerate("abcde" * 4):
        took_s = 7 * number % 20
        status = "failed" if took_s % 2 else "succeeded"
        ingresses[name].sync.add(
            entry(str(took_s), name, time_s=number + 1)._replace(status=status, ended_s=number + 1 + took_s)
        )
    await ingresses.settle()
    query = RequestQuery(status="failed", order="slowest")
    for each in ingresses.values():
        first = await each.sync.page(ACME, None, 4, query)
        rest = await each.sync.page(ACME, query.position(first[-1]), 9, query)
        assert [int(found.id) for found in first + rest] == list(range(19, 0, -2))


@with_ingresses("abcd")
async def test_copies_pass_a_dead_ingress_that_is_still_a_member(ingresses, _):
    ingresses.kill("b")
    ingresses["a"].sync.add(entry("one"))
    await until(lambda: ingresses.holders("one") == set("acd"))
    assert await ingresses["a"].sync.find(ACME, "none") is None
    ingresses.kill("c")
    ingresses.kill("d")
    assert await ingresses["a"].sync.find(ACME, "one")
    with pytest.raises(ApiError, match="3 ingresses are not answering"):
        await ingresses["a"].sync.find(ACME, "none")


@with_ingresses("abc")
async def test_an_erasure_reaches_a_frozen_ingress_though_the_one_that_took_it_dies(ingresses, monkeypatch):
    monkeypatch.setattr(ingress_sync, "ERASE_S", 0.1)
    monkeypatch.setattr(ingress_sync, "SILENT_S", 0.1)
    frozen, under_way = ingresses["c"], entry("under way", "b", "ann")
    for each in (entry("ann's", "c", "ann"), entry("bob's", "c", "bob"), entry("other", "c", "ann", "globex")):
        frozen.sync.add(each)
    await ingresses.settle()
    ingresses.freeze("c")
    await ingresses["a"].sync.forget("acme", "ann")
    await until(lambda: ingresses.holders("ann's") == {"c"})
    ingresses.kill("a")
    ingresses["b"].sync.add(under_way)
    assert [each.id for each in await ingresses["b"].sync.page(ACME, None, 9, RequestQuery())] == ["bob's"]

    newcomer = asyncio.create_task(ingresses.start("d"))  # The frozen one still sends it copies.
    await until(lambda: "d" in ingresses.holders("bob's") and ingresses["d"].recent.erasures())
    for connection in list(frozen.server._connections):  # With all that waited there.
        connection.close()
    await newcomer
    await until(lambda: not ingresses.holders("ann's"))
    assert not ingresses.holders("under way") and frozen.recent.find(Viewer("globex"), "other")
    frozen.sync.add(entry("later", "c", "ann"))
    await until(lambda: ingresses.holders("later") == set("bcd"))


@with_ingresses("abc")
async def test_every_ingress_hears_what_was_spent_and_a_new_one_what_is_left(ingresses, _):
    def agree():
        times_s = [each.rates.paid_by_s.get("acme", 0) for each in ingresses.values()]
        return max(times_s) - min(times_s) < 0.05

    ingresses["a"].rates.spend("acme", 700)
    await until(agree)
    ingresses["b"].rates.spend("acme", 5)  # Too few to be urgent.
    await until(agree)
    ingresses.kill("a")
    newcomer = await ingresses.start("d")
    assert agree()
    with pytest.raises(ApiError):
        newcomer.rates.check("acme")
    ingresses["c"].rates.spend("acme", -300)
    await until(agree)
    newcomer.rates.check("acme")


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.permutations(range(1, 40)), st.integers(1, 7))
def test_copies_that_come_in_any_order_are_bounded_and_the_latest_are_paged_once_each(times, limit):
    recent = RecentRequests(SECRET)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recent_requests, "COPIES_PER_TENANT", 10)
        patch.setattr(recent_requests, "TRIM_EVERY", 3)
        for time_s in [*times, *times[::3]]:
            recent.add_copy(entry(str(time_s), time_s=time_s))
    recent.add_own(entry("39", time_s=39))
    listed = []
    query = RequestQuery()
    while page := recent.page(ACME, query.position(listed[-1]) if listed else None, limit, query):
        listed += page
    assert [each.began_s for each in listed[:10]] == list(range(39, 29, -1)) and len(listed) <= 13
