"""A real Shard on plain memory, called in this process, with a place to make it misbehave."""

import threading
import time

import numpy as np

from memplane.kvpool.link import Greeting, ShardError
from memplane.kvpool.process import Process
from memplane.kvpool.shard import Shard
from memplane.kvpool.slab import Slab

RUNNING = {}


def connect(name):
    """What an engine's connector calls in place of RayShardClient."""
    return RUNNING[name]


class LocalShard:
    def __init__(self, num_bytes):
        self._num_bytes, self._lock = num_bytes, threading.RLock()
        self.before = {}  # By method: a function to run first.
        self.is_down = False
        self.restart()

    def restart(self):
        with self._lock:
            self.buffer = np.zeros(self._num_bytes, np.uint8)
            self.shard = Shard([Slab(self.buffer)])

    def greet(self):
        return self._call("greet", lambda: Greeting(self.shard.epoch, Process.current()))

    def map_slabs(self, epoch):
        return [self.buffer]

    def lookup(self, keys):
        return self._call("lookup", lambda: self.shard.lookup(keys, now_s=time.monotonic()))

    def lease(self, ticket, keys):
        return self._call("lease", lambda: self.shard.lease(ticket, keys, now_s=time.monotonic()))

    def reserve(self, ticket, *request):
        return self._call("reserve", lambda: self.shard.reserve(ticket, *request, now_s=time.monotonic()))

    def release(self, ticket):
        with self._lock:
            self.shard.release(ticket)

    def finish_write(self, ticket, publish):
        with self._lock:
            self.shard.finish_write(ticket, publish=publish)

    def usage(self):
        with self._lock:
            return self.shard.usage()

    def _call(self, method, call):
        self.before.get(method, lambda: None)()
        if self.is_down:
            raise ShardError("down")
        with self._lock:
            return call()
