"""A node's share of the pool, as engines see it: lookups, leases, reservations and pins over its tiers."""

import itertools
import uuid
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from memplane.kvpool.index.keys import Key, checkpoint_keys, part_keys
from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.messages import (
    CheckpointEnds,
    DiskLocation,
    LeaseId,
    LookupResult,
    PeerPrefix,
    Pin,
    RemotePrefix,
    SlotGrant,
    StoreRequest,
)
from memplane.kvpool.policy.base import ChunkRun, FinishedRequest, LastUse
from memplane.kvpool.policy.pins import Pins
from memplane.kvpool.policy.prefetch import Prefetches
from memplane.kvpool.process import Process
from memplane.kvpool.tiers.bounce_buffer import BounceBuffer, Fetch
from memplane.kvpool.tiers.dram import Dram
from memplane.kvpool.tiers.placement import Placement
from memplane.kvpool.tiers.slab import slot_bytes
from memplane.kvpool.tiers.tier import Tier

if TYPE_CHECKING:
    from memplane.kvpool.shared.writer import SegmentWriter

LEASE_S = 30.0
STALLED_WRITE_S = 2.0  # Nobody is told to wait for a write older than this.
TOOL_CALL_NEWS_S = 0.25  # Only the ingress can tell a tool call. Its word and the engine's arrive within about this.
TOLD_CHECKPOINTS = 4  # For each tier. The parts of a cache must have one in common.
_MAX_TOOL_CALLS = 4096


class _Lease(NamedTuple):
    holds: list[tuple[Tier, Chunk]]
    expires_s: float


class Shard:
    def __init__(self, placement: Placement, pin_quotas: Mapping[str, int]) -> None:
        assert isinstance(placement.dram, Dram)
        self.epoch = uuid.uuid4().hex
        self.placement = placement
        self.dram = placement.dram
        self.pins = Pins(self.dram, pin_quotas)
        self.prefetches = Prefetches(self.dram)
        self.fetch: Fetch | None = None
        """If there are other nodes, or a shared tier."""
        self.shared_writer: SegmentWriter | None = None
        self._bounce_buffer = BounceBuffer(self.dram, placement)
        self._leases: OrderedDict[LeaseId, _Lease] = OrderedDict()  # Soonest to expire first.
        self._writes: dict[LeaseId, list[Chunk]] = {}
        self._ended_turns: deque[tuple[float, str, FinishedRequest]] = deque()
        self._tool_calls: OrderedDict[str, None] = OrderedDict()

    @property
    def is_busy(self) -> bool:
        """Something is under way that `maintain` may have to end."""
        tiers = (self.dram, *self.placement.disks)
        is_copying = self.dram.passing or any(tier.unready or tier.lingering for tier in tiers)
        return bool(self._leases or self._writes or self._ended_turns or is_copying)

    @property
    def next_expiry_s(self) -> float:
        return min(self.pins.next_expiry_s, self.prefetches.next_expiry_s)

    def lookup(self, keys: Sequence[Key], *, now_s: float) -> LookupResult:
        """How many of `keys`, from the first, can be read. That counts as a use of them."""
        ready, is_being_written = self._use(keys, now_s)
        self.prefetches.note_use(self.dram.chunks[key] for key in keys[: self.dram.count_prefix(keys)])
        num_chunks = max(len(ready), self.placement.count_on_disk(keys))
        slots = list(map(self.dram.slot, ready))
        disk_chunk_s = self.placement.disk_chunk_s(keys, len(ready), now_s)
        more_coming = (is_being_written or self.placement.is_behind) and num_chunks == len(ready)
        more_coming = more_coming or self._is_being_written(keys, num_chunks, now_s)
        return LookupResult(self.epoch, slots, num_chunks, more_coming, disk_chunk_s)

    def holding(self, keys: Sequence[Key], *, now_s: float) -> PeerPrefix:
        """As `lookup`, for another shard, which may only be comparing holders. It does not count as a use."""
        num_ready = self.dram.count_ready(keys)
        num_chunks = max(num_ready, self.placement.count_on_disk(keys))
        more_coming = self._is_being_written(keys, num_chunks, now_s)
        if not num_chunks:
            return PeerPrefix(0, "", 0, 0.0, more_coming)
        first = next(tier.chunks[keys[0]] for tier in (self.dram, *self.placement.disks) if keys[0] in tier.chunks)
        disk_s = self.placement.disk_chunk_s(keys, num_ready, now_s) * (num_chunks - num_ready)
        return PeerPrefix(num_chunks, first.tenant, first.num_bytes, disk_s / num_chunks, more_coming)

    def checkpoints(self, keys: Sequence[Key]) -> CheckpointEnds:
        """With those that are being written. It does not count as a use."""
        tiers = self.placement.readable_tiers()
        ends = {end for tier in tiers for end in itertools.islice(tier.checkpoints(keys), TOLD_CHECKPOINTS)}
        return CheckpointEnds(sorted(ends), max(tier.count_prefix(keys) for tier in tiers))

    def lease(
        self, lease_id: LeaseId, keys: Sequence[Key], remote: RemotePrefix | None = None, *, now_s: float
    ) -> SlotGrant:
        """Bring the pool's prefix of `keys` into DRAM, and keep it there until `release`, or for LEASE_S.

        The slots of chunks that are on their way are granted too. Their generations tell when they have landed.
        What DRAM has no room for is left to `lease_buffered`.
        """
        self.release(lease_id)
        num_held = self.placement.count_on_disk(keys)
        is_long = self._is_long(keys, num_held)
        chunks = self._use(keys, now_s)[0] if is_long else self._bring(keys, now_s)
        if len(chunks) < num_held:
            for disk in self.placement.disks:  # Or the stores of others could evict it before it is read.
                disk.touch(keys, [ChunkRun(num_held, LastUse(now_s, running=True))])
        elif remote and self.fetch:
            num_held = min(remote.num_chunks, len(keys))
            is_long = num_held > self.dram.most_chunks(remote.tenant, remote.chunk_bytes)
            chunks = chunks if is_long else self._borrow(keys[:num_held], remote, now_s)
        if chunks:
            self.dram.hold(chunks[-1])
            self._hold(lease_id, [(self.dram, chunks[-1])], now_s)
        more_coming = len(chunks) < num_held and not is_long and self.placement.is_making_room(now_s)
        return SlotGrant(self.epoch, 0, list(map(self.dram.slot, chunks)), more_coming)

    def lease_buffered(
        self, lease_id: LeaseId, keys: Sequence[Key], remote: RemotePrefix | None = None, *, now_s: float
    ) -> SlotGrant:
        """Add to a lease the first few of `keys`, which may lie anywhere in a prompt. They do not stay in DRAM."""
        held = self.leased(lease_id)
        chunks = self._bounce_buffer.load(keys, held, remote, self.fetch, now_s)
        self._hold(lease_id, [(self.dram, chunk) for chunk in chunks], now_s)
        lacks_room = bool(keys and not chunks and not held and (remote or self.placement.disk_with(keys[0])))
        return SlotGrant(self.epoch, 0, list(map(self.dram.slot, chunks)), lacks_room)

    def locate(self, lease_id: LeaseId, keys: Sequence[Key], *, now_s: float) -> list[DiskLocation]:
        """Likewise, for an engine that reads the disks itself."""
        holds: list[tuple[Tier, Chunk]] = []
        for key in keys:
            if not (disk := self.placement.disk_with(key)):
                break
            disk.hold(disk.chunks[key])
            holds.append((disk, disk.chunks[key]))
            self.placement.copies.count_direct_read(disk, disk.chunks[key].num_bytes)
        self._hold(lease_id, holds, now_s)
        return [disk.locate(chunk) for disk, chunk in holds]

    def leased(self, lease_id: LeaseId) -> list[Chunk]:
        return [chunk for _, chunk in self._leases[lease_id].holds] if lease_id in self._leases else []

    def release(self, lease_id: LeaseId) -> None:
        lease = self._leases.pop(lease_id, None)
        for tier, chunk in lease.holds if lease else ():
            tier.release(chunk)

    def reserve(self, lease_id: LeaseId, offer: StoreRequest, *, now_s: float) -> SlotGrant:
        """Give slots to the next of the offered chunks that the pool lacks: in DRAM, or else on the way to a disk.

        No timeout ends a reservation, since none could stop the writer: only `finish_write` or its death.
        """
        path = [offer.parent, *offer.keys] if offer.parent else offer.keys
        first = 0
        reserved = list[Chunk]()
        more_coming = False
        if not self._is_long(path, self.placement.count_on_disk(path)):
            first, reserved, more_coming = self._reserve_in_dram(offer, path, now_s)
        if not reserved and not more_coming and self.placement.disks:
            first, reserved, more_coming = self._reserve_for_disk(offer, path, first, now_s)
        elif not reserved and not more_coming and self.shared_writer and first < len(path):
            first, reserved, more_coming = self._reserve_for_shared(self.shared_writer, offer, path, first, now_s)
        for chunk in reserved:
            self.dram.view(chunk)[offer.chunk_bytes :] = 0  # Or the end of an earlier chunk would go to disk with it.
            self._writes.setdefault(lease_id, []).append(chunk)
        return SlotGrant(
            self.epoch, max(first - bool(offer.parent), 0), list(map(self.dram.slot, reserved)), more_coming
        )

    def finish_write(self, lease_id: LeaseId, *, publish: bool) -> None:
        """The writer has stopped writing. Publish its chunks, or take their slots back."""
        for chunk in self._writes.pop(lease_id, []):
            if chunk in self.dram.passing:
                self._bounce_buffer.finish_write(chunk, publish=publish)
            else:
                self.dram.end_write(chunk, is_sound=publish)
            if publish and self.shared_writer:
                self.shared_writer.note_stored(chunk.key, chunk.visit.used_s)

    def end_turn(self, request: str, turn: FinishedRequest, *, now_s: float) -> None:
        self._ended_turns.append((now_s, request, turn))

    def note_tool_call(self, request: str) -> None:
        self._tool_calls[request] = None
        if len(self._tool_calls) > _MAX_TOOL_CALLS:
            self._tool_calls.popitem(last=False)

    def pin(self, pin: Pin, *, now_s: float) -> int:
        """Pin the pool's prefix of every part, or of none and raise PinRefused. Returns its length in chunks."""
        prefixes = []
        if not pin.waits:
            self.unpin(pin.name)
        keys = self._through_checkpoint(pin) if pin.with_checkpoint else pin.keys
        with ExitStack() as held:  # Or bringing one part in could evict another.
            for part in range(pin.num_parts):
                chunks = self._bring(part_keys(keys, part), now_s)
                if not chunks or (pin.with_checkpoint and len(chunks) < len(keys)):
                    self.unpin(pin.name)
                    return 0
                self.dram.hold(chunks[-1])
                held.callback(self.dram.release, chunks[-1])
                prefixes.append(chunks)
            with ExitStack() as undo:
                for part, chunks in enumerate(prefixes):
                    name = _part_name(pin.name, part)
                    if name not in self.pins.names:
                        undo.callback(self.pins.release, name)
                    self.pins.pin(name, chunks[-1], pin.ttl_s, now_s, is_implied=pin.is_implied)
                undo.pop_all()
        return min((sum(not chunk.is_in_checkpoint for chunk in chunks) for chunks in prefixes), default=0)

    def unpin(self, name: str) -> None:
        part = 0
        while self.pins.release(_part_name(name, part)):
            part += 1

    def prefetch(
        self, keys: Sequence[Key], remote: RemotePrefix | None, budget_bytes: int, keep_since_s: float, *, now_s: float
    ) -> None:
        """Begin to bring `keys` into DRAM, if they fit the budget beside the guesses made since that time."""
        first = self.dram.count_prefix(keys)
        held = self.holding(keys, now_s=now_s)
        source = remote if remote and remote.num_chunks > held.num_chunks else held
        num_bytes = (source.num_chunks - first) * source.chunk_bytes
        if num_bytes > 0 and self.prefetches.make_room(num_bytes, budget_bytes, keep_since_s):
            first = self.dram.count_prefix(keys)
            chunks = self._bring(keys, now_s)
            if remote and source is remote and len(chunks) >= held.num_chunks:
                chunks = self._borrow(keys[: remote.num_chunks], remote, now_s)
            self.prefetches.add(chunks[first:], now_s)

    def maintain(self, is_alive: Callable[[Process], bool], *, now_s: float) -> None:
        """Call a few times a second while it is busy or has just been used, and at `next_expiry_s`."""
        while self._ended_turns and self._ended_turns[0][0] + TOOL_CALL_NEWS_S <= now_s:
            ended_s, request, turn = self._ended_turns.popleft()
            self.placement.record(turn._replace(tool_call=request in self._tool_calls), ended_s)
        self._reap(is_alive, now_s)
        self.pins.expire(now_s)
        self.prefetches.expire(now_s)
        self.placement.maintain(now_s, self.pins)

    def describe(self) -> dict[str, object]:
        tiers = [self.dram.describe() | {"pinned_bytes": self.pins.tenant_bytes.total()}]
        tiers += [disk.describe() | self.placement.copies.describe(disk) for disk in self.placement.disks]
        pending = sum(map(len, self._writes.values())) + sum(len(disk.unready) for disk in self.placement.disks)
        prefetch = self.prefetches.describe()
        return {"pending_writes": pending, "leases": len(self._leases), "tiers": tiers, "prefetch": prefetch}

    def _through_checkpoint(self, pin: Pin) -> list[Key]:
        """Its keys as far as the latest checkpoint that every part has, and then that checkpoint's."""
        ends = [set(self.checkpoints(part_keys(pin.keys, part)).ends) for part in range(pin.num_parts)]
        if not (end := max(set.intersection(*ends), default=0)):
            return []
        (key,) = checkpoint_keys(pin.keys[end - 1])
        last = next(tier.chunks[key] for tier in self.placement.readable_tiers() if key in tier.chunks)
        return [chunk.key for chunk in last.to_root()][::-1]

    def _use(self, keys: Sequence[Key], now_s: float) -> tuple[list[Chunk], bool]:
        """The prefix that is ready in DRAM, and whether the next chunk will be in a moment."""
        count = self.dram.count_ready(keys)
        self.dram.touch(keys, [ChunkRun(count, LastUse(now_s, running=True))] if count else [])
        return [self.dram.chunks[key] for key in keys[:count]], self._is_being_written(keys, count, now_s)

    def _is_being_written(self, keys: Sequence[Key], index: int, now_s: float) -> bool:
        if index == len(keys):
            return False
        chunk = self.dram.chunks.get(keys[index]) or self._bounce_buffer.on_its_way(keys[index])
        return chunk is not None and now_s - chunk.visit.used_s < STALLED_WRITE_S

    def _hold(self, lease_id: LeaseId, holds: Sequence[tuple[Tier, Chunk]], now_s: float) -> None:
        """Add holds that have been taken to that lease, and renew it."""
        lease = self._leases.pop(lease_id, None)
        if lease or holds:
            self._leases[lease_id] = _Lease([*(lease.holds if lease else ()), *holds], now_s + LEASE_S)

    def _is_long(self, keys: Sequence[Key], num_on_disk: int) -> bool:
        """A prefix that DRAM cannot hold whole stays out, since it would push everything else out for nothing."""
        return num_on_disk > 0 and num_on_disk > self.placement.most_in_dram(keys[0])

    def _reserve_in_dram(self, offer: StoreRequest, path: Sequence[Key], now_s: float) -> tuple[int, list[Chunk], bool]:
        """Where in `path` DRAM's own chunks end, those reserved after them, and whether waiting would give more."""
        ready, is_being_written = self._use(path, now_s)
        if is_being_written or (offer.parent and not ready):
            return len(ready), [], is_being_written
        last = ready[-1] if ready else None
        visit = LastUse(now_s, running=True)
        size = slot_bytes(offer.chunk_bytes)
        reserved: list[Chunk] = []
        for key in path[len(ready) :]:
            if key in self.dram.chunks or not (last := self.placement.add(key, last, visit, offer.tenant, size, now_s)):
                break
            reserved.append(last)
        is_short = len(ready) + len(reserved) < len(path)
        return len(ready), reserved, is_short and (bool(reserved) or self.placement.is_making_room(now_s))

    def _reserve_for_disk(
        self, offer: StoreRequest, path: Sequence[Key], num_in_dram: int, now_s: float
    ) -> tuple[int, list[Chunk], bool]:
        """Likewise, in the bounce buffer, for those that no tier has."""
        first = max([num_in_dram, *(disk.count_prefix(path) for disk in self.placement.disks)])
        if self._is_being_written(path, first, now_s):
            return first, [], True
        if first == len(path) or (offer.parent and not first):
            return first, [], False
        parent = path[first - 1] if first else None
        size = slot_bytes(offer.chunk_bytes)
        wanted = Chunk(path[first], None, LastUse(now_s, running=True), offer.tenant, size)
        if not self.dram.could_hold(offer.tenant, size) or not (disk := self.placement.disk_for(parent, wanted, now_s)):
            return first, [], False
        sink = partial(self.placement.write_through, disk)
        reserved = self._bounce_buffer.reserve(sink, parent, path[first:], offer.tenant, size, now_s)
        is_moving = bool(reserved or self.dram.passing or self.placement.copies.writes())
        return first, reserved, is_moving and first + len(reserved) < len(path)

    def _reserve_for_shared(
        self, writer: "SegmentWriter", offer: StoreRequest, path: Sequence[Key], num_in_dram: int, now_s: float
    ) -> tuple[int, list[Chunk], bool]:
        """Likewise, on a node with no disk."""
        size = slot_bytes(offer.chunk_bytes)
        is_allowed = writer.is_for(offer.tenant) and self.dram.could_hold(offer.tenant, size)
        if not is_allowed or not writer.is_taking_spills(size, now_s):
            return num_in_dram, [], False
        first = writer.count_spilled(path, num_in_dram, now_s)
        if first is None or self._is_being_written(path, first, now_s):
            return first or num_in_dram, [], True
        if first == len(path) or (offer.parent and not first):
            return first, [], False
        parent = path[first - 1] if first else None
        reserved = self._bounce_buffer.reserve(writer.spill, parent, path[first:], offer.tenant, size, now_s)
        is_moving = bool(reserved or self.dram.passing or writer.is_uploading)
        return first, reserved, is_moving and first + len(reserved) < len(path)

    def _borrow(self, keys: Sequence[Key], remote: RemotePrefix, now_s: float) -> list[Chunk]:
        """Begin to read from that node those of `keys` that are neither in DRAM nor on their way."""
        chunks = [self.dram.chunks[key] for key in keys[: self.dram.count_prefix(keys)]]
        visit = LastUse(now_s, running=True)
        first = len(chunks)
        for key in keys[first:]:
            parent = chunks[-1] if chunks else None
            if not (chunk := self.placement.add(key, parent, visit, remote.tenant, remote.chunk_bytes, now_s)):
                break
            chunks.append(chunk)
        if chunks[first:]:
            assert self.fetch
            self.fetch(remote.node, keys[: len(chunks)], chunks[first:])
        return chunks

    def _bring(self, keys: Sequence[Key], now_s: float) -> list[Chunk]:
        ready, _ = self._use(keys, now_s)
        self.placement.stage(keys, LastUse(now_s, running=True), now_s)
        count = min(self.dram.count_prefix(keys), max(len(ready), self.placement.count_on_disk(keys)))
        return [self.dram.chunks[key] for key in keys[:count]]

    def _reap(self, is_alive: Callable[[Process], bool], now_s: float) -> None:
        """End the leases that have expired, and all that dead processes held."""
        while self._leases and next(iter(self._leases.values())).expires_s <= now_s:
            self.release(next(iter(self._leases)))
        lease_ids = [*self._leases, *self._writes]
        dead = {owner for owner in {lease_id.owner for lease_id in lease_ids} if not is_alive(owner)}
        for lease_id in lease_ids:
            if lease_id.owner in dead:
                self.release(lease_id)
                self.finish_write(lease_id, publish=False)


def _part_name(name: str, part: int) -> bytes:
    return f"{name}/{part}".encode()
