"""Real shards that call each other over sockets and read through NIXL: here, or in a process that can be frozen."""

import multiprocessing
import os
from pathlib import Path

import numpy as np
from stepped_pool import CHUNK, content, serials
from waiting import until

from memplane.kvpool.config import PoolConfig
from memplane.kvpool.messages import LeaseId, StoreRequest
from memplane.kvpool.process import Process
from memplane.kvpool.standalone import ListedShards, StandaloneShard
from memplane.kvpool.tiers.slab import PENDING, Slab


class PeerShard:
    def __init__(self, peers, node, folder, **pool):
        config = PoolConfig.model_validate({"dram": 16 << 20} | pool)
        self._standalone = StandaloneShard(config, folder, node, peers=peers)
        self.slab = Slab(self._standalone.buffer)
        self.live = self._standalone.server
        self.close = self._standalone.close

    def after_each_lease(self, action):
        """It runs once the holder has answered, and before this shard begins to read."""
        transfer_agent = self.live._transfer_client._transfer_agent

        def begin_read(*arguments):
            action()
            return type(transfer_agent).begin_read(transfer_agent, *arguments)

        transfer_agent.begin_read = begin_read

    def store(self, keys):
        lease_id = LeaseId(Process.current(), next(serials))
        (grant,) = self.live.reserve(lease_id, [StoreRequest("acme", None, keys, CHUNK)])
        for key, slot in zip(keys[grant.first :], grant.slots, strict=False):
            self.slab.data[slot.offset :][:CHUNK] = content(key)
        self.live.finish_write(lease_id, publish=True)

    def load(self, keys, nodes=()):
        """How many chunks a reader would accept. Each of those must hold its key's bytes."""
        lease_id = LeaseId(Process.current(), next(serials))
        slots = self.live.lease(lease_id, keys, self.live.find_remote(keys, nodes)).slots
        until(lambda: not any(self.slab.generation(slot.offset) & PENDING for slot in slots), period_s=0.005)
        sound = [slot for slot in slots if self.slab.generation(slot.offset) == slot.generation]
        for key, slot in zip(keys, sound, strict=False):
            assert np.array_equal(self.slab.data[slot.offset :][:CHUNK], content(key))
        self.live.release(lease_id)
        return len(sound)


class OtherProcess:
    """A shard that holds `keys`. With `peers` it is entered there."""

    def __init__(self, peers, node, folder, keys=()):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        secret = peers.secret if peers else None
        self.process = context.Process(target=_serve, args=(theirs, secret, node, folder, keys), daemon=True)
        self.process.start()
        theirs.close()
        self.directory, self.local = self._pipe.recv()
        if peers:
            peers.addresses[node] = self.directory.address(node)

    def signal(self, number):
        os.kill(self.process.pid, number)

    def close(self):
        self.process.kill()
        self.process.join()
        Path(self.local.socket_path).unlink(missing_ok=True)
        if (folder := Path(self.local.socket_path).parent).exists():
            folder.rmdir()


def _serve(pipe, secret, node, folder, keys):
    peers = None
    if secret:
        peers = ListedShards()
        peers.secret = secret
    shard = PeerShard(peers, node, folder)
    shard.store(keys)
    pipe.send((shard._standalone.directory, shard._standalone.local))
    pipe.recv()
