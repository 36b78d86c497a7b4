"""Real shards that read each other through NIXL, with no Ray: in this process, or in one that can be frozen."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from stepped_pool import CHUNK, content, serials
from waiting import until

from memplane.kvpool.config import PoolConfig
from memplane.kvpool.messages import Offer, Ticket
from memplane.kvpool.process import Process
from memplane.kvpool.server import ShardServer
from memplane.kvpool.tiers.disk_files import aligned_buffer
from memplane.kvpool.tiers.slab import PENDING, Slab


class Peers:
    def __init__(self):
        self.nodes, self.after_lend = {}, lambda loan: None
        self._threads = ThreadPoolExecutor(8)

    def call(self, node, method, *arguments):
        def call():
            reply = self.nodes[node].ask_lender(method, *arguments)
            if method == "lend":
                self.after_lend(reply)
            return reply

        return self._threads.submit(call)


class PeerShard:
    def __init__(self, peers, **pool):
        self.buffer = aligned_buffer(16 << 20)
        self.slab = Slab(self.buffer)
        self.live = ShardServer(PoolConfig.model_validate(pool), [self.buffer], peers)

    def ask_lender(self, method, *arguments):
        return getattr(self.live.lender, method)(*arguments)

    def store(self, keys):
        ticket = Ticket(Process.current(), next(serials))
        grant = self.live.reserve(ticket, Offer("acme", None, keys, CHUNK))
        for key, slot in zip(keys[grant.first :], grant.slots, strict=False):
            self.slab.data[slot.offset :][:CHUNK] = content(key)
        self.live.finish_write(ticket, publish=True)

    def load(self, keys, nodes=()):
        """How many chunks a reader would accept. Each of those must hold its key's bytes."""
        ticket = Ticket(Process.current(), next(serials))
        slots = self.live.lease(ticket, keys, self.live.find_remote(keys, nodes)).slots
        until(lambda: not any(self.slab.generation(slot.offset) & PENDING for slot in slots), period_s=0.005)
        sound = [slot for slot in slots if self.slab.generation(slot.offset) == slot.generation]
        for key, slot in zip(keys, sound, strict=False):
            assert np.array_equal(self.slab.data[slot.offset :][:CHUNK], content(key))
        self.live.release(ticket)
        return len(sound)


class OtherProcess:
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()
        self._turns = ThreadPoolExecutor(1)

    def __getattr__(self, method):
        def call(*arguments):
            self._pipe.send((method, arguments))
            return self._pipe.recv()

        return lambda *arguments: self._turns.submit(call, *arguments).result()

    def signal(self, number):
        os.kill(self.process.pid, number)


def _serve(pipe):
    shard = PeerShard(Peers())
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(shard, method)(*arguments))
