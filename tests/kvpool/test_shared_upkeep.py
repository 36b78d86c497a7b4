"""The upkeep's purger keeps the shared tier, over a real shard's socket."""

import asyncio

import pytest
from shared_fleet import Fleet, Node
from stepped_pool import CHUNK, chain

from memplane.cli import status
from memplane.cluster.http.state_metrics import of_shards
from memplane.cluster.http.status_routes import describe_shards
from memplane.cluster.upkeep.purger import Purger
from memplane.kvpool.client import Shards
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.standalone import StandaloneShard
from memplane.storage.database import open_database

pytestmark = pytest.mark.slow
KEYS = chain("a", 6)


def test_the_store_is_pending_while_it_is_away_or_no_longer_configured(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("memplane.kvpool.shared.coordinator_loop.ROUND_S", 0.05)
    store = tmp_path / "shared"
    section = {"url": str(store), "capacity": "1GiB"}
    pool = PoolConfig(dram="16MiB", shared=section, ephemeral_disks=True)

    async def story(fleet, shard):
        shards, node = Shards(shard.directory), Node(shard, CHUNK)
        fleet.callback(node.mover.link.close)
        store.touch()  # Every call fails.
        purger = Purger(fleet.log, [], shards, pool)
        tasks = [asyncio.create_task(work) for work in (purger.run(), purger.keep_shared_tier())]

        async def until_confirmed(number):
            async with asyncio.timeout(30):
                while (await purger.wait_until_applied(number, 1))[1]:
                    await asyncio.sleep(0.02)

        number = fleet.purge()
        assert (await purger.wait_until_applied(number, 30))[1] == ["shared"]
        store.unlink()
        await until_confirmed(number)
        await asyncio.to_thread(node.save, KEYS)
        assert await purger.wait_until_applied(fleet.purge([KEYS[4]]), 30) == (2, [])
        assert fleet.stored_keys() == set(KEYS[:4])
        described = await describe_shards(shards)
        for task in tasks:
            task.cancel()

        without = Purger(fleet.log, [], shards, PoolConfig(ephemeral_disks=True))
        number = fleet.purge([KEYS[2]])
        assert (await without.wait_until_applied(number, 30))[1] == ["shared"]
        assert fleet.log.write_off("shared") and (await without.wait_until_applied(number, 30))[1] == []
        shards.close()
        return described

    with (
        StandaloneShard(pool, tmp_path, awaits_purges=True) as shard,
        Fleet(tmp_path, section, open_database(tmp_path / "memplane.db")) as fleet,
    ):
        described = asyncio.run(story(fleet, shard))

    figures = {sample.name: sample.value for metric in of_shards(described) for sample in metric.samples}
    assert figures["memplane_shared_up"] == 1 and figures["memplane_shared_written_bytes_total"] > 6 * CHUNK
    status._show_shared({"local": described[0]["shared"]})
    assert "of 1.0 GiB" in capsys.readouterr().out
