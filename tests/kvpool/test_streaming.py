"""Prompts that are longer than DRAM, through a real shard. NIXL's POSIX backend stands in for GPUDirect Storage."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stepped_pool import chain, content
from waiting import until

from memplane.kernels.block_copy import block_copier
from memplane.kernels.checksum import checksums
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.hit import find_chunks
from memplane.kvpool.index.keys import checksum
from memplane.kvpool.mover import Chunks, Mover
from memplane.kvpool.purge import Purge
from memplane.kvpool.standalone import ListedShards, StandaloneShard
from memplane.kvpool.tiers.slab import PAGE_BYTES
from memplane.kvpool.transfer import direct

pytestmark = pytest.mark.slow
CHUNK = 1 << 19
KEYS = chain("long", 80)  # Two and a half times DRAM.


class Node:
    def __init__(self, shard, reader):
        self.cache = torch.zeros(2 * len(KEYS), CHUNK // 2, dtype=torch.uint8)
        self.shard, self.mover = shard.server, Mover(shard.local, block_copier([self.cache]), 2, reader)

    def store(self, keys, step=24):
        """As the steps of a prefill."""
        self.cache.view(-1, CHUNK).numpy()[: len(keys)] = [content(key, CHUNK) for key in keys]
        for first in range(0, len(keys), step):
            part = keys[first : first + step]
            blocks = range(2 * first, 2 * (first + len(part)))
            self.mover.store([Chunks("acme", keys[first - 1] if first else None, part, blocks)])

    def load(self, keys, holders=(), first=0):
        """How many chunks were advertised, and how many read back."""
        self.cache.zero_()
        hit = find_chunks(self.mover.link, keys, holders=holders)
        blocks = [block if block >= 2 * first else None for block in range(2 * hit.end)]
        count, chunks = self.mover.load(keys[: hit.end], hit.parts[0], blocks), self.cache.view(-1, CHUNK).numpy()
        assert all(np.array_equal(chunks[index], content(keys[index], CHUNK)) for index in range(first, count))
        assert not chunks[:first].any()
        return hit.end, count

    def tiers(self):
        """Once nothing is under way."""
        until(lambda: not self.shard.describe()["leases"] and not self.shard.shard.dram.passing, period_s=0.005)
        return self.shard.describe()["tiers"]


@contextmanager
def node(folder, name="local", peers=None, reader=None, dram=16 << 20):
    pool = PoolConfig.model_validate({"dram": dram, "disks": [{"path": folder / name, "capacity": "128MiB"}]})
    with StandaloneShard(pool, folder, name, peers=peers) as shard, ExitStack() as opened:
        opened.callback((made := Node(shard, reader)).mover.link.close)
        yield made


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr("memplane.kvpool.mover.WAIT_FOR_WRITER_S", 10)  # A busy machine's disk is no fault here.


@pytest.fixture
def folder(tmp_path):
    """Its disk holds all of KEYS."""
    with node(tmp_path) as first:
        first.store(KEYS)
        first.tiers()
    return tmp_path


@pytest.fixture(params=["through DRAM", "direct"])
def reader(request, monkeypatch):
    monkeypatch.setattr(direct, "HALF_BYTES", 8 * CHUNK)
    return direct.NixlReader(torch.device("cpu"), CHUNK) if request.param == "direct" else None


def test_it_loads_whole_and_leaves_the_rest_of_dram_alone(folder, reader):
    with node(folder, reader=reader) as here:
        here.store(short := chain("short", 20))
        assert here.load(KEYS) == here.load(KEYS, first=70) == (80, 80)
        here.store(KEYS, step=80)  # An engine offers back what it has loaded.
        dram, disk = here.tiers()
        assert (dram["bytes"], dram["evictions"], disk["bytes_read"]) == (20 * CHUNK, 0, 90 * CHUNK)
        assert here.load(short) == (20, 20)
        assert not reader or not reader._is_broken


@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_a_damaged_chunk_ends_the_load_there_and_is_stored_again(folder, reader, damage):
    with node(folder, reader=reader) as here:
        place = here.shard.shard.placement.disks[0].chunks[KEYS[50]].address
        with (folder / "local/chunks-0000.kv").open("r+b") as file:
            file.seek(place + 999)
            file.write(b"???") if damage == "flip" else file.truncate()
        assert here.load(KEYS) == (80, 50)
        assert here.tiers()[1]["failed_reads"] >= 1 and here.load(KEYS) == (50, 50)
        here.store(KEYS, step=80)
        here.tiers()
        assert here.load(KEYS) == (80, 80)


def test_a_direct_read_takes_no_slot(folder):
    with node(folder, reader=direct.NixlReader(torch.device("cpu"), CHUNK)) as here:
        assert here.load(KEYS[:20]) == (20, 20)
        assert here.tiers()[0]["bytes"] == 0


def test_what_follows_a_purged_chunk_does_not_reach_the_disk(tmp_path):
    with node(tmp_path) as here:
        here.shard.purge([Purge(1, [KEYS[60]], scrubs=False)], 1)
        here.store(KEYS)
        assert here.tiers()[1]["chunks"] == 60 and here.load(KEYS) == (60, 60)


@pytest.mark.parametrize("readers_dram", [16 << 20, 64 << 20])
def test_it_loads_whole_from_another_nodes_disk(folder, monkeypatch, readers_dram):
    for name, value in {"UCX_TLS": "tcp", "UCX_MODULES": "^ib", "UCX_NET_DEVICES": "lo"}.items():
        monkeypatch.setenv(name, value)
    peers = ListedShards()
    with node(folder, peers=peers) as holder, node(folder, "other", peers, dram=readers_dram) as other:
        assert other.load(KEYS, ["local"]) == (80, 80)
        assert holder.tiers()[0]["bytes"] == 0 and not other.shard.describe()["remote"]["failed_reads"]


@settings(max_examples=10)
@given(st.integers(1, 40), st.integers(1, 3), st.integers(0, 1 << 30))
def test_the_checksum_on_a_device_is_the_disks_own(num_pages, count, seed):
    rows = np.random.default_rng(seed).integers(0, 256, (count, (num_pages + 1) * PAGE_BYTES), np.uint8)
    keys, chunks = chain(seed, count), rows[:, :-PAGE_BYTES]
    assert checksums(keys, torch.from_numpy(chunks)) == list(map(checksum, keys, chunks))
