"""Three shards read and write a shared tier that fails at random, among purges and restarts of its coordinator."""

import errno
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from shared_fleet import Fleet
from stepped_pool import chain
from waiting import until

from memplane.kvpool.shared.store import SegmentStore
from memplane.storage.database import open_database

pytestmark = [pytest.mark.slow, pytest.mark.soak]
CHUNK, CAPACITY = 256 << 10, 96 << 20


def flaky(real, stopped):
    def call(*arguments):
        time.sleep(random.random() * 0.005)
        if stopped.is_set() or random.random() > 0.03:
            return real(*arguments)
        if random.random() < 0.5:  # Only the answer is lost.
            real(*arguments)
        raise OSError(errno.EIO, "failed")

    return call


def test_no_read_is_wrong_no_confirmed_purge_leaves_a_chunk_and_no_slot_leaks(tmp_path, monkeypatch):
    for name in ("writer.IDLE_S", "circuit_breaker.RETRY_S", "circuit_breaker.LATE_WRITE_S"):
        monkeypatch.setattr(f"memplane.kvpool.shared.{name}", 0.02)
    stopped, rng, prompts = threading.Event(), random.Random(0), [chain("system", 3)]
    for method in ("write", "read", "delete"):
        monkeypatch.setattr(SegmentStore, method, flaky(getattr(SegmentStore, method), stopped))

    def work(node):
        while not stopped.is_set():
            node.get(earlier := rng.choice(prompts[-12:]))
            prompt = chain(rng.random(), rng.choice([1, 3, 8, 50]), earlier[: rng.randint(0, min(len(earlier), 60))])
            prompts.append(prompt)
            node.put(prompt, rng.choice([5, 1000]))

    section = {"url": str(tmp_path / "shared"), "capacity": CAPACITY}
    with Fleet(tmp_path, section, open_database(tmp_path / "memplane.db")) as fleet, ThreadPoolExecutor() as threads:
        disks = [{"path": tmp_path / "disk", "capacity": "48MiB"}]
        nodes = [fleet.add(CHUNK), fleet.add(CHUNK), fleet.add(CHUNK, disks=disks)]
        workers, pending, gone = [threads.submit(work, node) for node in nodes], {}, set()
        try:
            for _ in range(200):
                time.sleep(0.05)
                fleet.sweep()
                assert fleet.stored_bytes() <= CAPACITY
                if rng.random() < 0.15:
                    key = rng.choice(rng.choice(prompts[-8:]))
                    pending[fleet.purge([key], scrubs=rng.random() < 0.5)] = key
                if rng.random() < 0.02:
                    fleet.restart_coordinator()
                for number in [number for number in pending if not fleet.log.nodes_behind(number)]:
                    key = pending.pop(number)
                    gone.update(each for keys in list(prompts) if key in keys for each in keys[keys.index(key) :])
                    assert gone.isdisjoint(fleet.stored_keys())
        finally:
            stopped.set()
        for worker in workers:
            worker.result()
        until(lambda: fleet.sweep() or not fleet.log.nodes_behind(fleet.log.latest()))
        assert gone and all(node.view["bytes_read"] for node in nodes)
        for dram in (node.server.shard.dram for node in nodes):
            until(lambda dram=dram: not (dram.passing or dram.lingering or dram.unready))
            until(lambda dram=dram: not any(chunk.num_holds for chunk in list(dram.chunks.values())))
