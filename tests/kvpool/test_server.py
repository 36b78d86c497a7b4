"""The shard with its own threads and clock, used through a Mover as an engine uses it."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from mover_engine import MIB, Engine
from stepped_pool import chain
from waiting import until

from memplane.kvpool.config import PoolConfig
from memplane.kvpool.standalone import StandaloneShard
from memplane.kvpool.tiers.disk_files import DiskFiles


@contextmanager
def with_disk(folder, capacity="32MiB"):
    """The slab lies beside `folder`."""
    pool = {"dram": 17 * MIB, "policy": "lru", "disks": [{"path": folder, "capacity": capacity}]}
    with StandaloneShard(PoolConfig.model_validate(pool), Path(folder).parent) as shard, Engine(shard.local) as engine:
        yield shard.server, engine


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "disk").mkdir()
    return tmp_path / "disk"


def in_child(function, *arguments, prefix=()):
    code = f"import runpy, sys; runpy.run_path({__file__!r})[{function.__name__!r}](*sys.argv[1:])"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [*prefix, sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def fill_until_killed(folder, name):
    with with_disk(folder) as (shard, engine):
        for number in range(10_000):
            engine.put(chain((name, number), 4))
            shard.flush()
            print(number, flush=True)


def test_filled_killed_and_restarted_three_times_it_hits_and_keeps_its_cap(folder):
    for name in "abc":
        with in_child(fill_until_killed, folder, name) as child:
            next(line for line in child.stdout if int(line) == 12)
            child.kill()
            last = max([12, *map(int, child.stdout)])
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 32 * MIB
        with with_disk(folder) as (_, engine):
            assert engine.get(chain((name, last), 4)) == (4, 4)
            results = [engine.get(chain((name, number), 4)) for number in range(last + 2)]
            assert all(advertised == loaded for advertised, loaded in results)


def overfill(folder):
    """Its file system holds 24 MiB, and its configuration promises a gibibyte."""
    prefixes = [chain(number, 4) for number in range(30)]
    with with_disk(folder, "1GiB") as (shard, engine):
        for keys in prefixes:
            engine.put(keys)
            assert engine.get(keys) == (4, 4)
        shard.flush()
        assert (
            shard.describe()["tiers"][1]["failed_writes"] and shard.describe()["tiers"][1]["bytes_written"] > 48 * MIB
        )
    with with_disk(folder, "1GiB") as (shard, engine):
        results = [engine.get(keys) for keys in prefixes]
        assert all(advertised == loaded for advertised, loaded in results) and results[-1] == (4, 4)


def test_on_a_really_full_file_system_it_reuses_the_room_that_it_has(folder):
    mount = 'mount -t tmpfs -o size=24m tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else []), "sh", "-c", mount, folder]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small file system in a namespace")
    with in_child(overfill, folder, prefix=prefix) as child:
        assert child.wait() == 0


def test_a_load_from_a_stalled_disk_ends_as_a_counted_miss(folder, monkeypatch):
    with with_disk(folder) as (shard, engine):
        engine.put(keys := chain("a", 4))
        assert shard.flush() == 0
    may_read, read = threading.Event(), DiskFiles.read
    monkeypatch.setattr(DiskFiles, "read", lambda *request: may_read.wait(60) and read(*request))
    with with_disk(folder) as (shard, engine):
        assert engine.get(keys) == (4, 0)
        until(lambda: shard.describe()["tiers"][1]["stalls"] == 1)
        assert engine.get(keys) == (0, 0)
        may_read.set()
        until(lambda: engine.get(keys) == (4, 4))
