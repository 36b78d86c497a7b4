"""The shard over its real sockets, as engines and ingresses reach it."""

import asyncio
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from mover_engine import MIB, Engine
from peer_shards import OtherProcess
from stepped_pool import chain, content
from waiting import until

from memplane.kvpool import client, link, server
from memplane.kvpool.client import Shards
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.messages import Pin
from memplane.kvpool.purge import Purge
from memplane.kvpool.server import ShardServer
from memplane.kvpool.standalone import StandaloneShard
from memplane.wire.client import connect
from memplane.wire.errors import ApiError

KEYS = chain("a", 4)


@pytest.fixture
def shard(tmp_path):
    pool = {"dram": "32MiB", "disks": [{"path": tmp_path / "disk", "capacity": "32MiB"}]}
    with StandaloneShard(PoolConfig.model_validate(pool), tmp_path, "node", awaits_purges=True) as shard:
        yield shard


@pytest.fixture
def engine(shard):
    with Engine(shard.local) as engine:
        engine.put(KEYS)
        assert engine.get(KEYS) == (4, 4)
        yield engine


@pytest.fixture
async def shards(shard):
    with closing(Shards(shard.directory)) as shards:
        yield shards


@pytest.fixture
def apart(tmp_path):
    with closing(OtherProcess(None, "node", tmp_path)) as shard:
        yield shard


def freeze(shard):
    shard.signal(signal.SIGSTOP)
    until(lambda: psutil.Process(shard.process.pid).status() == psutil.STATUS_STOPPED, period_s=0.001)


def test_those_who_call_a_shard_import_nothing_heavy():
    code = "import sys, memplane.kvpool.client; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "vllm", "ray", "nixl", "pyarrow"}.intersection(modules)


def test_stores_of_one_step_that_share_a_prefix_all_land(engine):
    branches = [chain(name, 2, after=chain("head", 2)) for name in "ab"]
    engine.put(*branches)
    assert [engine.get(keys) for keys in branches] == [(4, 4), (4, 4)]


def test_a_copy_that_raises_gives_its_slots_back(shard, engine, monkeypatch):
    monkeypatch.setattr(engine, "store", lambda *copy: 1 / 0)
    engine.put(chain("b", 2))
    until(lambda: shard.server.describe()["pending_writes"] == 0)
    assert until(lambda: engine.get(chain("b", 2))) == (0, 0)


def test_an_idle_engine_lets_go_of_a_dead_shards_slabs(apart):
    with Engine(apart.local) as engine:
        assert engine.num_attached == 1
        apart.close()
        until(lambda: engine.num_attached == 0)
        assert engine.get(KEYS) is None


def test_an_engine_finds_a_restarted_shard_and_its_new_slab(shard, engine):
    shard.restart()
    assert until(lambda: engine.get(KEYS)) == (0, 0)
    engine.put(KEYS)
    assert engine.get(KEYS) == (4, 4)
    assert shard.server.read("dram", KEYS[0]).content == content(KEYS[0], MIB).tobytes()


def test_a_frozen_shard_costs_one_deadline_and_keeps_no_reservation_whose_answer_was_late(apart, monkeypatch):
    monkeypatch.setattr(link, "CALL_DEADLINE_S", 0.5)
    with Engine(apart.local) as engine:
        until(lambda: engine.get(KEYS))
        freeze(apart)
        engine.put(KEYS)
        with pytest.raises(ConnectionError, match="not answering"):
            engine.call(ShardServer.identify)
        apart.signal(signal.SIGCONT)
        assert until(lambda: engine.get(KEYS)) == (0, 0)
        assert engine.call(ShardServer.describe)["pending_writes"] == 0


def test_at_rest_it_stops_maintaining_and_still_ends_a_pin_on_time(shard, engine, monkeypatch):
    monkeypatch.setattr(server, "IDLE_S", -3 * server.MAINTENANCE_PERIOD_S)
    until(lambda: shard.server._maintain() == server.LONGEST_REST_S)
    assert engine.call(ShardServer.pin, Pin("name", KEYS, 1, 1.0)) == 4
    until(lambda: engine.call(ShardServer.describe)["tiers"][0]["pinned_bytes"] == 0, server.LONGEST_REST_S / 2)


@pytest.mark.anyio
async def test_only_its_user_and_those_who_know_the_secret_get_in(shard):
    assert Path(shard.local.socket_path).parent.stat().st_mode & 0o077 == 0
    with pytest.raises(ConnectionError):
        await connect(shard.directory.address("node"), link.LOCAL_SECRET)


@pytest.mark.anyio
async def test_a_long_poll_is_answered_by_a_change(engine, shards, monkeypatch):
    monkeypatch.setattr(server, "WAIT_FOR_EVENTS_S", 600)
    connection = await shards.connection("node")
    snapshot, _ = await connection.call(ShardServer.events, None, 0)
    assert KEYS[-1] in snapshot.changes[0].added
    polling = asyncio.create_task(connection.call(ShardServer.events, snapshot.epoch, snapshot.serial))
    await asyncio.sleep(3 * server.EVENTS_PERIOD_S)
    engine.put(keys := chain("b", 1))
    events, _ = await asyncio.wait_for(polling, 60)
    assert (events.after, events.changes[0].added) == (snapshot.serial, keys)


@pytest.mark.anyio
async def test_a_refused_pin_is_an_error_and_a_release_never_overtakes_its_hold(engine, shards):
    connection = await shards.connection("node")
    with pytest.raises(ApiError, match="TTL") as refusal:
        await connection.call(ShardServer.pin, Pin("name", KEYS, 1, 1e9))
    assert refusal.value.status == 409
    for _ in range(20):
        connection.notify(ShardServer.pin, Pin("name", KEYS, 1, 60, waits=False))
        connection.notify(ShardServer.unpin, "name")
    assert await connection.call(ShardServer.pin, Pin("other", KEYS[:1], 1, 60)) == 1
    assert (await connection.call(ShardServer.describe))["tiers"][0]["pinned_bytes"] == MIB


@pytest.mark.anyio
async def test_what_was_flushed_is_served_after_a_restart_only_once_the_purges_are_applied(shard, engine, shards):
    assert await shards.flush_all() == 0
    old = await shards.connection("node")
    before = await old.call(ShardServer.purged)
    shard.restart()
    await old.closed
    connection = await shards.connection("node")
    after = await connection.call(ShardServer.purged)
    assert after.epoch != before.epoch and after.disk_ids == before.disk_ids != []
    assert until(lambda: engine.get(KEYS)) == (0, 0)
    assert (await connection.call(ShardServer.purge, [Purge(1, [KEYS[3]], scrubs=False)], 1)).counts == {1: 1}
    assert engine.get(KEYS) == (3, 3)
    assert await connection.call(ShardServer.count, [KEYS, chain("b", 1)]) == [3, 0]


@pytest.mark.anyio
async def test_a_check_reads_and_drops_a_chunk_on_each_tier(engine, shards):
    await shards.flush("node")
    connection = await shards.connection("node")
    for tier in ("dram", "disk-0"):
        assert await connection.call(ShardServer.read, tier, KEYS[1]) == (content(KEYS[1], MIB).tobytes(), True)
    await connection.call(ShardServer.drop, KEYS[2], "dram")
    assert await connection.call(ShardServer.held, KEYS) == {"dram": 2, "disk-0": 4}
    assert await connection.call(ShardServer.read, "dram", KEYS[2]) is None


@pytest.mark.anyio
async def test_a_flush_gives_up_on_a_shard_that_is_silent_or_dead(apart, monkeypatch):
    monkeypatch.setattr(client, "SILENCE_S", 0.1)
    monkeypatch.setattr(client, "PROBE_PERIOD_S", 0.1)
    with closing(Shards(apart.directory)) as shards:
        await shards.connection("node")
        freeze(apart)
        with pytest.raises(TimeoutError):
            await shards.flush("node")
        apart.close()
        for node in ("node", "unknown"):
            with pytest.raises(ConnectionError):
                await shards.flush(node)
