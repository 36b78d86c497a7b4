"""Moves chunks between an engine's blocks and the shard's slots with one copy.

These calls block, so engines make them on background threads.
"""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

from memplane.kvpool.index.keys import Key
from memplane.kvpool.link import Device, Link, LocalShard
from memplane.kvpool.messages import WAIT_FOR_WRITER_S, Found, Offer, Ticket, patiently, pauses
from memplane.kvpool.policy.base import Turn
from memplane.kvpool.process import Process
from memplane.kvpool.server import ShardServer
from memplane.kvpool.tiers.slab import PENDING, Buffer, Slot
from memplane.wire.client import BlockingClient
from memplane.wire.errors import ApiError

logger = logging.getLogger(__name__)
WAIT_FOR_CHUNK_S = 3.0  # For any one, on its way from a disk or another node.
LANDING_PAUSES_S = 0.0005, 0.004  # The first and the longest. Each look takes the GIL from the engine.
_serials = itertools.count()
Copy = Callable[[Buffer, Sequence[int], Sequence[int], object], None]


class Copier(Device, Protocol):
    @property
    def block_bytes(self) -> int: ...
    def load(self, slab: Buffer, offsets: Sequence[int], block_ids: Sequence[int], after: object) -> None: ...
    def store(self, slab: Buffer, offsets: Sequence[int], block_ids: Sequence[int], after: object) -> None: ...


class Chunks(NamedTuple):
    """Chunks to store, which follow `parent`, and the blocks that hold them."""

    tenant: str
    parent: Key | None
    keys: Sequence[Key]
    block_ids: Sequence[int]
    copy: Copy | None = None
    """Takes the place of the copier's own."""


class Mover:
    def __init__(self, shard: LocalShard, copier: Copier, blocks_per_chunk: int) -> None:
        self.link = Link(shard, copier)
        self._copier = copier
        self._blocks_per_chunk = blocks_per_chunk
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
        num_sound = 0
        copy = copy or self._copier.load
        with suppress(ConnectionError), self.link.use() as shard:
            # Chunks nearly always lie where the lookup saw them, and then no call is needed.
            if found.epoch == self.link.epoch and len(found.slots) >= len(keys):
                num_sound = self._read(copy, found.slots[: len(keys)], 0, block_ids, after)
            if num_sound < len(keys):
                with self._ticket() as ticket:
                    grant = patiently(lambda: shard.call(ShardServer.lease, ticket, keys, found.remote))
                    num_sound = self._read(copy, self.link.check(grant).slots, num_sound, block_ids, after)
                    shard.notify(ShardServer.release, ticket)
        return num_sound

    def store(self, wanted: Sequence[Chunks], after: object = None) -> None:
        """Publish those that the pool lacks and has room for. Unless some must wait, that takes one call for all."""
        # A lost store is a later miss, and the link has logged the cause.
        with suppress(ConnectionError), self.link.use() as shard:
            waiting = self._write(shard, wanted, after)
            for pause_s in pauses(WAIT_FOR_WRITER_S):
                if not waiting:
                    return
                time.sleep(pause_s)
                waiting = self._write(shard, waiting, after)

    def end_turns(self, turns: Sequence[tuple[str, Turn]]) -> None:
        with suppress(ConnectionError), self.link.use() as shard:
            shard.notify(ShardServer.end_turns, turns)

    @contextmanager
    def _ticket(self) -> Iterator[Ticket]:
        """If anything goes wrong, the link gives the ticket back once it has connected again."""
        ticket = Ticket(self._process, next(_serials))
        try:
            yield ticket
        except Exception as error:
            self.link.unsettled.append(ticket)
            if isinstance(error, ConnectionError | ApiError):
                raise
            logger.exception("A copy to or from the KV pool failed.")
            raise ConnectionError("a copy failed") from None

    def _write(self, shard: BlockingClient, wanted: Sequence[Chunks], after: object) -> list[Chunks]:
        """Returns those that wait for room, or for another writer."""
        chunk_bytes = self._copier.block_bytes * self._blocks_per_chunk
        offers = [Offer(each.tenant, each.parent, each.keys, chunk_bytes) for each in wanted]
        with self._ticket() as ticket:
            grants = shard.call(ShardServer.reserve, ticket, offers)
            for chunks, grant in zip(wanted, map(self.link.check, grants), strict=True):
                block_ids = chunks.block_ids[grant.first * self._blocks_per_chunk :]
                self._copy(chunks.copy or self._copier.store, grant.slots, block_ids, after)
            if any(grant.slots for grant in grants):
                shard.notify(ShardServer.finish_write, ticket, True)
        return [chunks for chunks, grant in zip(wanted, grants, strict=True) if grant.more_coming]

    def _read(
        self, copy: Copy, slots: Sequence[Slot], first: int, block_ids: Sequence[int | None], after: object
    ) -> int:
        """Copy the chunks from `first` on, as they land. Returns the index of the first that is not sound."""
        while first < len(slots):
            for pause_s in pauses(WAIT_FOR_CHUNK_S, *LANDING_PAUSES_S):
                if self._generation(slots[first]) != slots[first].generation | PENDING:
                    break
                time.sleep(pause_s)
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
