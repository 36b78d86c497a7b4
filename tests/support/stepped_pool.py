"""A real shard with real files, whose clock and disk threads move only when a test moves them."""

import itertools
import threading
from concurrent.futures import Future
from unittest import mock

import numpy as np
from blake3 import blake3

from memplane.kvpool.config import DiskConfig
from memplane.kvpool.messages import LeaseId, Pin, StoreRequest
from memplane.kvpool.policy.base import Lru
from memplane.kvpool.process import Process
from memplane.kvpool.shard import Shard
from memplane.kvpool.tiers import disk_io
from memplane.kvpool.tiers.copies import Copies
from memplane.kvpool.tiers.disk import Disk, start_copy
from memplane.kvpool.tiers.disk_files import aligned_buffer
from memplane.kvpool.tiers.dram import Dram
from memplane.kvpool.tiers.flush import Flush
from memplane.kvpool.tiers.placement import Placement
from memplane.kvpool.tiers.slab import MIN_SLOT_BYTES, PAGE_BYTES, Slab

CHUNK = MIN_SLOT_BYTES
ME = Process(1, 1)
serials = itertools.count()


def chain(name, length, after=()):
    keys = list(after)
    for _ in range(length):
        keys.append(blake3(b"".join(keys[-1:]) + str(name).encode()).digest(16))
    return keys


def content(key, num_bytes=CHUNK):
    return np.tile(np.frombuffer(key, np.uint8), num_bytes // len(key))


def disk_config(folder, num_chunks, **settings):
    """Past the configuration's checks, which would refuse a disk so small."""
    capacity = (num_chunks * (CHUNK + PAGE_BYTES) + (1 << 20) + 256) * 256 // 255
    return DiskConfig.model_construct(path=folder, capacity=capacity, **settings)


class _Readers:
    def __init__(self, *_):
        self.queue = []

    def submit(self, read):
        self.queue.append((future := Future(), read))
        return future

    def run(self, index):
        future, read = self.queue.pop(index)
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(read())
            except disk_io.Unreadable as error:
                future.set_exception(error)


class SteppedPool:
    def __init__(self, dram_chunks, disks=(), policy=Lru, **quotas):
        self.dram_chunks, self.disk_configs, self.make_policy, self.quotas = dram_chunks, disks, policy, quotas
        self.now_s, self.disks, self.is_alive = 1e9, [], lambda process: True
        self.restart()

    def restart(self):
        """As after SIGKILL: what was queued is never done."""
        self.close()
        policy, self.slab = self.make_policy(), Slab(aligned_buffer(self.dram_chunks * CHUNK + PAGE_BYTES))
        with mock.patch.object(disk_io, "ThreadPoolExecutor", _Readers), mock.patch.object(threading.Thread, "start"):
            self.disks = [
                Disk(f"disk-{index}", config, policy, self.quotas.get("disk", {}), self.now_s)
                for index, config in enumerate(self.disk_configs)
            ]
        self.dram = Dram(policy, [self.slab], self.quotas.get("dram", {}))
        self.copies = Copies(self.dram, start_copy, lambda: None)
        self.shard = Shard(Placement(self.dram, self.disks, policy, self.copies), self.quotas.get("pinned", {}))

    def close(self):
        for disk in self.disks:
            disk.files.close()

    def write_batch(self, disk):
        with mock.patch.object(disk_io, "YIELD_TO_READS_S", 0), mock.patch("os.fdatasync"):
            if disk._io._writes:
                disk._io._write_next()
        self.copies.collect(self.now_s)

    def settle(self):
        self.copies.collect(self.now_s)
        while busy := [disk for disk in self.disks if disk._io._writes or disk._io._readers.queue]:
            while busy[0]._io._readers.queue:
                busy[0]._io._readers.run(0)
            self.write_batch(busy[0])

    def wait(self, seconds):
        self.now_s += seconds
        self.shard.maintain(self.is_alive, now_s=self.now_s)
        self.copies.collect(self.now_s)

    def reserve(self, keys, tenant="acme", parent=None, owner=ME, num_bytes=CHUNK):
        lease_id = LeaseId(owner, next(serials))
        return lease_id, self.shard.reserve(lease_id, StoreRequest(tenant, parent, keys, num_bytes), now_s=self.now_s)

    def fill(self, grant, keys, num_bytes=CHUNK):
        for key, slot in zip(keys[grant.first :], grant.slots, strict=False):
            self.slab.data[slot.offset :][:num_bytes] = content(key, num_bytes)

    def store(self, keys, **options):
        """Returns how many chunks it wrote."""
        self.now_s += 0.001
        count = 0
        while True:
            lease_id, grant = self.reserve(keys, **options)
            self.fill(grant, keys)
            self.shard.finish_write(lease_id, publish=True)
            self.settle()
            count += len(grant.slots)
            if not grant.more_coming or not self.disks:
                return count

    def held(self, keys):
        self.now_s += 0.001
        return self.shard.lookup(keys, now_s=self.now_s).num_chunks

    def read(self, slots, keys, num_bytes=CHUNK):
        """How many chunks a reader would accept. Each of those must hold its key's bytes."""
        for count, (key, slot) in enumerate(zip(keys, slots, strict=False)):
            if self.slab.generation(slot.offset) != slot.generation:
                return count
            assert np.array_equal(self.slab.data[slot.offset :][:num_bytes], content(key, num_bytes))
        return len(slots)

    def load(self, keys, num_bytes=CHUNK):
        self.now_s += 0.001
        lease_id = LeaseId(ME, next(serials))
        while (grant := self.shard.lease(lease_id, keys, now_s=self.now_s)).more_coming:
            self.settle()
        self.settle()
        count = self.read(grant.slots, keys, num_bytes)
        self.shard.release(lease_id)
        while count < len(keys):
            grant = self.shard.lease_buffered(lease_id, keys[count:], now_s=self.now_s)
            self.settle()
            num_read = self.read(grant.slots, keys[count:], num_bytes)
            self.shard.release(lease_id)
            if not num_read:
                break
            count += num_read
        return count

    def pin(self, keys, ttl_s, name=None, num_parts=1, **options):
        """Unless it is given a name, it is known by its last key."""
        return self.shard.pin(Pin(name or keys[-1].hex(), keys, num_parts, ttl_s, **options), now_s=self.now_s)

    def flush(self):
        flush = Flush(self.shard.placement, self.now_s)
        while not flush.advance(self.now_s):
            self.now_s += 0.1
            self.settle()
        return flush.count_unwritten()

    def tier(self, index):
        return self.shard.describe()["tiers"][index]
