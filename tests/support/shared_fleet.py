"""Real shards on one shared tier, with a real log of purges. The coordinator sweeps only when a test says so."""

import asyncio
import math
import time
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
from stepped_pool import CHUNK, content
from waiting import until

from memplane.kvpool.config import PoolConfig
from memplane.kvpool.hit import find_chunks
from memplane.kvpool.mover import Chunks, Mover
from memplane.kvpool.server import ShardServer
from memplane.kvpool.shared import coordinator
from memplane.kvpool.shared.coordinator_loop import CoordinatorLoop
from memplane.kvpool.shared.store import SegmentStore
from memplane.kvpool.standalone import StandaloneShard
from memplane.memory.chores import PURGE_COUNTER
from memplane.memory.purge_log import PurgeLog
from memplane.storage.capsule_tables import purges
from memplane.storage.database import count_up


class Node:
    """A shard, and an engine whose block is a chunk."""

    def __init__(self, shard, block_bytes):
        self.server, self.block_bytes, self.blocks = shard.server, block_bytes, {}
        self.mover = Mover(shard.local, self, 1)

    def attach(self, slab):
        pass

    detach = attach

    def load(self, slab, offsets, block_ids, after):
        for offset, block in zip(offsets, block_ids, strict=True):
            self.blocks[block] = slab[offset : offset + self.block_bytes].copy()

    def put(self, keys, step=1000, tenant="acme"):
        """As the steps of a prefill."""

        def copy(slab, offsets, block_ids, after):
            for offset, block in zip(offsets, block_ids, strict=True):
                slab[offset : offset + self.block_bytes] = content(keys[block], self.block_bytes)

        for first in range(0, len(keys), step):
            part, parent = keys[first : first + step], keys[first - 1] if first else None
            self.mover.store([Chunks(tenant, parent, part, range(first, first + len(part)), copy)])
        self.offered(keys)  # A call, so the shard has heard the end of the last write.

    def save(self, *chains):
        for keys in chains:
            self.put(keys)
        assert self.server.flush() == 0

    def offered(self, keys):
        return find_chunks(self.mover.link, keys).end

    def get(self, keys):
        """How many chunks read back. Each must hold its key's bytes."""
        hit = find_chunks(self.mover.link, keys)
        count = self.mover.load(keys[: hit.end], hit.parts[0], range(hit.end))
        for index in range(count):
            assert np.array_equal(self.blocks[index], content(keys[index], self.block_bytes))
        return count

    @property
    def view(self):
        with self.mover.link.use() as shard:
            return shard.call(ShardServer.describe)["shared"]


class Fleet(ExitStack):
    def __init__(self, folder, section, database, quotas=None):
        super().__init__()
        self.folder, self.section, self.nodes = folder, section, {}
        self.config = PoolConfig(shared=section, quotas=quotas or {})
        self.store, self.database, self.log = SegmentStore(self.config.shared), database, PurgeLog(database)
        self._runner = self.enter_context(asyncio.Runner())
        self.restart_coordinator()

    def restart_coordinator(self):
        self.rounds = CoordinatorLoop(self.config, self.log, self._call)

    def add(self, chunk_bytes=CHUNK, **pool):
        config = PoolConfig.model_validate(
            {"dram": "16MiB", "shared": self.section, "quotas": self.config.quotas} | pool
        )
        shard = self.enter_context(StandaloneShard(config, self.folder / "slabs", awaits_purges=True))
        node = Node(shard, chunk_bytes)
        self.callback(node.mover.link.close)
        self.nodes[str(time.monotonic_ns())] = node
        self.tell_purges()
        with patch.object(coordinator, "HURRIED_SHARE", math.inf):
            self.sweep()
        until(lambda: node.view["up"] or node.view["fault"], period_s=0.002)
        return node

    def lose(self, node):
        """The cluster gives it up, though it may still reach the store."""
        self.nodes = {name: each for name, each in self.nodes.items() if each is not node}

    def sweep(self):
        self._runner.run(self.rounds.once(list(self.nodes), self.log.latest()))

    def purge(self, keys=(), branches=(), scrubs=True):
        """The shards hear of it at once, and the coordinator at its next sweep."""
        entry = {"chunk_keys": b"".join(keys), "branches": [b"".join(each).hex() for each in branches], "tags": []}
        with self.database.begin() as db:
            number = count_up(db, PURGE_COUNTER)
            db.execute(purges.insert(), entry | {"number": number, "scrubs": scrubs, "since": 0.0})
        self.tell_purges()
        return number

    def tell_purges(self):
        for node in self.nodes.values():
            node.server.purge(self.log.after(node.server.purged().applied), self.log.latest())

    def stored_keys(self):
        """Read from the store itself."""
        segments = map(self.store.read_header, self.store.list_segments())
        return {key for segment in segments if segment for key in segment.keys}

    def stored_bytes(self):
        return sum(listed.num_bytes for listed in self.store.list_segments().values())

    async def _call(self, node, method, *arguments):
        return method(self.nodes[node].server, *arguments)
