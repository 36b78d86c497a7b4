"""Seeded histories of stores, loads, evictions, cancels, damage and crashes. `read` checks every byte it accepts."""

import errno
import random
from collections import Counter
from unittest import mock

import pytest
from stepped_pool import CHUNK, ME, SteppedPool, chain, disk_config, serials

from memplane.kvpool.messages import LeaseId
from memplane.kvpool.policy.base import FinishedRequest, Lru
from memplane.kvpool.policy.lifetime import Lifetime
from memplane.kvpool.policy.pins import PinRefused


class Crash(BaseException):
    pass


class History:
    def __init__(self, seed, folder):
        self.rng = rng = random.Random(seed)
        disks = [disk_config(folder / str(index), rng.randint(6, 30)) for index in range(1 + seed % 2)]
        quotas = {"dram": {"small": 5 * CHUNK}, "disk": {"small": 8 * CHUNK}}
        self.pool = SteppedPool(rng.randint(8, 20), disks, rng.choice([Lru, Lifetime]), **quotas)
        self.prompts = [
            ("acme", CHUNK, chain("a", 2)),
            ("acme", 2 * CHUNK, chain("b", 1)),
            ("small", CHUNK, chain("c", 1)),
        ]
        for number in range(24):
            tenant, size, keys = rng.choice(self.prompts)
            self.prompts.append((tenant, size, chain(number, rng.randint(1, 3), keys[: rng.randint(1, len(keys))])))
        self.writers, self.readers, self.seen = [], [], Counter()

    def begin_store(self):
        tenant, size, keys = self.rng.choice(self.prompts)
        self.writers.append((*self.pool.reserve(keys, tenant, num_bytes=size), keys, size))

    def end_store(self):
        if self.writers:
            lease_id, grant, keys, size = self.writers.pop(self.rng.randrange(len(self.writers)))
            is_cancelled = self.rng.random() < 0.15
            self.pool.fill(grant, chain("half-written", len(keys)) if is_cancelled else keys, size)
            self.pool.shard.finish_write(lease_id, publish=not is_cancelled)
            self.pool.shard.end_turn("", FinishedRequest(keys, len(keys) - 1, 32, 10), now_s=self.pool.now_s)

    def begin_load(self):
        _, size, keys = self.rng.choice(self.prompts)
        lease_id, shard, now_s = LeaseId(ME, next(serials)), self.pool.shard, self.pool.now_s
        if (way := self.rng.random()) < 0.2:
            keys = keys[self.rng.randrange(len(keys)) :]
            reply = shard.lease_buffered(lease_id, keys, now_s=now_s)
        else:
            reply = shard.lease(lease_id, keys, now_s=now_s) if way < 0.7 else shard.lookup(keys, now_s=now_s)
        self.readers.append((lease_id, reply.slots, keys, size))

    def end_load(self):
        if self.readers:
            lease_id, *request = self.readers.pop(self.rng.randrange(len(self.readers)))
            self.seen["read"] += self.pool.read(*request)
            self.pool.shard.release(lease_id)

    def disk_reads(self):
        readers = self.rng.choice(self.pool.disks)._io._readers
        for _ in range(min(len(readers.queue), 4)):
            readers.run(self.rng.randrange(len(readers.queue)))
            self.seen["read from disk"] += 1
        self.pool.copies.collect(self.pool.now_s)

    def disk_writes(self):
        self.pool.write_batch(self.rng.choice(self.pool.disks))

    def wait(self):
        self.pool.wait(self.rng.expovariate(1 / 1.5))

    def pin(self):
        try:
            self.pool.pin(self.rng.choice(self.prompts)[2], 5)
        except PinRefused:
            self.seen["pins refused"] += 1

    def damage(self):
        with self.rng.choice(self.pool.disks).files.path(0).open("r+b") as file:
            file.seek(self.rng.randrange(8 * CHUNK))
            file.write(b"?") if self.rng.random() < 0.8 else file.truncate()

    def fail_in_mid_batch(self):
        disk, error = self.rng.choice(self.pool.disks), self.rng.choice([Crash(), OSError(errno.ENOSPC, "full")])
        owner, name = self.rng.choice([(disk.files, "write"), (disk._io._manifest, "append")])
        real = getattr(owner, name)

        def sometimes(*arguments):
            if self.rng.random() < 0.5:
                raise error
            real(*arguments)

        try:
            with mock.patch.object(owner, name, sometimes):
                self.pool.write_batch(disk)
        except Crash:
            self.crash()

    def crash(self):
        self.writers, self.readers = [], []
        self.pool.restart()


WEIGHTS = {"begin_store": 20, "end_store": 30, "begin_load": 12, "end_load": 16, "disk_reads": 20, "disk_writes": 16}
WEIGHTS |= {"wait": 8, "pin": 1, "damage": 0.6, "fail_in_mid_batch": 1, "crash": 0.4}


@pytest.mark.parametrize("seed", range(24))
def test_no_read_returns_another_keys_bytes_and_no_room_leaks(seed, tmp_path):
    history = History(seed, tmp_path)
    pool = history.pool
    for step in history.rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=1500):
        getattr(history, step)()
        for tier in (pool.dram, *pool.disks):
            assert tier.used_bytes <= tier.capacity_bytes
            assert not tier.is_over_quota("small", 0)
            assert all(chunk.parent is None or tier.has(chunk.parent) for chunk in tier.chunks.values())
    assert history.seen["read"] > 50 and history.seen["read from disk"] > 0

    while history.writers or history.readers:
        history.end_store()
        history.end_load()
    pool.settle()
    pool.wait(100)
    pool.settle()
    for tier in (pool.dram, *pool.disks):
        chunks = tier.chunks.values()
        assert not tier.unready and not any(chunk.num_holds for chunk in chunks)
        assert tier.used_bytes == sum(chunk.num_bytes + tier.overhead_bytes for chunk in chunks)
        assert set(tier.leaves) == {chunk for chunk in chunks if chunk.children is None}
