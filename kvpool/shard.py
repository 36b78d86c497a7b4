"""A node's share of the pool: which chunk lies in which slot, and who is reading or writing it.

Chunks form a tree, each under the chunk before it, and only leaves are evicted. So every prefix held is whole, tails
leave before heads, and a lease on a chunk protects all that precede it.
"""

import itertools
import uuid
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from memplane.kvpool.allocator import Allocator
from memplane.kvpool.keys import Key
from memplane.kvpool.lru import Lru
from memplane.kvpool.messages import Found, Grant, Ticket, Usage
from memplane.kvpool.process import Process
from memplane.kvpool.slab import Slab, Slot, slot_bytes

LEASE_S = 30.0
STALLED_WRITE_S = 2.0  # Nobody is told to wait for a write older than this.


@dataclass(slots=True, eq=False)
class _Chunk:
    key: Key
    parent: "_Chunk | None"
    slot: Slot
    num_bytes: int
    used_s: float
    published: bool = False
    num_holds: int = 1  # Its writer, its children and its leases. At zero it may be evicted.


class Shard:
    def __init__(self, slabs: Sequence[Slab]) -> None:
        self.epoch = uuid.uuid4().hex
        self._slabs = slabs
        self._allocator = Allocator([len(slab.data) for slab in slabs])
        self._policy = Lru()
        self._chunks: dict[Key, _Chunk] = {}
        self._leases: OrderedDict[Ticket, tuple[_Chunk, float]] = OrderedDict()  # Soonest to expire first.
        self._writes: dict[Ticket, list[_Chunk]] = {}
        self._generations = itertools.count(1)
        self._used_bytes = 0

    def lookup(self, keys: Sequence[Key], *, now_s: float) -> Found:
        """How many of `keys`, from the first, can be read. That counts as a use of them."""
        held = self._published_prefix(keys, now_s)
        following = self._chunks.get(keys[len(held)]) if len(held) < len(keys) else None
        more_coming = following is not None and now_s - following.used_s < STALLED_WRITE_S
        return Found(self.epoch, [chunk.slot for chunk in held], more_coming)

    def lease(self, ticket: Ticket, keys: Sequence[Key], *, now_s: float) -> Grant:
        """Keep the readable prefix of `keys` in place until `release`, or for LEASE_S."""
        held = self._published_prefix(keys, now_s)
        if held:
            self._hold(held[-1])
            self._leases[ticket] = held[-1], now_s + LEASE_S
        return Grant(self.epoch, 0, [chunk.slot for chunk in held])

    def release(self, ticket: Ticket) -> None:
        if lease := self._leases.pop(ticket, None):
            self._let_go(lease[0])

    def reserve(
        self, ticket: Ticket, parent: Key | None, keys: Sequence[Key], chunk_bytes: int, *, now_s: float
    ) -> Grant:
        """Give slots to those of `keys` that are missing, as far as there is room. They follow `parent`.

        No timeout ends a reservation, since none could stop the writer: only `finish_write` and `reap` do.
        """
        path = [parent, *keys] if parent else keys
        found = self.lookup(path, now_s=now_s)
        first = len(found.slots) - (len(path) - len(keys))
        if first < 0:
            return Grant(self.epoch, 0, [], found.more_coming)
        previous = self._chunks[path[len(found.slots) - 1]] if found.slots else None
        reserved: list[_Chunk] = []
        for key in keys[first:]:
            if key in self._chunks or not (previous := self._add(key, previous, slot_bytes(chunk_bytes), now_s)):
                break
            reserved.append(previous)
        if reserved:
            self._writes[ticket] = reserved
        return Grant(self.epoch, first, [chunk.slot for chunk in reserved], found.more_coming)

    def finish_write(self, ticket: Ticket, *, publish: bool) -> None:
        """The writer has stopped writing. Publish its chunks, or take their slots back."""
        for chunk in reversed(self._writes.pop(ticket, [])):
            if publish:
                chunk.published = True
                self._let_go(chunk)
            else:
                self._remove(chunk)

    def reap(self, is_alive: Callable[[Process], bool], *, now_s: float) -> None:
        """End the leases that have expired, and all that dead processes held."""
        while self._leases and next(iter(self._leases.values()))[1] <= now_s:
            self.release(next(iter(self._leases)))
        tickets = [*self._leases, *self._writes]
        dead = {owner for owner in {ticket.owner for ticket in tickets} if not is_alive(owner)}
        for ticket in tickets:
            if ticket.owner in dead:
                self.release(ticket)
                self.finish_write(ticket, publish=False)

    def usage(self) -> Usage:
        pending = sum(map(len, self._writes.values()))
        capacity = sum(len(slab.data) for slab in self._slabs)
        return Usage(capacity, self._used_bytes, len(self._chunks) - pending, len(self._leases), pending)

    def _published_prefix(self, keys: Sequence[Key], now_s: float) -> list[_Chunk]:
        held = []
        for key in keys:
            chunk = self._chunks.get(key)
            if chunk is None or not chunk.published:
                break
            held.append(chunk)
        if held:  # Its ancestors inherit the time when it leaves.
            self._hold(held[-1])
            held[-1].used_s = now_s
            self._let_go(held[-1])
        return held

    def _add(self, key: Key, parent: _Chunk | None, num_bytes: int, now_s: float) -> _Chunk | None:
        if num_bytes > self._allocator.largest_bytes:
            return None
        if parent:
            self._hold(parent)
        while (place := self._allocator.allocate(num_bytes)) is None:
            if (victim := self._policy.pop_victim()) is None:
                if parent:
                    self._let_go(parent)
                return None
            self._remove(self._chunks[victim])
        slot = Slot(*place, next(self._generations))
        self._slabs[slot.slab].set_generation(slot.offset, slot.generation)
        self._used_bytes += num_bytes
        self._chunks[key] = _Chunk(key, parent, slot, num_bytes, now_s)
        return self._chunks[key]

    def _remove(self, chunk: _Chunk) -> None:
        del self._chunks[chunk.key]
        self._slabs[chunk.slot.slab].set_generation(chunk.slot.offset, 0)
        self._allocator.free(chunk.slot.slab, chunk.slot.offset, chunk.num_bytes)
        self._used_bytes -= chunk.num_bytes
        if chunk.parent:
            chunk.parent.used_s = max(chunk.parent.used_s, chunk.used_s)
            self._let_go(chunk.parent)

    def _hold(self, chunk: _Chunk) -> None:
        chunk.num_holds += 1
        self._policy.withdraw(chunk.key)

    def _let_go(self, chunk: _Chunk) -> None:
        chunk.num_holds -= 1
        if chunk.num_holds == 0:
            self._policy.offer(chunk.key, used_s=chunk.used_s)
