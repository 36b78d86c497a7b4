"""A real shard on plain memory, called in this process, with a place to make it misbehave."""

from types import SimpleNamespace

import numpy as np

from memplane.kvpool.config import PoolConfig
from memplane.kvpool.link import ShardError
from memplane.kvpool.server import ShardServer

RUNNING = {}
_ANSWERED = ("greet", "lookup", "find_remote", "lease", "reserve")


def connect(name):
    """What an engine's connector calls in place of RayShardClient."""
    return RUNNING[name]


class LocalShard:
    def __init__(self, num_bytes, **pool):
        self._num_bytes, self._config = num_bytes, PoolConfig.model_validate(pool)
        self.before = {}  # By method: a function to run first.
        self.is_down = False
        self.live = None
        self.restart()

    def restart(self):
        if self.live:
            self.live.close()
        self.buffer = np.zeros(self._num_bytes, np.uint8)
        self.live = ShardServer(self._config, [self.buffer])

    def usage(self):
        return SimpleNamespace(**self.live.describe())

    def __getattr__(self, method):
        def call(*arguments):
            self.before.get(method, lambda: None)()
            if self.is_down and method in _ANSWERED:
                raise ShardError("down")
            return getattr(self.live, method)(*arguments)

        return call
