import itertools
import subprocess

import numpy as np
import pytest

from memplane.kvpool.messages import Ticket
from memplane.kvpool.process import Process, _stat
from memplane.kvpool.shard import LEASE_S, Shard
from memplane.kvpool.slab import MIN_SLOT_BYTES, Slab

ME, OTHER = Process(1, 1), Process(2, 2)
serials = itertools.count()


def chain(name, length):
    return [f"{name}{index}".encode() for index in range(length)]


@pytest.fixture
def shard():
    return Shard([Slab(np.zeros(6 * MIN_SLOT_BYTES + 10_000, np.uint8))])  # Six chunks.


def reserve(shard, keys, now_s=0, parent=None, owner=ME, num_bytes=MIN_SLOT_BYTES):
    ticket = Ticket(owner, next(serials))
    return ticket, shard.reserve(ticket, parent, keys, num_bytes, now_s=now_s)


def store(shard, keys, now_s=0, **options):
    ticket, grant = reserve(shard, keys, now_s, **options)
    shard.finish_write(ticket, publish=True)
    return len(grant.slots)


def held(shard, keys, now_s=0):
    return len(shard.lookup(keys, now_s=now_s).slots)


def test_a_chunk_is_seen_only_once_published_and_is_written_once(shard):
    ticket, _ = reserve(shard, chain("a", 2))
    assert shard.lookup(chain("a", 2), now_s=0).more_coming
    assert (held(shard, chain("a", 2)), store(shard, chain("a", 3))) == (0, 0)
    shard.finish_write(ticket, publish=True)
    assert (held(shard, chain("a", 3)), store(shard, chain("a", 3))) == (2, 1)


def test_tails_of_the_least_recently_used_prefix_leave_first(shard):
    store(shard, chain("a", 3), 0)
    store(shard, chain("b", 3), 1)
    held(shard, chain("a", 3), 2)
    store(shard, chain("c", 2), 3)
    assert [held(shard, chain(name, 3), 4) for name in "abc"] == [3, 1, 2]


def test_a_prompt_longer_than_the_pool_keeps_its_head(shard):
    assert store(shard, chain("a", 9)) == held(shard, chain("a", 9)) == 6


def test_a_chunk_whose_parent_is_gone_or_that_fits_no_slab_evicts_nothing(shard):
    store(shard, chain("a", 6))
    assert store(shard, chain("b", 2), parent=b"gone") == store(shard, [b"c"], num_bytes=1 << 30) == 0
    assert held(shard, chain("a", 6)) == 6


def test_a_lease_keeps_a_prefix_until_it_expires(shard):
    store(shard, chain("a", 6))
    shard.lease(Ticket(ME, -1), chain("a", 4), now_s=0)
    assert store(shard, chain("b", 6), 1) == 2
    shard.reap(lambda process: True, now_s=LEASE_S)
    assert store(shard, chain("c", 6), LEASE_S) == 6


def test_only_its_writers_death_ends_a_reservation(shard):
    reserve(shard, chain("a", 6), owner=OTHER)
    shard.reap(lambda process: True, now_s=1e9)
    assert store(shard, chain("b", 1), 1e9) == 0
    shard.reap(lambda process: process != OTHER, now_s=1e9)
    assert shard.usage().used_bytes == held(shard, chain("a", 6), 1e9) == 0


def test_a_stopped_process_is_alive_and_a_dead_one_is_not():
    with subprocess.Popen(["sleep", "60"]) as child:
        process = Process(child.pid, int(_stat(child.pid)[19]))
        child.send_signal(19)
        assert process.is_alive()
        assert not Process(child.pid, process.start_tick + 1).is_alive()
        child.kill()
    assert not process.is_alive()
