"""A shard with real disks and a real clock. Its exposed methods are all that other processes can ask of it."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from memplane.kvpool.config import PoolConfig
from memplane.kvpool.events.journal import Journal, ShardEvents
from memplane.kvpool.index.keys import Key, checkpoint_keys, part_keys
from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.inspection import Inspector, Stored
from memplane.kvpool.maintenance import MaintenanceThread
from memplane.kvpool.messages import (
    SHARED,
    WAIT_FOR_WRITER_S,
    CheckpointEnds,
    DiskLocation,
    LeaseId,
    LookupResult,
    PeerPrefix,
    Pin,
    ReadSpeeds,
    RemotePrefix,
    ShardIdentity,
    SlotGrant,
    StoreRequest,
    retry_while_pending,
)
from memplane.kvpool.policy.base import FinishedRequest, Lru, Policy
from memplane.kvpool.policy.lifetime import Lifetime
from memplane.kvpool.policy.pins import PinRefused
from memplane.kvpool.process import Process
from memplane.kvpool.purge import Purge, Purged, Purges
from memplane.kvpool.shard import Shard
from memplane.kvpool.shared.messages import CatalogueUpdate, ShardReport
from memplane.kvpool.tiers.copies import Copies
from memplane.kvpool.tiers.dram import Dram
from memplane.kvpool.tiers.flush import Flush
from memplane.kvpool.tiers.placement import IDLE_S, Placement
from memplane.kvpool.tiers.slab import Buffer, Slab
from memplane.kvpool.transfer.agent import TransferAgent, TransferError
from memplane.kvpool.transfer.client import PeerCalls, TransferClient
from memplane.kvpool.transfer.server import RemoteLease, TransferServer
from memplane.wire.errors import ApiError
from memplane.wire.methods import exposed, exposed_blocking

if TYPE_CHECKING:
    from memplane.kvpool.shared.tier import SharedTier

logger = logging.getLogger(__name__)
MAINTENANCE_PERIOD_S = 0.25
LONGEST_REST_S = 60.0
WAIT_FOR_PINNED_S = 1.0
EVENTS_PERIOD_S = 0.05
WAIT_FOR_EVENTS_S = 2.0


class ShardServer:
    """Any thread may call it."""

    def __init__(
        self,
        config: PoolConfig,
        buffers: list[Buffer],
        peers: PeerCalls | None = None,
        *,
        node: str = "local",
        awaits_purges: bool = False,
    ) -> None:
        """Without `peers` it is alone, and starts no NIXL agent. Raises DiskError.

        `awaits_purges`: what it finds on its disks is not served until `purge` has brought it up to date.
        """
        from memplane.kvpool.tiers.disk import Disk, start_copy  # Callers import this file too, and need no Arrow.

        self._node = node
        self._epoch_offset_s = time.time() - time.monotonic()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._maintenance = MaintenanceThread(self._maintain)
        self._maintained_s = 0.0
        self._used_s = 0.0
        self._is_resting = False
        self._is_closed = False
        self._flushes: dict[Flush, int | None] = {}
        policy: Policy = Lifetime() if config.policy == "lifetime" else Lru()
        dram = Dram(policy, list(map(Slab, buffers)), config.quotas_of("dram"))
        disks = []
        with ExitStack() as opened:
            for index, disk in enumerate(config.disks):
                disks.append(Disk(f"disk-{index}", disk, policy, config.quotas_of("disk"), self._now_s()))
                opened.callback(disks[-1].close)
            self._opened = opened.pop_all()
        self._copies = Copies(dram, start_copy, self._maintenance.wake)
        self.shard = Shard(Placement(dram, disks, policy, self._copies), config.quotas_of("pinned"))
        self.shard.placement.is_behind = awaits_purges and any(disk.chunks for disk in disks)
        self.shared: SharedTier | None = None
        if config.shared:
            self._open_shared(config, awaits_purges)
        self._purges = Purges(self.shard, [disk.files.identity() for disk in disks], self._note_purge)
        self._inspector = Inspector(self.shard, self._changing, self._note_faulty)
        self._journal: Journal | None = None
        self._transfer_server: TransferServer | None = None
        self._transfer_client: TransferClient | None = None
        self._transport = "local"
        if peers:
            self._join(peers, buffers)
        self._maintenance.start()

    def close(self) -> None:
        with self._changing():
            self._is_closed = True
            if self.shared:
                self.shared.close()
        self._maintenance.close()
        self._opened.close()

    # For the engines of its node.

    @exposed
    def identify(self) -> ShardIdentity:
        return ShardIdentity(self.shard.epoch, Process.current())

    @exposed
    def lookup(self, keys: Sequence[Key]) -> LookupResult:
        with self._lock:
            found = self.shard.lookup(keys, now_s=self._now_s())
            return (
                found._replace(remote=self.shared.find(keys, found.num_chunks, self._now_s())) if self.shared else found
            )

    @exposed_blocking
    def find_remote(self, keys: Sequence[Key], nodes: Sequence[str]) -> RemotePrefix | None:
        return self._transfer_client.find(keys, nodes) if self._transfer_client else None

    @exposed
    def checkpoints(self, keys: Sequence[Key]) -> CheckpointEnds:
        with self._lock:
            local = self.shard.checkpoints(keys)
            return self.shared.add_checkpoints(local, keys) if self.shared else local

    @exposed_blocking
    def find_remote_checkpoints(self, keys: Sequence[Key], nodes: Sequence[str]) -> list[CheckpointEnds]:
        return self._transfer_client.find_checkpoints(keys, nodes) if self._transfer_client else []

    @exposed
    def lease(self, lease_id: LeaseId, keys: Sequence[Key], remote: RemotePrefix | None = None) -> SlotGrant:
        with self._changing() as now_s:
            return self.shard.lease(lease_id, keys, remote, now_s=now_s)

    @exposed
    def lease_buffered(self, lease_id: LeaseId, keys: Sequence[Key], remote: RemotePrefix | None = None) -> SlotGrant:
        with self._changing() as now_s:
            return self.shard.lease_buffered(lease_id, keys, remote, now_s=now_s)

    @exposed
    def locate(self, lease_id: LeaseId, keys: Sequence[Key]) -> list[DiskLocation]:
        with self._changing() as now_s:
            return self.shard.locate(lease_id, keys, now_s=now_s)

    @exposed
    def release(self, lease_id: LeaseId) -> None:
        with self._changing():
            self.shard.release(lease_id)

    @exposed
    def reserve(self, lease_id: LeaseId, offers: Sequence[StoreRequest]) -> list[SlotGrant]:
        """One reservation covers all the stores of an engine's step."""
        with self._changing() as now_s:
            return [self.shard.reserve(lease_id, offer, now_s=now_s) for offer in offers]

    @exposed
    def finish_write(self, lease_id: LeaseId, publish: bool) -> None:
        with self._changing():
            self.shard.finish_write(lease_id, publish=publish)
            if self.shared:
                self.shared.writer.advance(self._now_s())

    @exposed
    def end_turns(self, turns: Sequence[tuple[str, FinishedRequest]]) -> None:
        """Each comes after the name of its request."""
        with self._changing() as now_s:
            for request, turn in turns:
                self.shard.end_turn(request, turn, now_s=now_s)

    # For other shards.

    @exposed_blocking
    def holding(self, keys: Sequence[Key]) -> PeerPrefix:
        """It waits a moment for chunks that are being written."""
        return retry_while_pending(partial(self._holding, keys))

    @exposed_blocking
    def lease_to_peer(self, serial: int, wanted: Sequence[Key], prefix: Sequence[Key] = ()) -> RemoteLease:
        if self._transfer_server is None:
            raise ApiError(503, "This node shares no KV with others. Its log has the cause.")
        return self._transfer_server.lease_to_peer(serial, wanted, prefix)

    @exposed
    def end_remote_lease(self, serial: int, last_copied: Key | None) -> None:
        if self._transfer_server:
            self._transfer_server.end_remote_lease(serial, last_copied)

    # For ingresses and upkeep.

    @exposed_blocking
    def events(self, epoch: str | None, serial: int) -> tuple[ShardEvents, ReadSpeeds]:
        """What has changed since then. It waits a while for something to."""
        deadline_s = time.monotonic() + WAIT_FOR_EVENTS_S
        placement = self.shard.placement
        while True:
            if epoch == self.shard.epoch:
                time.sleep(EVENTS_PERIOD_S)  # The changes of this long share one answer.
            with self._changed:
                self._journal = self._journal or Journal(self.shard.epoch, [placement.dram, *placement.disks])
                events = self._journal.since(epoch, serial)
                if not events.changes and not self._is_closed:
                    self._changed.wait(deadline_s - time.monotonic())
                    events = self._journal.since(epoch, serial)
                if events.changes or self._is_closed or time.monotonic() >= deadline_s:
                    disks = [self._copies.read_rates[disk].per_s for disk in placement.disks]
                    return events, ReadSpeeds(
                        disks, self._transfer_client.rate.per_s if self._transfer_client else None
                    )

    @exposed
    def note_tool_call(self, request: str) -> None:
        with self._lock:
            self.shard.note_tool_call(request)

    @exposed_blocking
    def prefetch(self, guesses: Sequence[tuple[Sequence[Key], Sequence[str]]], budget_bytes: int) -> None:
        """Each is a prefix, and other nodes that may hold it. The likeliest comes first."""
        began_s = self._now_s()
        for keys, nodes in guesses:
            remote = self.find_remote(keys, nodes) if nodes else None
            with self._changing() as now_s:
                self.shard.prefetch(keys, remote, budget_bytes, began_s, now_s=now_s)

    @exposed_blocking
    def count(self, chains: Sequence[Sequence[Key]]) -> list[int]:
        """How many chunks of each it holds, once those that are being written have landed."""
        return [self.holding(keys).num_chunks for keys in chains]

    @exposed
    async def pin(self, pin: Pin) -> int:
        """How many chunks are pinned. A refusal raises ApiError."""
        if pin.waits:
            await self._wait_for_chunks(pin)
        with self._changing() as now_s:
            try:
                return self.shard.pin(pin, now_s=now_s)
            except PinRefused as refusal:
                raise ApiError(409, str(refusal)) from None

    @exposed
    async def unpin(self, name: str) -> None:
        """It is a task, as `pin` is, so that it cannot overtake a pin that does not wait."""
        with self._changing():
            self.shard.unpin(name)

    @exposed
    def purge(self, page: Sequence[Purge], latest: int) -> Purged:
        """Once it has applied the log up to `latest`, it serves from its disks."""
        with self._changing():
            purged = self._purges.apply(page, latest)
            if self.shared and purged.applied >= latest:
                self.shared.contents.is_behind = False
            return purged

    @exposed
    def purged(self) -> Purged:
        """How far it has come. Disks that are behind the log stay closed."""
        with self._lock:
            return self._purges.progress()

    @exposed_blocking
    def flush(self) -> int:
        """Write its DRAM to its disks and the shared tier. Returns how many chunks the last of those lacks."""
        with self._changing() as now_s:
            flush = Flush(self.shard.placement, now_s)
            self._flushes[flush] = None
            self._maintenance.wake()
            self._changed.wait_for(lambda: self._flushes[flush] is not None or self._is_closed)
            num_unwritten = self._flushes.pop(flush)
            if not self.shared:
                return flush.count_unwritten() if num_unwritten is None else num_unwritten
        return self.shared.flush()

    @exposed
    def describe(self) -> dict[str, Any]:
        with self._lock:
            remote = self._transfer_client.describe() if self._transfer_client else {"transport": self._transport}
            shared = {"shared": self.shared.describe()} if self.shared else {}
            return {"node": self._node, "pid": os.getpid(), **remote, **shared, **self.shard.describe()}

    # For the shared tier's coordinator.

    @exposed
    def report_shared(self) -> ShardReport | None:
        with self._lock:
            return self.shared.report() if self.shared else None

    @exposed
    def update_shared(self, update: CatalogueUpdate) -> bool:
        """Whether it took it."""
        with self._lock:
            return bool(self.shared and self.shared.update(update, self._now_s()))

    @exposed
    def note_shared_fault(self, cause: str) -> None:
        with self._lock:
            if self.shared:
                self.shared.breaker.coordinator_fault = cause

    # For a check of the cache.

    @exposed
    def held(self, keys: Sequence[Key]) -> dict[str, int]:
        return self._inspector.held(keys)

    @exposed_blocking
    def read(self, tier_name: str, key: Key) -> Stored | None:
        return self._inspector.read(tier_name, key)

    @exposed
    def drop(self, key: Key, tier_name: str | None = None) -> None:
        self._inspector.drop(key, tier_name)

    def _join(self, peers: PeerCalls, buffers: list[Buffer]) -> None:
        try:
            transfer_agent = TransferAgent(self.shard.epoch, buffers)
        except TransferError as error:
            logger.error("This node shares no KV with others: %s.", error)
            self._transport = "failed"
            return
        self._transfer_server = TransferServer(self.shard, transfer_agent.agent_info, self._changing)
        self._transfer_client = TransferClient(self.shard.dram, transfer_agent, peers, self._changing)
        self._opened.callback(self._transfer_client.close)
        self.shard.fetch = self._fetch

    def _open_shared(self, config: PoolConfig, awaits_purges: bool) -> None:
        from memplane.kvpool.shared.tier import SharedTier

        self.shared = SharedTier(config, self.shard.placement, self._changing, awaits_purges=awaits_purges)
        self.shard.shared_writer = self.shared.writer
        self.shard.fetch = self._fetch

    def _fetch(self, node: str, prefix: Sequence[Key], chunks: Sequence[Chunk]) -> None:
        if self.shared and node == SHARED:
            self.shared.fetch(prefix, chunks)
        elif self._transfer_client:
            self._transfer_client.fetch(node, prefix, chunks)
        else:
            for chunk in chunks:
                self.shard.dram.end_write(chunk, is_sound=False)

    def _note_purge(self, purge: Purge) -> None:
        if self.shared:
            self.shared.note_purge(purge)

    def _note_faulty(self, chunk: Chunk) -> None:
        if self.shared:
            self.shared.note_faulty(chunk)

    def _now_s(self) -> float:
        """Unix time, but for any step of the clock since the start."""
        return time.monotonic() + self._epoch_offset_s

    @contextmanager
    def _changing(self) -> Iterator[float]:
        """Holds the lock and yields the time. Afterwards it wakes whoever waits for a change."""
        with self._changed:
            try:
                yield self._now_s()
            finally:
                self._used_s = self._now_s()
                self._changed.notify_all()
                if self._is_resting:
                    self._is_resting = False
                    self._maintenance.wake()

    def _holding(self, keys: Sequence[Key]) -> PeerPrefix:
        with self._lock:
            return self.shard.holding(keys, now_s=self._now_s())

    async def _wait_for_chunks(self, pin: Pin) -> None:
        """They may only just have been computed."""
        began_s = time.monotonic()
        for part in range(pin.num_parts):
            keys = part_keys(pin.keys, part)
            while (held := self._holding(keys)).num_chunks < len(keys) or (
                pin.with_checkpoint and keys and not self._has_ready_checkpoint(keys[-1])
            ):
                if time.monotonic() - began_s > WAIT_FOR_PINNED_S + held.more_coming * WAIT_FOR_WRITER_S:
                    return
                await asyncio.sleep(0.01)

    def _has_ready_checkpoint(self, last: Key) -> bool:
        return self._holding(checkpoint_keys(last)).num_chunks > 0

    def _maintain(self) -> float:
        """Returns how long it can wait for the next time."""
        with self._changed:
            now_s = self._now_s()
            self._copies.collect(now_s)
            if self.shared:
                self.shared.maintain(now_s)
            if now_s - self._maintained_s >= MAINTENANCE_PERIOD_S:
                self._maintained_s = now_s
                self.shard.maintain(Process.is_alive, now_s=now_s)
                if self._transfer_client:
                    self._transfer_client.maintain()
                if self._journal:
                    self._journal.publish()
            for flush, num_unwritten in self._flushes.items():
                if num_unwritten is None and flush.advance(now_s):
                    self._flushes[flush] = flush.count_unwritten()
            self._changed.notify_all()
            if self._flushes or self.shard.is_busy or (self.shared and self.shared.is_busy):
                self._used_s = now_s
            # It stays up until what was used last has been idle for long enough to go to disk.
            self._is_resting = now_s - self._used_s > IDLE_S + 4 * MAINTENANCE_PERIOD_S
            if not self._is_resting:
                return MAINTENANCE_PERIOD_S
            return max(min(self.shard.next_expiry_s - now_s, LONGEST_REST_S), MAINTENANCE_PERIOD_S)
