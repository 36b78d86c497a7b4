"""An engine's connection to its node's shard, which outlives the shard's stalls and deaths."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from memplane.kvpool.index.keys import Key
from memplane.kvpool.messages import Found, Grant, Offer, Remote, Ticket
from memplane.kvpool.policy.base import Turn
from memplane.kvpool.process import Process
from memplane.kvpool.tiers.slab import Buffer, Slab

logger = logging.getLogger(__name__)
WATCH_PERIOD_S = 0.2


class ShardError(Exception):
    """The shard is dead, or did not answer within the deadline."""


class Greeting(NamedTuple):
    epoch: str
    process: Process


class ShardClient(Protocol):
    """Calls to a `Shard` in another process, delivered in order. Those with a result may raise ShardError."""

    def greet(self) -> Greeting: ...
    def map_slabs(self, epoch: str) -> list[Buffer]:
        """The slabs, writable. Each stays in memory for as long as anything refers to it."""

    def lookup(self, keys: Sequence[Key]) -> Found: ...
    def find_remote(self, keys: Sequence[Key], nodes: Sequence[str]) -> Remote | None: ...
    def lease(self, ticket: Ticket, keys: Sequence[Key], remote: Remote | None = None) -> Grant: ...
    def release(self, ticket: Ticket) -> None: ...
    def reserve(self, ticket: Ticket, offer: Offer) -> Grant: ...
    def finish_write(self, ticket: Ticket, publish: bool) -> None: ...
    def end_turn(self, request: str, turn: Turn) -> None: ...


class Device(Protocol):
    """What must know of a slab before it copies, as a GPU must."""

    def attach(self, slab: Buffer) -> None: ...
    def detach(self, slab: Buffer) -> None: ...


class Link:
    """After one failed call, every use fails at once until a thread finds the shard answering again.

    With a `device`, that thread also keeps the slabs mapped. It unmaps them when the shard dies, in an idle engine
    too, because the next shard needs their room.
    """

    def __init__(self, shard: ShardClient, device: Device | None = None) -> None:
        self.shard = shard
        self.slabs: list[Slab] = []
        self._device = device
        self._greeting: Greeting | None = None
        self._usable = False
        self._num_users = 0
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._tend()
        self._watcher = threading.Thread(target=self._watch, name="memplane-link", daemon=True)
        self._watcher.start()

    @property
    def epoch(self) -> str | None:
        """Of the shard whose slabs are mapped."""
        return self._greeting.epoch if self._greeting else None

    @contextmanager
    def use(self) -> Iterator[Callable[[Grant], Grant]]:
        """Keep `slabs` mapped. Yields a check that a grant speaks of those slabs, and not of a later shard's."""
        with self._changed:
            if not self._usable:
                raise ShardError("the shard is not answering")
            self._num_users += 1
        try:
            yield self._same_epoch
        except ShardError as error:
            logger.warning("Serving without the KV pool until its shard answers: %s", error)
            self._usable = False
            raise
        finally:
            with self._changed:
                self._num_users -= 1
                self._changed.notify_all()

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        self._forget_shard()

    def _same_epoch(self, grant: Grant) -> Grant:
        if grant.epoch != self.epoch:
            raise ShardError("the shard was replaced")
        return grant

    def _watch(self) -> None:
        while not self._closed.wait(WATCH_PERIOD_S):
            self._tend()

    def _tend(self) -> None:
        if self._greeting and not self._greeting.process.is_alive():
            self._forget_shard()
        if self._usable:
            return
        try:
            greeting = self.shard.greet()
            if greeting != self._greeting:
                self._forget_shard()
                if self._device:
                    self.slabs = [Slab(buffer) for buffer in self.shard.map_slabs(greeting.epoch)]
                    for slab in self.slabs:
                        self._device.attach(slab.data)
                self._greeting = greeting
            self._usable = True
        except ShardError as error:
            logger.debug("The shard is still away: %s", error)

    def _forget_shard(self) -> None:
        with self._changed:
            self._usable = False
            self._changed.wait_for(lambda: self._num_users == 0)
        while self._device and self.slabs:
            self._device.detach(self.slabs.pop().data)
        self._greeting = None
