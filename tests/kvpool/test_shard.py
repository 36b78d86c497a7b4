"""The shard with DRAM alone."""

import subprocess

import pytest
from stepped_pool import CHUNK, ME, SteppedPool, chain

from memplane.kvpool.messages import LeaseId
from memplane.kvpool.policy.base import FinishedRequest, Lru
from memplane.kvpool.policy.pins import PinRefused
from memplane.kvpool.process import Process, _stat
from memplane.kvpool.shard import LEASE_S

OTHER = Process(2, 2)


@pytest.fixture
def pool():
    return SteppedPool(6)


def test_a_chunk_is_seen_only_once_published_and_is_written_once(pool):
    lease_id, _ = pool.reserve(chain("a", 2))
    assert pool.shard.lookup(chain("a", 2), now_s=pool.now_s).more_coming
    assert (pool.held(chain("a", 2)), pool.store(chain("a", 3))) == (0, 0)
    pool.shard.finish_write(lease_id, publish=True)
    assert (pool.held(chain("a", 3)), pool.store(chain("a", 3))) == (2, 1)


def test_tails_of_the_least_recently_used_prefix_leave_first(pool):
    pool.store(chain("a", 3))
    pool.store(chain("b", 3))
    pool.held(chain("a", 3))
    pool.store(chain("c", 2))
    assert [pool.held(chain(name, 3)) for name in "abc"] == [3, 1, 2]


def test_a_prompt_longer_than_the_pool_keeps_its_head(pool):
    assert pool.store(chain("a", 9)) == pool.held(chain("a", 9)) == 6


def test_a_chunk_whose_parent_is_gone_or_that_fits_no_slab_evicts_nothing(pool):
    pool.store(chain("a", 6))
    assert pool.store(chain("b", 2), parent=b"gone") == pool.store([b"c"], num_bytes=1 << 30) == 0
    assert pool.held(chain("a", 6)) == 6


def test_a_lease_keeps_a_prefix_until_it_expires(pool):
    pool.store(chain("a", 6))
    pool.shard.lease(LeaseId(ME, -1), chain("a", 4), now_s=pool.now_s)
    assert pool.store(chain("b", 6)) == 2
    pool.wait(LEASE_S)
    assert pool.store(chain("c", 6)) == 6


def test_only_its_writers_death_ends_a_reservation(pool):
    pool.reserve(chain("a", 6), owner=OTHER)
    pool.wait(1e6)
    assert pool.store(chain("b", 1)) == 0
    pool.is_alive = lambda process: process != OTHER
    pool.wait(1)
    assert pool.dram.used_bytes == pool.held(chain("a", 6)) == 0


def test_a_stopped_process_is_alive_and_a_dead_one_is_not():
    with subprocess.Popen(["sleep", "60"]) as child:
        process = Process(child.pid, int(_stat(child.pid)[19]))
        child.send_signal(19)
        assert process.is_alive()
        assert not Process(child.pid, process.start_tick + 1).is_alive()
        child.kill()
    assert not process.is_alive()


def test_a_tenant_at_its_quota_evicts_only_its_own_chunks():
    pool = SteppedPool(6, dram={"noisy": 3 * CHUNK, "banned": 0})
    pool.store(chain("a", 3))
    assert [pool.store(chain(number, 4), tenant="noisy") for number in range(3)] == [3, 3, 3]
    assert pool.store(chain("b", 1), tenant="banned") == 0
    assert (pool.held(chain("a", 3)), pool.held(chain(2, 4))) == (3, 3)


def test_a_pin_outlasts_a_flood_and_frees_its_room_when_it_expires():
    pool = SteppedPool(12)
    pool.store(keys := chain("a", 3))
    pool.pin(keys, 30)
    pool.pin(keys, 60)
    pool.wait(45)
    assert (pool.store(chain("flood", 12)), pool.load(keys)) == (9, 3)
    pool.wait(16)
    assert (pool.store(chain("later", 12)), pool.held(keys), pool.tier(0)["pinned_bytes"]) == (12, 0, 0)


def test_a_pin_past_the_quota_is_refused_and_shared_chunks_count_once():
    pool = SteppedPool(12, pinned={"acme": 4 * CHUNK, "globex": 12 * CHUNK})
    branches = [chain(name, 1, after=chain("head", 2)) for name in "abc"]
    for keys in branches:
        pool.store(keys)
    assert [pool.pin(keys, 60) for keys in branches[:2]] == [3, 3]
    assert pool.pin(chain("absent", 1), 60) == 0
    pool.store(other := chain("other", 3), tenant="globex")
    for keys, ttl_s, message in [
        (branches[2], 60, "raise pool.quotas.acme.pinned"),
        (other, 60, "half of DRAM"),
        (branches[0], 1e9, "TTL"),
    ]:
        with pytest.raises(PinRefused, match=message):
            pool.pin(keys, ttl_s)
    pool.shard.unpin(branches[0][-1].hex())
    pool.pin(branches[2], 60)
    assert pool.tier(0)["pinned_bytes"] == 4 * CHUNK


def test_a_pin_under_the_same_name_replaces_what_it_held_and_a_hold_its_time_too():
    pool = SteppedPool(24)
    pool.store(chain("a", 4))
    pool.store(chain("b", 2))
    pool.pin(chain("a", 4), 60, "name")
    pool.pin(chain("b", 2), 10, "name")
    pool.wait(30)
    assert pool.tier(0)["pinned_bytes"] == 2 * CHUNK
    pool.pin(chain("a", 4), 10, "name", waits=False)
    assert pool.tier(0)["pinned_bytes"] == 4 * CHUNK
    pool.wait(11)
    assert pool.tier(0)["pinned_bytes"] == 0


def test_the_policy_hears_of_a_tool_call_whichever_word_comes_first():
    heard = []

    class Listening(Lru):
        def record(self, turn, now_s):
            heard.append(turn.tool_call)
            return super().record(turn, now_s)

    pool = SteppedPool(6, policy=Listening)
    pool.shard.note_tool_call("early")
    for request in ("early", "late", "none"):
        pool.shard.end_turn(request, FinishedRequest(chain("a", 1), 1, 32, 5), now_s=pool.now_s)
    pool.shard.note_tool_call("late")
    pool.wait(1)
    assert heard == [True, True, False]
