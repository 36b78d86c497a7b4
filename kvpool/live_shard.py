"""A Shard with real disks, a real clock, and a thread that tends it. Any thread may call it."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack

from memplane.kvpool.config import PoolConfig
from memplane.kvpool.copies import Copies
from memplane.kvpool.disk import Disk, start_copy
from memplane.kvpool.dram import Dram
from memplane.kvpool.flush import Flush
from memplane.kvpool.keys import Key
from memplane.kvpool.lifetime import Lifetime
from memplane.kvpool.link import Greeting, ShardError
from memplane.kvpool.messages import Found, Grant, Offer, Ticket
from memplane.kvpool.placement import Placement
from memplane.kvpool.policy import Lru, Policy, Turn
from memplane.kvpool.process import Process
from memplane.kvpool.shard import Shard
from memplane.kvpool.slab import Buffer, Slab

logger = logging.getLogger(__name__)
TEND_PERIOD_S = 0.25


class LiveShard:
    """It is a ShardClient of itself, for callers in its own process."""

    def __init__(self, config: PoolConfig, buffers: list[Buffer]) -> None:
        """Raises DiskError."""
        self._epoch_offset_s = time.time() - time.monotonic()
        self._buffers = buffers
        self._lock, self._wake = threading.RLock(), threading.Event()
        self._flushes: dict[str, Flush | int] = {}
        self._is_closed = False
        policy: Policy = Lifetime() if config.policy == "lifetime" else Lru()
        dram, disks = Dram(policy, list(map(Slab, buffers)), config.quotas_of("dram")), []
        with ExitStack() as opened:
            for index, disk in enumerate(config.disks):
                disks.append(Disk(f"disk-{index}", disk, policy, config.quotas_of("disk"), self._now_s()))
                opened.callback(disks[-1].close)
            self._opened = opened.pop_all()
        self._copies = Copies(dram, start_copy, self._wake.set)
        self.shard = Shard(Placement(dram, disks, policy, self._copies), config.quotas_of("pinned"))
        self._tender = threading.Thread(target=self._tend, name="memplane-shard", daemon=True)
        self._tender.start()

    def greet(self) -> Greeting:
        return Greeting(self.shard.epoch, Process.current())

    def map_slabs(self, epoch: str) -> list[Buffer]:
        if epoch != self.shard.epoch:
            raise ShardError("the shard was replaced")
        return self._buffers

    def lookup(self, keys: Sequence[Key]) -> Found:
        with self._lock:
            return self.shard.lookup(keys, now_s=self._now_s())

    def lease(self, ticket: Ticket, keys: Sequence[Key]) -> Grant:
        with self._lock:
            return self.shard.lease(ticket, keys, now_s=self._now_s())

    def release(self, ticket: Ticket) -> None:
        with self._lock:
            self.shard.release(ticket)

    def reserve(self, ticket: Ticket, offer: Offer) -> Grant:
        with self._lock:
            return self.shard.reserve(ticket, offer, now_s=self._now_s())

    def finish_write(self, ticket: Ticket, publish: bool) -> None:
        with self._lock:
            self.shard.finish_write(ticket, publish=publish)

    def end_turn(self, request: str, turn: Turn) -> None:
        with self._lock:
            self.shard.end_turn(request, turn, now_s=self._now_s())

    def note_tool_call(self, request: str) -> None:
        with self._lock:
            self.shard.note_tool_call(request)

    def flush(self, name: str) -> int | None:
        """The first call with a name begins a flush. None until it has ended; then how many chunks it left out."""
        with self._lock:
            if name not in self._flushes:
                self._flushes[name] = Flush(self.shard.placement, self._now_s())
                self._advance_flushes()
            if isinstance(outcome := self._flushes[name], Flush):
                return None
            del self._flushes[name]
            return outcome

    def describe(self) -> dict[str, object]:
        with self._lock:
            return self.shard.describe()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._tender.join()
        self._opened.close()

    def _now_s(self) -> float:
        """Unix time, but for any step of the clock since the start."""
        return time.monotonic() + self._epoch_offset_s

    def _tend(self) -> None:
        tended_s = 0.0
        while not self._is_closed:
            self._wake.wait(TEND_PERIOD_S)
            self._wake.clear()
            with self._lock:
                now_s = self._now_s()
                try:
                    self._copies.collect(now_s)
                    if now_s - tended_s >= TEND_PERIOD_S:
                        tended_s = now_s
                        self.shard.tend(Process.is_alive, now_s=now_s)
                    self._advance_flushes()
                except Exception:
                    logger.exception("The shard failed to tend its tiers.")

    def _advance_flushes(self) -> None:
        for name, flush in self._flushes.items():
            if isinstance(flush, Flush) and flush.advance(self._now_s()):
                self._flushes[name] = flush.count_unwritten()
