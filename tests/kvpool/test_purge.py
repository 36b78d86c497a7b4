"""Purges and prefetches, on a real shard with real files."""

import pytest
from stepped_pool import CHUNK, ME, SteppedPool, chain, content, disk_config

from memplane.kvpool.messages import LeaseId
from memplane.kvpool.policy import prefetch
from memplane.kvpool.purge import Purge, Purges
from memplane.kvpool.tiers import disk_files

HEAD = chain("head", 2)
SECRET, OTHER = chain("secret", 3, HEAD), chain("other", 2, HEAD)


@pytest.fixture
def pool(tmp_path):
    pool = SteppedPool(16, [disk_config(tmp_path, 32)])
    yield pool
    pool.close()


def settle(pool, purges, *page):
    for _ in range(3):
        purged = purges.apply(page, len(page))
        pool.settle()
    return purged


def is_on_disk(folder, key):
    return any(content(key, 256).tobytes() in path.read_bytes() for path in folder.glob("chunks-*"))


def test_it_takes_what_follows_a_key_from_every_tier_for_good_and_leaves_the_rest(pool):
    pool.store(SECRET), pool.store(OTHER), pool.flush()
    pool.pin(SECRET[:4], 100)
    page = [Purge(1, [SECRET[2]], scrubs=False)]

    assert settle(pool, Purges(pool.shard), *page)[:3] == (1, 1, {1: 3})

    assert (pool.held(SECRET), pool.load(OTHER)) == (2, 4)
    assert (pool.tier(0)["bytes"], pool.tier(0)["pinned_bytes"], pool.store(SECRET)) == (4 * CHUNK, 0, 0)
    pool.restart()
    assert (pool.load(SECRET), pool.load(OTHER)) == (2, 4)


def test_a_store_in_flight_is_not_published_and_a_reader_in_flight_sees_a_miss(pool):
    pool.store(SECRET[:3])
    lease = pool.shard.lease(LeaseId(ME, -1), SECRET, now_s=pool.now_s)
    lease_id, grant = pool.reserve(SECRET)
    Purges(pool.shard).apply([Purge(1, [SECRET[2]], scrubs=False)], 1)
    pool.fill(grant, SECRET)
    pool.shard.finish_write(lease_id, publish=True)
    assert pool.held(SECRET) == pool.read(lease.slots, SECRET) == 2


@pytest.mark.parametrize("has_holes", [True, False])
def test_an_erasure_wipes_copies_that_were_evicted_or_are_being_written(pool, tmp_path, monkeypatch, has_holes):
    if not has_holes:
        monkeypatch.setattr(disk_files, "_PUNCH_HOLE", -1)
    evicted = chain("evicted", 8)
    pool.store(OTHER), pool.store(evicted), pool.flush()
    for tier in (pool.dram, pool.disks[0]):
        tier.remove(tier.chunks[evicted[0]])
    pool.store(SECRET)
    pool.shard.placement.demote(pool.dram, pool.dram.chunks[SECRET[-1]], pool.now_s)
    purges, page = Purges(pool.shard), [Purge(1, [SECRET[2]], scrubs=True)]
    assert purges.apply(page, 1).settled == 0
    pool.settle()
    assert is_on_disk(tmp_path, evicted[-1]) and is_on_disk(tmp_path, SECRET[-1])

    assert settle(pool, purges, *page).settled == 1

    assert not any(is_on_disk(tmp_path, key) for key in evicted + SECRET[2:])
    pool.restart()
    assert pool.load(OTHER) == 4


def test_a_shard_that_was_away_serves_nothing_from_disk_until_it_has_the_whole_log(pool):
    pool.store(SECRET), pool.store(OTHER), pool.flush(), pool.restart()
    pool.shard.placement.is_behind, purges = True, Purges(pool.shard)
    first, second = Purge(1, [], scrubs=False), Purge(2, [SECRET[2]], scrubs=False)
    assert purges.apply([second], 2).applied == 0 and purges.apply([first], 2).applied == 1
    assert pool.load(SECRET) == pool.shard.holding(SECRET, now_s=pool.now_s).num_chunks == 0
    purges.apply([first, second], 2)
    assert (pool.load(SECRET), pool.load(OTHER)) == (2, 4)


@pytest.mark.parametrize("is_clean", [True, False])
def test_a_disk_that_missed_what_the_log_has_dropped_is_emptied(pool, tmp_path, is_clean):
    pool.store(SECRET), pool.flush(), pool.restart()
    gap = Purge(1, [], scrubs=False, clean_disks=["this" if is_clean else "another"])
    assert settle(pool, Purges(pool.shard, ["this"]), gap, Purge(2, [], scrubs=False)).settled == 2
    assert (pool.load(SECRET), is_on_disk(tmp_path, SECRET[-1])) == ((5, True) if is_clean else (0, False))


def test_prefetches_stay_within_their_budget_and_are_counted(pool):
    a, b, c, large = chain("a", 2), chain("b", 2), chain("c", 2), chain("large", 5)
    for keys in (a, b, c, large):
        pool.store(keys)
    pool.flush(), pool.restart()

    def guess(*prefixes):
        pool.wait(1)
        for keys in prefixes:
            pool.shard.prefetch(keys, None, 4 * CHUNK, pool.now_s, now_s=pool.now_s)
        pool.settle()
        return [pool.dram.count_ready(keys) for keys in (a, b, c, large)]

    assert guess(large, a, b, c) == [2, 2, 0, 0]
    assert guess(c) == [0, 2, 2, 0]
    assert pool.held(b) == 2 and pool.shard.prefetches.describe()["waiting_bytes"] == 2 * CHUNK
    pool.wait(prefetch.PATIENCE_S)
    assert pool.shard.prefetches.describe() == {"used_chunks": 2, "wasted_chunks": 4, "waiting_bytes": 0}


def test_a_purge_reaches_the_stores_and_loads_in_a_bounce_buffer(tmp_path):
    pool, stem = SteppedPool(32, [disk_config(tmp_path, 100)]), chain("stem", 40)
    pool.store(chain("other", 2, stem))
    writer, written = pool.reserve(mine := chain("mine", 2, stem))
    pool.fill(written, mine)
    loaded = pool.shard.lease_buffered(LeaseId(ME, -1), others := chain("other", 2, stem)[40:], now_s=pool.now_s)
    pool.settle()
    assert len(written.slots) == pool.read(loaded.slots, others) == 2

    pool.store(chain("third", 1, stem))
    Purges(pool.shard).apply([Purge(1, others[:1], False, [mine[40:]])], 1)
    pool.shard.finish_write(writer, publish=True)
    pool.settle()
    assert (pool.held(mine), pool.read(loaded.slots, others)) == (40, 0)
