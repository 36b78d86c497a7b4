"""A Shard with real disks, a real clock, and a thread that tends it. Any thread may call it."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from memplane.kvpool.config import PoolConfig
from memplane.kvpool.events.journal import Journal, ShardEvents
from memplane.kvpool.index.keys import Key, part_keys
from memplane.kvpool.inspection import Inspector
from memplane.kvpool.link import Greeting, ShardError
from memplane.kvpool.messages import Found, Grant, Holding, Offer, Pin, Remote, Speeds, Ticket, patiently
from memplane.kvpool.policy.base import Lru, Policy, Turn
from memplane.kvpool.policy.lifetime import Lifetime
from memplane.kvpool.policy.pins import PinRefused
from memplane.kvpool.process import Process
from memplane.kvpool.purge import Purge, Purged, Purges
from memplane.kvpool.shard import Shard
from memplane.kvpool.tiers.copies import Copies
from memplane.kvpool.tiers.disk import Disk, start_copy
from memplane.kvpool.tiers.dram import Dram
from memplane.kvpool.tiers.flush import Flush
from memplane.kvpool.tiers.placement import Placement
from memplane.kvpool.tiers.slab import Buffer, Slab
from memplane.kvpool.transfer.client import Peers, TransferClient
from memplane.kvpool.transfer.fabric import Fabric, FabricError
from memplane.kvpool.transfer.server import TransferServer

logger = logging.getLogger(__name__)
TEND_PERIOD_S = 0.25
WAIT_FOR_PINNED_S = 1.0
EVENTS_PERIOD_S, WAIT_FOR_EVENTS_S = 0.05, 2.0


class ShardServer:
    """It is a ShardClient of itself, for callers in its own process."""

    def __init__(
        self, config: PoolConfig, buffers: list[Buffer], peers: Peers | None = None, *, awaits_purges: bool = False
    ) -> None:
        """Without `peers` it is alone, and listens on no port. Raises DiskError.

        `awaits_purges`: what it finds on its disks is not served until `purge` has brought it up to date.
        """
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
        self.shard.placement.is_behind = awaits_purges and any(disk.chunks for disk in disks)
        self.disk_ids = [disk.files.identity() for disk in disks]
        self._purges, self.inspector = Purges(self.shard), Inspector(self.shard, self._lock)
        self._journal: Journal | None = None
        self.lender: TransferServer | None = None
        self._borrower: TransferClient | None = None
        self._transport = "local"
        if peers:
            self._join(peers)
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

    def find_remote(self, keys: Sequence[Key], nodes: Sequence[str]) -> Remote | None:
        return self._borrower.find(keys, nodes) if self._borrower else None

    def lease(self, ticket: Ticket, keys: Sequence[Key], remote: Remote | None = None) -> Grant:
        with self._lock:
            return self.shard.lease(ticket, keys, remote if self._borrower else None, now_s=self._now_s())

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

    def hold(self, name: str, keys: Sequence[Key], ttl_s: float) -> None:
        with self._lock:
            self.shard.hold(name, keys, ttl_s, now_s=self._now_s())

    def count(self, chains: Sequence[Sequence[Key]]) -> list[int]:
        """How many chunks of each it holds, once those that are being written have landed."""

        def holding(keys: Sequence[Key]) -> Holding:
            with self._lock:
                return self.shard.holding(keys, now_s=self._now_s())

        return [patiently(partial(holding, keys)).num_chunks for keys in chains]

    def pin(self, pin: Pin) -> int | str:
        """How many chunks are pinned, or why none is. It waits a while for those that have only just been computed."""
        deadline_s, wanted = time.monotonic() + WAIT_FOR_PINNED_S, len(pin.keys)
        chains = [part_keys(pin.keys, part) for part in range(pin.num_parts)]
        while min(self.count(chains)) < wanted and time.monotonic() < deadline_s:
            time.sleep(0.01)
        with self._lock:
            try:
                return self.shard.pin_parts(pin, now_s=self._now_s())
            except PinRefused as refusal:
                return str(refusal)

    def purge(self, page: Sequence[Purge], latest: int) -> Purged:
        with self._lock:
            return self._purges.apply(page, latest)

    def prefetch(self, guesses: Sequence[tuple[Sequence[Key], Sequence[str]]], budget_bytes: int) -> None:
        """Each is a prefix, and other nodes that may hold it. The likeliest comes first. It blocks."""
        began_s = self._now_s()
        for keys, nodes in guesses:
            remote = self.find_remote(keys, nodes) if nodes else None
            with self._lock:
                self.shard.prefetch(keys, remote, budget_bytes, began_s, now_s=self._now_s())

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

    def events(self, epoch: str | None, serial: int) -> tuple[ShardEvents, Speeds]:
        """What has changed since then. It waits a while for something to."""
        deadline_s, placement = time.monotonic() + WAIT_FOR_EVENTS_S, self.shard.placement
        while True:
            with self._lock:
                self._journal = self._journal or Journal(self.shard.epoch, [placement.dram, *placement.disks])
                events = self._journal.since(epoch, serial)
            if events.changes or time.monotonic() > deadline_s:
                disks = [self._copies.read_rates[disk].per_s for disk in placement.disks]
                return events, Speeds(disks, self._borrower.rate.per_s if self._borrower else None)
            time.sleep(EVENTS_PERIOD_S)

    def describe(self) -> dict[str, object]:
        with self._lock:
            remote = self._borrower.describe() if self._borrower else {"transport": self._transport}
            return remote | self.shard.describe()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._tender.join()
        self._opened.close()

    def _join(self, peers: Peers) -> None:
        try:
            fabric = Fabric(self.shard.epoch, self._buffers)
        except FabricError as error:
            logger.error("This node shares no KV with others: %s.", error)
            self._transport = "failed"
            return
        self.lender = TransferServer(self.shard, fabric.agent_info, self._lock, self._now_s)
        self._borrower = TransferClient(self.shard.dram, fabric, peers, self._lock)
        self._opened.callback(self._borrower.close)
        self.shard.fetch = self._borrower.fetch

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
                        if self._borrower:
                            self._borrower.tend()
                        if self._journal:
                            self._journal.publish()
                    self._advance_flushes()
                except Exception:
                    logger.exception("The shard failed to tend its tiers.")

    def _advance_flushes(self) -> None:
        for name, flush in self._flushes.items():
            if isinstance(flush, Flush) and flush.advance(self._now_s()):
                self._flushes[name] = flush.count_unwritten()
