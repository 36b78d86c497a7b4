"""One shard's reads of another, through NIXL over TCP on loopback."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest
from peer_shards import OtherProcess, PeerShard
from stepped_pool import CHUNK, chain
from waiting import until

from memplane.kvpool.config import PoolConfig
from memplane.kvpool.hit import Hit
from memplane.kvpool.messages import LookupResult, RemotePrefix
from memplane.kvpool.purge import Purge
from memplane.kvpool.rate import FORGET_S, Rate
from memplane.kvpool.server import ShardServer
from memplane.kvpool.standalone import ListedShards
from memplane.kvpool.tiers.disk_files import aligned_buffer
from memplane.kvpool.transfer import client as transfer_client

KEYS = chain("a", 150)  # Two batches.


class Nodes:
    def __init__(self, folder, running):
        self._folder = folder
        self._running = running
        self._peers = ListedShards()

    def add(self, name, keys=(), **pool):
        shard = self._running.enter_context(closing(PeerShard(self._peers, name, self._folder, **pool)))
        shard.store(keys)
        return shard

    def spawn(self, name, keys):
        return self._running.enter_context(closing(OtherProcess(self._peers, name, self._folder, keys)))


@pytest.fixture
def nodes(monkeypatch, tmp_path):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_MODULES", "^ib")  # Where verbs drivers are installed, that module crashes Python's exit.
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    with ExitStack() as running:
        yield Nodes(tmp_path, running)


@pytest.fixture
def reader(nodes):
    return nodes.add("reader")


def test_it_reads_only_what_it_lacks_from_the_node_that_has_most_and_keeps_a_copy(nodes, reader):
    nodes.add("less", KEYS[:20])
    holder = nodes.add("more", KEYS[:140])
    reader.store(KEYS[:10])
    assert reader.load(KEYS, ["less", "gone", "more"]) == 140
    assert reader.load(KEYS) == 140
    until(lambda: holder.live.describe()["leases"] == 0)
    status = reader.live.describe()
    assert (status["transport"], status["remote"]["bytes_read"]) == ("tcp", 130 * CHUNK)
    assert reader.live.shard.dram.tenant_bytes == {"acme": 140 * CHUNK}


def test_requests_for_one_prefix_at_once_share_one_read(nodes, reader):
    nodes.add("holder", KEYS)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: reader.load(KEYS, ["holder"]), range(4))) == [150] * 4
    assert reader.live.describe()["remote"]["bytes_read"] == 150 * CHUNK


def test_the_holder_stages_what_it_has_on_disk(nodes, reader, tmp_path):
    pool = {"disks": [{"path": tmp_path / "disk", "capacity": "64MiB"}]}
    holder = nodes.add("holder", KEYS, **pool)
    assert holder.live.flush() == 0
    holder.close()
    nodes.add("holder", **pool)
    assert reader.load(KEYS, ["holder"]) == 150


def test_a_byte_that_changes_on_the_way_ends_the_hit_there(nodes, reader):
    holder = nodes.add("holder", KEYS)
    dram = holder.live.shard.dram
    spoiled = dram.view(dram.chunks[KEYS[30]])
    reader.after_each_lease(lambda: spoiled.put(5, spoiled[5] ^ 1))
    assert reader.load(KEYS[:60], ["holder"]) == 30
    until(lambda: reader.live.describe()["remote"]["failed_reads"] == 1)
    assert reader.live.describe()["tiers"][0]["bytes"] == 30 * CHUNK


@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL])
def test_late_bytes_from_a_frozen_holder_land_in_no_reused_slot(nodes, reader, monkeypatch, ending):
    monkeypatch.setattr(transfer_client, "STALL_S", 1.0)
    holder = nodes.spawn("holder", KEYS)
    assert reader.load(KEYS[:5], ["holder"]) == 5

    def freeze():
        holder.signal(signal.SIGSTOP)
        until(lambda: psutil.Process(holder.process.pid).status() == psutil.STATUS_STOPPED, period_s=0.001)

    reader.after_each_lease(freeze)
    assert reader.load(KEYS[:60], ["holder"]) == 5
    assert reader.live.describe()["remote"]["quarantined_bytes"] == 55 * CHUNK
    reader.store(flood := chain("b", 300))
    assert (num_held := reader.load(flood)) > 150

    holder.signal(ending)
    until(lambda: reader.live.describe()["remote"]["quarantined_bytes"] == 0)
    assert reader.load(flood) == num_held
    assert reader.live.describe()["tiers"][0]["bytes"] == num_held * CHUNK


def test_a_holder_that_has_died_and_come_back_is_read_again(nodes, reader, monkeypatch):
    monkeypatch.setattr(transfer_client, "SHUN_S", 0)
    holder = nodes.spawn("holder", KEYS)
    assert reader.load(KEYS[:5], ["holder"]) == 5

    reader.after_each_lease(holder.close)
    assert reader.load(KEYS[:60], ["holder"]) == 5
    reader.after_each_lease(lambda: None)
    nodes.add("holder", KEYS)
    assert reader.load(KEYS, ["holder"]) == 150


def test_a_shard_that_is_alone_opens_no_port_for_transfers():
    before = {each.laddr for each in psutil.Process(os.getpid()).net_connections()}
    shard = ShardServer(PoolConfig(), [aligned_buffer(16 << 20)])
    assert {each.laddr for each in psutil.Process(os.getpid()).net_connections()} <= before
    assert shard.describe()["transport"] == "local"
    shard.close()


@pytest.mark.parametrize(
    ("disk_chunk_s", "remote_chunk_s", "num_in_engine", "expected"),
    [(0.1, 0.1, 0, 30), (0.1, 2, 0, 20), (2, 2, 0, 10), (1.5, 0.1, 0, 30), (0.1, 0.5, 28, 10), (0, 0, 0, 30)],
)
def test_what_would_load_slower_than_it_computes_is_skipped(disk_chunk_s, remote_chunk_s, num_in_engine, expected):
    found = LookupResult(
        "", [None] * 10, 20, False, disk_chunk_s, RemotePrefix("node", 30, "acme", CHUNK, remote_chunk_s)
    )
    assert Hit([found]).best_end(num_in_engine, compute_chunk_s=1.0) == expected


def test_only_what_every_part_has_is_a_hit():
    hit = Hit([LookupResult("", [None] * 9, 9, False), LookupResult("", [None] * 4, 6, False)])
    assert (hit.dram_end, hit.best_end(0, 1.0)) == (4, 6)


def test_a_rate_condemns_nothing_on_one_short_read_nor_for_ever():
    rate = Rate()
    rate.add(1, 0.1, now_s=0)
    assert rate.seconds_for(10, now_s=0) == 0
    rate.add(10, 1, now_s=1)
    assert rate.seconds_for(10, now_s=1) == pytest.approx(1)
    assert rate.seconds_for(10, now_s=2 + FORGET_S) == 0


def test_a_prefetch_reads_from_another_node_but_not_what_has_been_purged(nodes, reader):
    nodes.add("holder", KEYS[:20])
    reader.live.purge([Purge(1, [KEYS[12]], scrubs=False)], 1)
    reader.live.prefetch([(KEYS[:20], ["holder"])], 100 * CHUNK)
    until(lambda: reader.live.describe()["remote"]["bytes_read"] == 12 * CHUNK)
    reader.live.lookup(KEYS[:20])
    assert reader.load(KEYS[:20], ["holder"]) == reader.live.describe()["prefetch"]["used_chunks"] == 12
