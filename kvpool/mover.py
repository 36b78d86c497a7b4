"""Moves chunks between an engine's blocks and the shard's slots with one copy.

These calls block, so engines make them on background threads.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from memplane.kvpool.index.keys import Key
from memplane.kvpool.link import Device, Link, ShardClient, ShardError
from memplane.kvpool.messages import Found, Grant, Offer, Ticket, patiently
from memplane.kvpool.policy.base import Turn
from memplane.kvpool.process import Process
from memplane.kvpool.tiers.slab import PENDING, Buffer, Slot

WAIT_FOR_CHUNK_S = 3.0  # For any one, on its way from a disk or another node.
_serials = itertools.count()
Copy = Callable[[Buffer, Sequence[int], Sequence[int], object], None]


class Copier(Device, Protocol):
    @property
    def block_bytes(self) -> int: ...
    def load(self, slab: Buffer, offsets: Sequence[int], block_ids: Sequence[int], after: object) -> None: ...
    def store(self, slab: Buffer, offsets: Sequence[int], block_ids: Sequence[int], after: object) -> None: ...


class Mover:
    def __init__(self, shard: ShardClient, copier: Copier, blocks_per_chunk: int) -> None:
        self.link = Link(shard, copier)
        self._shard, self._copier, self._blocks_per_chunk = shard, copier, blocks_per_chunk
        self._process = Process.current()

    def load(
        self,
        keys: Sequence[Key],
        found: Found,
        block_ids: Sequence[int | None],
        after: object = None,
        copy: Copy | None = None,
    ) -> int:
        """Fill the blocks of each chunk, bar those given as None. Returns how many chunks, from the first, are sound.

        The blocks of the other chunks may hold anything. `copy` takes the place of the copier's own.
        """
        num_sound, ticket, copy = 0, Ticket(self._process, next(_serials)), copy or self._copier.load
        with suppress(ShardError), self.link.use() as same_epoch:
            # Chunks nearly always lie where the lookup saw them, and a call costs as much as copying 30 MB.
            if found.epoch == self.link.epoch and len(found.slots) >= len(keys):
                num_sound = self._read(copy, found.slots[: len(keys)], 0, block_ids, after)
            if num_sound < len(keys):
                try:
                    grant = same_epoch(patiently(lambda: self._shard.lease(ticket, keys, found.remote)))
                    num_sound = self._read(copy, grant.slots, num_sound, block_ids, after)
                finally:
                    self._shard.release(ticket)
        return num_sound

    def store(
        self,
        tenant: str,
        parent: Key | None,
        keys: Sequence[Key],
        block_ids: Sequence[int],
        after: object = None,
        copy: Copy | None = None,
    ) -> None:
        """Publish those of the chunks that the pool lacks and has room for."""
        offer = Offer(tenant, parent, keys, self._copier.block_bytes * self._blocks_per_chunk)

        def write_some() -> Grant:
            ticket, written = Ticket(self._process, next(_serials)), False
            try:
                grant = same_epoch(self._shard.reserve(ticket, offer))
                own_ids = block_ids[grant.first * self._blocks_per_chunk :]
                self._copy(copy or self._copier.store, grant.slots, own_ids, after)
                written = True
                return grant
            finally:
                self._shard.finish_write(ticket, written)

        # A lost store is a later miss, and the link has logged the cause.
        with suppress(ShardError), self.link.use() as same_epoch:
            patiently(write_some)

    def end_turn(self, request: str, turn: Turn) -> None:
        with suppress(ShardError), self.link.use():
            self._shard.end_turn(request, turn)

    def _read(
        self, copy: Copy, slots: Sequence[Slot], first: int, block_ids: Sequence[int | None], after: object
    ) -> int:
        """Copy the chunks from `first` on, as they land. Returns the index of the first that is not sound."""
        while first < len(slots):
            deadline_s = time.monotonic() + WAIT_FOR_CHUNK_S
            while self._generation(slots[first]) == slots[first].generation | PENDING and time.monotonic() < deadline_s:
                time.sleep(0.0005)
            landed = self._unchanged(slots[first:])
            self._copy(copy, landed, block_ids[first * self._blocks_per_chunk :], after)
            num_sound = len(self._unchanged(landed))
            first += num_sound
            if not landed or num_sound < len(landed):
                break
        return first

    def _copy(self, copy: Copy, slots: Sequence[Slot], block_ids: Sequence[int | None], after: object) -> None:
        block_bytes = self._copier.block_bytes
        batches: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for index, block_id in enumerate(block_ids[: len(slots) * self._blocks_per_chunk]):
            if block_id is not None:
                chunk, position = divmod(index, self._blocks_per_chunk)
                offsets, ids = batches[slots[chunk].slab]
                offsets.append(slots[chunk].offset + position * block_bytes)
                ids.append(block_id)
        for slab, (offsets, ids) in batches.items():
            copy(self.link.slabs[slab].data, offsets, ids, after)

    def _generation(self, slot: Slot) -> int:
        return self.link.slabs[slot.slab].generation(slot.offset)

    def _unchanged(self, slots: Sequence[Slot]) -> list[Slot]:
        return list(itertools.takewhile(lambda slot: self._generation(slot) == slot.generation, slots))
