"""Disk tiers on real files, stepped by hand."""

import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest
from stepped_pool import CHUNK, ME, SteppedPool, chain, disk_config

from memplane.kvpool.index.keys import part_keys
from memplane.kvpool.messages import LeaseId
from memplane.kvpool.policy.base import FinishedRequest, Lru
from memplane.kvpool.tiers import manifest
from memplane.kvpool.tiers.copies import STALL_S
from memplane.kvpool.tiers.flush import Flush
from memplane.kvpool.tiers.manifest import DiskError
from memplane.kvpool.tiers.placement import IDLE_S
from memplane.kvpool.tiers.slab import PAGE_BYTES

A, B = chain("a", 4), chain("b", 4)
ON_DISK = CHUNK + PAGE_BYTES


@pytest.fixture
def pool(tmp_path):
    """It has just restarted, with A and B on its disk."""
    pool = SteppedPool(8, [disk_config(tmp_path, 24)])
    for keys in (A, B):
        pool.store(keys)
        assert pool.flush() == 0
    pool.restart()
    return pool


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_chunks_that_leave_dram_come_back_from_disk(tmp_path):
    pool = SteppedPool(6, [disk_config(tmp_path, 24)])
    for number in range(5):
        assert pool.store(chain(number, 4)) == 4
    assert not pool.shard.lookup(chain(0, 4), now_s=pool.now_s).slots
    assert [pool.load(chain(number, 4)) for number in range(5)] == [4] * 5
    assert pool.tier(1)["bytes_written"] == 20 * CHUNK  # Each only once.


def test_a_restart_finds_its_chunks_without_reading_them(pool):
    assert (pool.held(A), pool.held(B), pool.tier(1)["bytes_read"]) == (4, 4, 0)
    assert (pool.load(A), pool.load(B)) == (4, 4)


def test_an_idle_chunk_reaches_a_disk_with_room_before_any_crash(tmp_path):
    pool = SteppedPool(32, [disk_config(tmp_path, 24)])
    pool.store(A)
    pool.wait(IDLE_S / 2)
    assert pool.shard.describe()["pending_writes"] == 0
    pool.wait(IDLE_S)
    pool.settle()
    pool.restart()
    assert pool.load(A) == 4


def test_chunks_sink_to_the_slow_disk_and_rise_when_read_twice(tmp_path):
    pool = SteppedPool(4, [disk_config(tmp_path / "fast", 16), disk_config(tmp_path / "slow", 64)])

    def flood(name, count):
        for number in range(count):
            pool.store(chain((name, number), 4))
            pool.wait(1)
            pool.settle()

    pool.store(A)
    flood("x", 8)
    fast, slow = pool.disks
    for reads_so_far in range(2):
        assert (fast.count_ready(A), slow.count_ready(A), pool.load(A)) == (0, 4, 4), reads_so_far
        pool.wait(1)
        pool.settle()
        flood(reads_so_far, 1)
    assert fast.count_ready(A) == 4


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize(
    ("damage", "num_left"),
    [
        (lambda path: flip(path, 2 * ON_DISK + 777), 2),
        (lambda path: flip(path, ON_DISK - 1), 0),
        (lambda path: os.truncate(path, ON_DISK + 100), 1),
        (Path.unlink, 0),
    ],
)
@pytest.mark.parametrize("while_stopped", [False, True])
def test_a_damaged_file_is_a_miss_and_the_chunks_are_stored_again(pool, tmp_path, damage, num_left, while_stopped):
    damage(tmp_path / "chunks-0000.kv")
    if while_stopped:
        pool.restart()
    assert (pool.load(A), pool.held(A)) == (num_left, num_left)
    assert while_stopped or pool.tier(1)["failed_reads"]
    pool.store(A)
    assert pool.flush() == 0
    pool.restart()
    assert pool.load(A) == 4


def test_a_stalled_read_is_a_counted_miss_and_its_late_bytes_land_in_no_reused_slot(pool):
    grant = pool.shard.lease(lease_id := LeaseId(ME, 0), A, now_s=pool.now_s)
    stuck, read = pool.disks[0]._io._readers.queue.pop(0)
    stuck.set_running_or_notify_cancel()
    pool.shard.release(lease_id)
    pool.wait(STALL_S["read"] + 1)
    assert (pool.read(grant.slots, A), pool.held(B), pool.tier(1)["stalls"]) == (0, 0, 1)
    assert pool.store(other := chain("c", 7)) == 7
    stuck.set_result(read())
    pool.settle()
    assert (pool.load(other), pool.load(A)) == (7, 4)


def test_behind_a_stalled_writer_dram_goes_on_taking_chunks(pool):
    for number in range(8):
        pool.wait(STALL_S["write"] / 2)
        if (writes := pool.copies.writes()) and not writes[0].running():
            writes[0].set_running_or_notify_cancel()  # And it never returns.
        lease_id, grant = pool.reserve(chain(number, 4))
        pool.shard.finish_write(lease_id, publish=True)
    assert (len(grant.slots), pool.tier(1)["stalls"], pool.shard.describe()["pending_writes"]) == (4, 1, 0)


def test_three_times_the_capacity_keeps_the_cap_and_every_advertised_key_reads_back(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "_SLACK_BYTES", 2000)
    pool = SteppedPool(8, [config := disk_config(tmp_path, 24)])
    prefixes = [chain(number, 3) for number in range(60)]
    for number, keys in enumerate(prefixes):
        assert pool.store(keys) == 3
        assert folder_bytes(tmp_path) <= config.capacity
        if number % 25 == 24:
            pool.restart()
    assert (tmp_path / "manifest.arrows").stat().st_size < 10_000
    pool.restart()
    advertised = [pool.held(keys) for keys in prefixes]
    assert sum(advertised) == 24
    assert [pool.load(keys) for keys in prefixes] == advertised


def test_a_smaller_capacity_keeps_what_still_fits(pool, tmp_path):
    pool.disk_configs = [config := disk_config(tmp_path, 6)]
    pool.restart()
    assert (pool.load(A), pool.load(B)) == (4, 2)
    assert (tmp_path / "chunks-0000.kv").stat().st_size <= config.capacity - (1 << 20)


def test_a_flush_says_what_did_not_fit_and_keeps_the_newest(tmp_path):
    pool = SteppedPool(32, [disk_config(tmp_path, 5)])
    pool.store(A)
    pool.store(B)
    assert pool.flush() == 3
    pool.restart()
    assert (pool.load(A), pool.load(B)) == (1, 4)


def test_a_flush_to_a_full_disk_does_not_evict_its_own_writes(tmp_path):
    class NewestFirst(Lru):
        def worth(self, visit, now_s):
            return -visit.used_s

    pool = SteppedPool(32, [disk_config(tmp_path, 8)], NewestFirst)
    pool.store(chain("old", 8))
    pool.flush()
    pool.restart()
    pool.store(A)
    pool.store(B)
    assert pool.flush() == 0
    assert not any(chunk.num_holds for chunk in pool.disks[0].chunks.values())
    pool.restart()
    assert (pool.load(A), pool.load(B)) == (4, 4)


def test_a_flush_waits_for_a_store_that_is_under_way(tmp_path):
    pool = SteppedPool(32, [disk_config(tmp_path, 8)])
    lease_id, grant = pool.reserve(A)
    flush = Flush(pool.shard.placement, pool.now_s)
    assert not flush.advance(pool.now_s)
    pool.fill(grant, A)
    pool.shard.finish_write(lease_id, publish=True)
    while not flush.advance(pool.now_s):
        pool.settle()
    assert (flush.count_unwritten(), pool.tier(1)["chunks"]) == (0, 4)


def test_the_daily_budget_holds_across_a_restart_and_renews_the_next_day(tmp_path):
    pool = SteppedPool(32, [disk_config(tmp_path, 24, daily_writes=6 * ON_DISK)])
    pool.store(A)
    assert pool.flush() == 0
    pool.restart()
    pool.store(B)
    assert pool.flush() == 2
    pool.wait(24 * 3600)
    assert pool.flush() == 0


def test_a_tenants_disk_quota_spares_the_others(tmp_path):
    pool = SteppedPool(4, [disk_config(tmp_path, 12)], disk={"noisy": 4 * CHUNK})
    pool.store(A)
    for number in range(6):
        pool.store(chain(number, 4), tenant="noisy")
    pool.restart()
    assert pool.disks[0].tenant_bytes == {"acme": 4 * CHUNK, "noisy": 4 * CHUNK}


def test_a_quota_that_was_lowered_holds_after_the_restart(pool):
    pool.quotas["disk"] = {"acme": 5 * CHUNK}
    pool.restart()
    assert (pool.load(A), pool.load(B)) == (1, 4)


@pytest.mark.parametrize(("num_allowed", "num_loaded"), [(0, 0), (1, 4)])
def test_a_load_needs_room_for_one_chunk_in_its_tenants_dram(pool, num_allowed, num_loaded):
    pool.quotas["dram"] = {"acme": num_allowed * CHUNK}
    pool.restart()
    assert pool.held(A) == pool.load(A) == num_loaded


def test_a_flush_does_not_wait_for_others_writes_on_behalf_of_a_tenant_with_no_disk(tmp_path):
    pool = SteppedPool(32, [disk_config(tmp_path, 24)], disk={"none": 0})
    pool.store(A, tenant="none")
    flush = Flush(pool.shard.placement, pool.now_s)
    pool.store(B)
    pool.wait(IDLE_S + 1)
    assert not flush.advance(pool.now_s)
    pool.settle()
    pool.store(chain("c", 4))
    pool.wait(IDLE_S + 1)
    assert pool.copies.writes() and flush.advance(pool.now_s)
    assert flush.count_unwritten() == 4


def test_a_restart_remembers_what_was_used_last(tmp_path):
    pool = SteppedPool(4, [disk_config(tmp_path, 8)])
    for keys in (A, B):
        pool.store(keys)
        pool.flush()
    pool.shard.placement.record(FinishedRequest(A, 4, 1, 1), pool.now_s + 1)
    pool.now_s += 2
    pool.flush()
    pool.restart()
    pool.store(chain("c", 4))
    pool.flush()
    pool.restart()
    assert (pool.held(A), pool.held(B)) == (4, 0)


def test_a_pinned_prefix_reaches_the_disk_too(tmp_path):
    pool = SteppedPool(32, [disk_config(tmp_path, 24)])
    pool.store(A)
    pool.pin(A, 600)
    pool.wait(IDLE_S + 1)
    pool.settle()
    pool.restart()
    assert pool.load(A) == 4


def test_a_hold_keeps_every_part_of_a_prompt_through_a_flood_and_later_fetches_it_from_disk(tmp_path):
    pool = SteppedPool(32, [disk_config(tmp_path, 200)])
    parts = [A, part_keys(A, 1)]

    def in_dram_after_flood(seed):
        pool.flush()
        pool.store(chain(seed, 32))
        return [pool.shard.dram.count_ready(keys) for keys in parts]

    for keys in parts:
        pool.store(keys)
    pool.pin(A, 60, "workflow", num_parts=2, waits=False)
    assert in_dram_after_flood("first") == [4, 4]
    pool.wait(61)
    assert in_dram_after_flood("second") == [0, 0]
    pool.flush()
    pool.pin(A, 60, "workflow", num_parts=2, waits=False)
    pool.settle()
    assert [pool.shard.dram.count_ready(keys) for keys in parts] == [4, 4]
    pool.shard.unpin("workflow")
    assert pool.tier(0)["pinned_bytes"] == 0


def test_a_manifest_that_is_removed_is_noticed_and_begun_again(pool, tmp_path):
    pool.load(A)
    (tmp_path / "manifest.arrows").unlink()
    pool.store(longer := chain("c", 2, A))
    assert pool.flush() == 6 and pool.tier(1)["failed_writes"]
    assert pool.flush() == 0
    pool.restart()
    assert pool.load(longer) == 6


def test_a_compaction_that_cannot_read_loses_nothing(pool, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "_SLACK_BYTES", -(1 << 20))
        patch.setattr(Path, "read_bytes", mock.Mock(side_effect=OSError("too many open files")))
        for name in "cd":
            pool.store(chain(name, 4))
            pool.flush()
    pool.restart()
    assert [pool.load(keys) for keys in (A, B, chain("c", 4), chain("d", 4))] == [4] * 4


def test_two_shards_cannot_open_one_folder(pool, tmp_path):
    with pytest.raises(DiskError, match="Another shard is using"):
        SteppedPool(4, [disk_config(tmp_path, 24)])
    assert pool.load(A) == 4


def test_a_newer_format_is_refused_and_left_as_it_is(pool, tmp_path):
    pool.close()
    newer = pa.schema([("other", pa.int8())], {"memplane.disk.version": "2"}).serialize().to_pybytes()
    (tmp_path / "manifest.arrows").write_bytes(newer)
    before = folder_bytes(tmp_path)
    with pytest.raises(DiskError, match="newer memplane"):
        SteppedPool(4, [disk_config(tmp_path, 1)])
    assert folder_bytes(tmp_path) == before


def test_the_manifest_opens_with_arrow_alone(pool, tmp_path):
    table = pa.ipc.open_stream((tmp_path / "manifest.arrows").read_bytes()).read_all()
    parents = {row["key"]: row["parent"] for row in table.to_pylist()}
    assert parents == dict(zip(A + B, [None, *A[:3], None, *B[:3]], strict=True))


def test_a_folder_of_format_version_1_opens(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("disk_v1.tar.gz"), tmp_path)
    assert SteppedPool(4, [disk_config(tmp_path, 24)]).load(A) == 4


def test_a_manifest_cut_or_damaged_anywhere_opens_and_yields_no_wrong_bytes(pool, tmp_path):
    path, rng, totals = tmp_path / "manifest.arrows", random.Random(0), set()
    sound = path.read_bytes()
    for trial in range(300):
        path.write_bytes(sound[: rng.randrange(len(sound))] if trial % 3 == 0 else sound)
        if trial % 3:
            flip(path, rng.randrange(len(sound)))
        pool.restart()
        totals.add(pool.load(A) + pool.load(B))
    assert totals > {0, 4, 8}
    path.write_bytes(sound[:-20])
    pool.restart()
    pool.store(other := chain("c", 2))
    pool.flush()
    pool.restart()
    assert (pool.load(A), pool.load(other)) == (4, 2)


def test_one_tenants_long_store_leaves_another_its_bounce_buffer(tmp_path):
    pool = SteppedPool(64, [disk_config(tmp_path, 100)], dram={"small": 4 * CHUNK})
    big, small = chain("big", 80), chain("small", 9)
    pool.store(big[:70])
    pool.store(small[:6], tenant="small")
    assert len(pool.reserve(big)[1].slots) == 4 and len(pool.reserve(small, "small")[1].slots) == 1
