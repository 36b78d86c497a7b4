"""The shard with its own threads and clock, used through a Mover as an engine uses it."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from stepped_pool import chain, content
from waiting import until

from memplane.kvpool import mover
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.server import ShardServer
from memplane.kvpool.tiers.disk_files import DiskFiles, aligned_buffer

MIB = 1 << 20


class Engine:
    """Its cache is eight blocks of a mebibyte."""

    block_bytes = MIB

    def __init__(self, folder, capacity="32MiB"):
        config = PoolConfig.model_validate({"policy": "lru", "disks": [{"path": folder, "capacity": capacity}]})
        self.shard = ShardServer(config, [aligned_buffer(17 * MIB)])
        self.cache = np.zeros((8, MIB), np.uint8)
        self.mover = mover.Mover(self.shard, self, 1)

    def attach(self, slab):
        pass

    detach = attach

    def load(self, slab, offsets, block_ids, after):
        for offset, block_id in zip(offsets, block_ids, strict=True):
            self.cache[block_id] = slab[offset : offset + MIB]

    def store(self, slab, offsets, block_ids, after):
        for offset, block_id in zip(offsets, block_ids, strict=True):
            slab[offset : offset + MIB] = self.cache[block_id]

    def put(self, keys):
        self.cache[: len(keys)] = [content(key, MIB) for key in keys]
        self.mover.store("acme", None, keys, range(len(keys)))

    def get(self, keys):
        """How many chunks were advertised, and how many read back."""
        found = self.shard.lookup(keys)
        self.cache[:] = 0
        count = self.mover.load(keys[: found.num_chunks], found, range(found.num_chunks))
        assert all(np.array_equal(self.cache[index], content(keys[index], MIB)) for index in range(count))
        return found.num_chunks, count

    def flush(self):
        return until(lambda: (count := self.shard.flush("test")) is not None and [count], period_s=0.005)[0]

    def disk(self):
        return self.shard.describe()["tiers"][1]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.mover.link.close()
        self.shard.close()


def in_child(function, *arguments, prefix=()):
    code = f"import runpy, sys; runpy.run_path({__file__!r})[{function.__name__!r}](*sys.argv[1:])"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "support")}
    command = [*prefix, sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def fill_until_killed(folder, name):
    engine = Engine(folder)
    for number in range(10_000):
        engine.put(chain((name, number), 4))
        engine.flush()
        print(number, flush=True)


def test_filled_killed_and_restarted_three_times_it_hits_and_keeps_its_cap(tmp_path):
    for name in "abc":
        with in_child(fill_until_killed, tmp_path, name) as child:
            next(line for line in child.stdout if int(line) == 12)
            child.kill()
            last = max([12, *map(int, child.stdout)])
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 32 * MIB
        with Engine(tmp_path) as engine:
            assert engine.get(chain((name, last), 4)) == (4, 4)
            results = [engine.get(chain((name, number), 4)) for number in range(last + 2)]
            assert all(advertised == loaded for advertised, loaded in results)


def overfill(folder):
    """Its file system holds 24 MiB, and its configuration promises a gibibyte."""
    prefixes = [chain(number, 4) for number in range(30)]
    with Engine(folder, "1GiB") as engine:
        for keys in prefixes:
            engine.put(keys)
            assert engine.get(keys) == (4, 4)
        engine.flush()
        assert engine.disk()["failed_writes"] and engine.disk()["bytes_written"] > 48 * MIB
    with Engine(folder, "1GiB") as engine:
        results = [engine.get(keys) for keys in prefixes]
        assert all(advertised == loaded for advertised, loaded in results) and results[-1] == (4, 4)


def test_on_a_really_full_file_system_it_reuses_the_room_that_it_has(tmp_path):
    mount = 'mount -t tmpfs -o size=24m tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else []), "sh", "-c", mount, tmp_path]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small file system in a namespace")
    with in_child(overfill, tmp_path, prefix=prefix) as child:
        assert child.wait() == 0


def test_a_load_from_a_stalled_disk_ends_as_a_counted_miss(tmp_path, monkeypatch):
    with Engine(tmp_path) as engine:
        engine.put(keys := chain("a", 4))
        assert engine.flush() == 0
    may_read, read = threading.Event(), DiskFiles.read
    monkeypatch.setattr(DiskFiles, "read", lambda *request: may_read.wait(60) and read(*request))
    with Engine(tmp_path) as engine:
        assert engine.get(keys) == (4, 0)
        until(lambda: engine.disk()["stalls"] == 1)
        assert engine.get(keys) == (0, 0)
        may_read.set()
        until(lambda: engine.get(keys) == (4, 4))
