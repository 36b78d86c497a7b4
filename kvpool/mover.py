"""Finds chunks, and moves them between an engine's blocks and the shard's slots with one copy.

These calls block, so engines make them on background threads.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from memplane.kvpool.keys import Key
from memplane.kvpool.link import Device, Link, ShardClient, ShardError
from memplane.kvpool.messages import Found, Grant, Ticket
from memplane.kvpool.process import Process
from memplane.kvpool.slab import Buffer, Slot

WAIT_FOR_WRITER_S = 0.5
_serials = itertools.count()
_Reply = TypeVar("_Reply", Found, Grant)
_Copy = Callable[[Buffer, Sequence[int], Sequence[int], object], None]


class Copier(Device, Protocol):
    @property
    def block_bytes(self) -> int: ...
    def load(self, slab: Buffer, offsets: Sequence[int], block_ids: Sequence[int], after: object) -> None: ...
    def store(self, slab: Buffer, offsets: Sequence[int], block_ids: Sequence[int], after: object) -> None: ...


def find_chunks(link: Link, keys: Sequence[Key]) -> Found | None:
    """Those of `keys`, from the first, that the pool holds. None if the shard is away."""
    try:
        with link.use():
            return _after_other_writers(lambda: link.shard.lookup(keys))
    except ShardError:
        return None


class Mover:
    def __init__(self, shard: ShardClient, copier: Copier, blocks_per_chunk: int) -> None:
        self.link = Link(shard, copier)
        self._shard, self._copier, self._blocks_per_chunk = shard, copier, blocks_per_chunk
        self._process = Process.current()

    def load(self, keys: Sequence[Key], found: Found, block_ids: Sequence[int | None], after: object = None) -> int:
        """Fill the blocks of each chunk, bar those given as None. Returns how many chunks, from the first, are sound.

        The blocks of the other chunks may hold anything.
        """
        ticket = Ticket(self._process, next(_serials))
        try:
            with self.link.use() as same_epoch:
                # Chunks nearly always lie where the lookup saw them, and a call costs as much as copying 30 MB.
                if found.epoch == self.link.epoch and self._read(found.slots, block_ids, after) == len(keys):
                    return len(keys)
                try:
                    return self._read(same_epoch(self._shard.lease(ticket, keys)).slots, block_ids, after)
                finally:
                    self._shard.release(ticket)
        except ShardError:
            return 0

    def store(self, parent: Key | None, keys: Sequence[Key], block_ids: Sequence[int], after: object = None) -> None:
        """Publish those of the chunks that the pool lacks and has room for."""
        ticket = Ticket(self._process, next(_serials))
        chunk_bytes = self._copier.block_bytes * self._blocks_per_chunk
        try:
            with self.link.use() as same_epoch:
                written = False
                try:
                    grant = _after_other_writers(lambda: self._shard.reserve(ticket, parent, keys, chunk_bytes))
                    missing = block_ids[same_epoch(grant).first * self._blocks_per_chunk :]
                    self._copy(self._copier.store, grant.slots, missing, after)
                    written = True
                finally:
                    self._shard.finish_write(ticket, written)
        except ShardError:
            pass  # A lost store is a later miss, and the link has logged the cause.

    def _read(self, slots: Sequence[Slot], block_ids: Sequence[int | None], after: object) -> int:
        slots = list(itertools.takewhile(self._is_unchanged, slots))
        self._copy(self._copier.load, slots, block_ids, after)
        return sum(1 for _ in itertools.takewhile(self._is_unchanged, slots))

    def _copy(self, copy: _Copy, slots: Sequence[Slot], block_ids: Sequence[int | None], after: object) -> None:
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

    def _is_unchanged(self, slot: Slot) -> bool:
        return self.link.slabs[slot.slab].generation(slot.offset) == slot.generation


def _after_other_writers(ask: Callable[[], _Reply]) -> _Reply:
    """An agent's next turn can arrive while its last is still being stored. A short wait beats computing it again."""
    deadline_s = time.monotonic() + WAIT_FOR_WRITER_S
    while (reply := ask()).more_coming and time.monotonic() < deadline_s:
        time.sleep(0.002)
    return reply
