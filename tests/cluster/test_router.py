"""The router and its queue, as plain classes."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stepped_pool import chain

from memplane.cluster.routing.fair_queue import FairQueue
from memplane.cluster.routing.router import Prompt, Router
from memplane.engine.channel.messages import Heartbeat, ReplicaInfo
from memplane.engine.reuse import CacheShape
from memplane.kvpool.events.journal import Change, ShardEvents
from memplane.kvpool.events.view import PrefixIndex
from memplane.kvpool.messages import ReadSpeeds

CACHE = CacheShape(root="00", chunk_tokens=100, chunk_bytes=10_000_000, capacity_tokens=20_000)
DOCUMENT = chain("document", 50)  # 5 s to prefill, and 0.5 s to read from another node.


class Fleet:
    def __init__(self, names="abc", cache=CACHE, slots=8):
        self.view, self.speeds, self.now_s = PrefixIndex(), {}, 0.0
        self.router = Router(self.view, self.speeds)
        self._cache, self._slots = cache, slots
        for name in names:
            self.join(name)

    def join(self, name, tokens_per_s=1000, **others):
        self.speeds[name.upper()] = ReadSpeeds([2e9], 1e9)
        self.router.update(
            name,
            Heartbeat(ReplicaInfo(name.upper(), self._cache, {}, self._slots, 0.05), tokens_per_s, **others),
            self.now_s,
        )

    def hold(self, node, keys, tier=0):
        self.view.apply(node, ShardEvents("", 0, None, [Change(tier, keys, [])]))

    def send(self, keys, *, ends=True):
        route = self.router.assign(Prompt(100 * len(keys), lambda info: keys), self.now_s)
        if ends:
            self.now_s += route.expected_s
            self.router.end(route, self.now_s)
        return route


@pytest.mark.parametrize("tier", [0, 1])
def test_a_request_goes_to_the_node_that_holds_its_prefix(tier):
    fleet = Fleet()
    fleet.hold("B", DOCUMENT, tier)
    route = fleet.send(chain("question", 1, DOCUMENT))
    assert (route.replica.id, route.holders, route.work_s) == ("b", [], pytest.approx(0.1))


@pytest.mark.parametrize(
    ("busy_s", "remote_rate", "expected"), [(0.2, 1e9, "b"), (4, 1e9, "a"), (20, 1e7, "b"), (400, 1e7, "a")]
)
def test_it_leaves_a_busy_holder_only_when_that_pays(busy_s, remote_rate, expected):
    fleet = Fleet("ab")
    fleet.hold("B", DOCUMENT)
    fleet.join("b", others_running=1, others_work_s=busy_s)
    fleet.speeds["A"] = ReadSpeeds(remote=remote_rate)
    route = fleet.send(DOCUMENT)
    assert (route.replica.id, route.holders) == (expected, ["B"] if expected == "a" else [])


@pytest.mark.parametrize("is_paced", [True, False])
def test_requests_that_share_a_system_prompt_spread_and_reach_a_replica_that_joins(is_paced):
    fleet = Fleet()
    fleet.hold("A", DOCUMENT)
    before = Counter(fleet.send(chain(n, 1, DOCUMENT), ends=is_paced).replica.id for n in range(21))
    fleet.join("d")
    after = Counter(fleet.send(chain(n, 1, DOCUMENT), ends=is_paced).replica.id for n in range(21, 33))
    assert len(before) == 3 and max(before.values()) <= 11
    assert after["d"] >= 2


def test_a_conversation_stays_on_its_replica_even_with_no_pool():
    fleet, keys = Fleet(cache=CacheShape(chunk_tokens=100, capacity_tokens=20_000)), DOCUMENT
    routes = [fleet.send(keys := chain(turn, 3, keys)) for turn in range(12)]
    assert len({route.replica.id for route in routes}) == 1
    assert not any(route.holders for route in routes)


def test_a_prompt_that_is_sent_again_is_copied_only_when_its_replica_is_busy():
    fleet = Fleet()
    fleet.hold("A", DOCUMENT)
    assert {fleet.send(DOCUMENT).replica.id for _ in range(12)} == {"a"}
    assert len({fleet.send(DOCUMENT, ends=False).replica.id for _ in range(8)}) > 1


def test_a_request_waits_for_a_replica_that_is_computing_its_prefix():
    fleet = Fleet()
    first = fleet.send(DOCUMENT, ends=False)
    assert fleet.send(chain("question", 1, DOCUMENT), ends=False).replica is first.replica


def test_no_credit_is_left_for_a_replica_that_is_gone_or_a_prompt_that_was_pushed_out():
    fleet = Fleet("a")
    fleet.send(DOCUMENT)
    assert fleet.send(DOCUMENT).work_s == 0
    fleet.router.remove("a")
    fleet.join("a")
    assert fleet.send(DOCUMENT).work_s == 5
    fleet.send(chain("other", 200))
    assert fleet.send(DOCUMENT).work_s == 5


def test_new_prompts_take_turns_among_like_replicas_and_shun_a_slow_or_silent_one():
    fleet = Fleet("abcd")
    fleet.join("b", tokens_per_s=1100)
    fleet.join("c", tokens_per_s=300)
    fleet.router.avoid("d")
    assert Counter(fleet.send(chain(n, 10)).replica.id for n in range(10)) == {"a": 5, "b": 5}


def test_there_is_no_room_once_the_slots_are_taken_or_the_prefill_queue_is_long():
    for keys, slots, expected in ((1, 3, 6), (50, 100, 4)):
        fleet, routes = Fleet("ab", slots=slots), []
        while fleet.router.has_room(0):
            routes.append(fleet.send(chain(len(routes), keys), ends=False))
        assert len(routes) == expected
        fleet.router.end(routes[0], 0)
        assert fleet.router.has_room(0)
    assert not Fleet("").router.has_room(0)


def test_prompts_that_need_no_prefill_do_not_pile_up_for_room_on_one_of_a_nodes_replicas():
    fleet, histories = Fleet("a", slots=100), [chain(n, 16) for n in range(2)]
    small = ReplicaInfo("A", CacheShape(root="00", chunk_tokens=100, capacity_tokens=3200), {}, 100, 0.05)
    fleet.router.update("a", Heartbeat(small, 1000), 0)
    routes = [fleet.send(keys, ends=False) for keys in histories]
    fleet.router.update("b", Heartbeat(small, 1000), 0)
    assert fleet.send(histories[0]).replica.id == "b"
    fleet.router.start(routes[0], 0)
    assert fleet.send(histories[1]).replica.id == "a"


@pytest.mark.parametrize(("reply_s", "expected"), [(1, "a"), (600, "b")])
def test_a_prompt_leaves_its_node_when_the_wait_for_room_costs_more_than_the_copy(reply_s, expected):
    fleet, histories = Fleet("ab", slots=100), [chain(n, 80) for n in range(4)]
    fleet.hold("A", [key for keys in histories for key in keys])
    fleet.router.start(earlier := fleet.send(chain("earlier", 1), ends=False), 0)
    fleet.router.end(earlier, reply_s)
    assert "".join(fleet.send(keys, ends=False).replica.id for keys in histories) == "aaa" + expected


def test_a_prefix_that_waiting_prompts_share_takes_room_once():
    fleet = Fleet("a", slots=100)
    routes = [fleet.send(chain(n, 1, DOCUMENT), ends=False) for n in range(20)]
    assert routes[0].replica.turnovers == 0


def test_a_flooding_tenant_is_the_one_that_waits_and_is_shed():
    queue, shed = FairQueue(10), []
    queue.push("quiet", "long ago, when nobody waited", 100_000, None)
    queue.pop()
    for tenant, count in (("flood", 20), ("quiet", 3)):
        for number in range(count):
            queue.push(tenant, (tenant, number), 1, number)
            shed += queue.shed()
    assert Counter(item[0] for item in shed) == {"flood": 13}
    assert [queue.pop()[0] for _ in range(6)] == ["flood", "quiet"] * 3


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 100), st.none() | st.integers(0, 5)), max_size=60))
def test_the_queue_loses_nothing_keeps_its_bound_and_shares_work_evenly(pushes):
    queue, left, served = FairQueue(8), dict(enumerate(pushes)), Counter()
    for number, (tenant, cost, request) in enumerate(pushes):
        queue.push(tenant, number, cost, request)
        for item in queue.shed():
            assert left.pop(item)[2] is not None
    assert len({(tenant, request) for tenant, _, request in left.values() if request is not None}) <= 8
    while (item := queue.pop()) is not None:
        tenant = left[item][0]
        assert item == min(number for number in left if left[number][0] == tenant)
        assert served[tenant] == min(served[other] for other, _, _ in left.values())
        served[tenant] += left.pop(item)[1]
    assert not left
