"""Moves chunks between an engine's blocks and the shard's slots with one copy.

These calls block, so engines make them on background threads.
"""

import itertools
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from memplane.kvpool.index.keys import Key
from memplane.kvpool.link import Device, LocalShard, ShardLink
from memplane.kvpool.messages import (
    WAIT_FOR_WRITER_S,
    DiskLocation,
    LeaseId,
    LookupResult,
    RemotePrefix,
    SlotGrant,
    StoreRequest,
    pauses,
    retry_while_pending,
)
from memplane.kvpool.policy.base import FinishedRequest
from memplane.kvpool.process import Process
from memplane.kvpool.server import ShardServer
from memplane.kvpool.tiers.slab import PENDING, Buffer, Slot
from memplane.wire.client import BlockingClient
from memplane.wire.errors import ApiError

logger = logging.getLogger(__name__)
WAIT_FOR_CHUNK_S = 3.0  # For any one, on its way from a disk or another node.
LANDING_PAUSES_S = 0.0005, 0.004  # The first and the longest. Each look takes the GIL from the engine.
KEYS_AT_ONCE = 1024  # More than a bounce buffer holds.
_serials = itertools.count()
Copy = Callable[[Any, Sequence[int], Sequence[int], object], None]


class Copier(Device, Protocol):
    @property
    def block_bytes(self) -> int: ...
    def load(self, slab: Buffer, offsets: Sequence[int], block_ids: Sequence[int], after: object) -> None: ...
    def store(self, slab: Buffer, offsets: Sequence[int], block_ids: Sequence[int], after: object) -> None: ...


class DirectReader(Protocol):
    def read(
        self, keys: Sequence[Key], places: Sequence[DiskLocation]
    ) -> Generator[tuple[Any, Sequence[int]], None, None]:
        """Gives a buffer on the engine's device, and the offsets there of the next few chunks, up to a faulty one."""


class Chunks(NamedTuple):
    """Chunks to store, which follow `parent`, and the blocks that hold them."""

    tenant: str
    parent: Key | None
    keys: Sequence[Key]
    block_ids: Sequence[int]
    copy: Copy | None = None
    """Takes the place of the copier's own."""


class Mover:
    def __init__(
        self, shard: LocalShard, copier: Copier, blocks_per_chunk: int, direct: DirectReader | None = None
    ) -> None:
        self.link = ShardLink(shard, copier)
        self._copier = copier
        self._direct = direct
        self._blocks_per_chunk = blocks_per_chunk
        self._process = Process.current()

    def load(
        self,
        keys: Sequence[Key],
        found: LookupResult,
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
            if found.epoch == self.link.epoch and (self._direct or len(found.slots) >= len(keys)):
                num_sound = self._read(copy, found.slots[: len(keys)], 0, block_ids, after)
            if self._direct:
                num_sound = self._read_directly(shard, self._direct, copy, keys, num_sound, block_ids, after)
            if num_sound < len(keys):
                with self._lease(shard) as lease_id:
                    grant = retry_while_pending(lambda: shard.call(ShardServer.lease, lease_id, keys, found.remote))
                    num_sound = self._read(copy, self.link.check(grant).slots, num_sound, block_ids, after)
            while num_sound < len(keys):  # Another node may lend less at a time than a bounce buffer holds.
                first = num_sound
                num_sound = self._stream(shard, copy, keys, num_sound, found.remote, block_ids, after)
                if num_sound == first:
                    break
        return num_sound

    def store(self, wanted: Sequence[Chunks], after: object = None) -> None:
        """Publish those that the pool lacks and has room for. Unless some must wait, that takes one call for all."""
        # A lost store is a later miss, and the link has logged the cause.
        with suppress(ConnectionError), self.link.use() as shard:
            patience = pauses(WAIT_FOR_WRITER_S)
            while wanted:
                wanted, has_written = self._write(shard, wanted, after)
                if has_written:
                    patience = pauses(WAIT_FOR_WRITER_S)
                elif wanted:
                    if (pause_s := next(patience, None)) is None:
                        return
                    time.sleep(pause_s)

    def end_turns(self, turns: Sequence[tuple[str, FinishedRequest]]) -> None:
        with suppress(ConnectionError), self.link.use() as shard:
            shard.notify(ShardServer.end_turns, turns)

    @contextmanager
    def _lease_id(self) -> Iterator[LeaseId]:
        """If anything goes wrong, the link gives the lease back once it has connected again."""
        lease_id = LeaseId(self._process, next(_serials))
        try:
            yield lease_id
        except Exception as error:
            self.link.unsettled.append(lease_id)
            if isinstance(error, ConnectionError | ApiError):
                raise
            logger.exception("A copy to or from the KV pool failed.")
            raise ConnectionError("a copy failed") from None

    @contextmanager
    def _lease(self, shard: BlockingClient) -> Iterator[LeaseId]:
        with self._lease_id() as lease_id:
            yield lease_id
            shard.notify(ShardServer.release, lease_id)

    def _write(self, shard: BlockingClient, wanted: Sequence[Chunks], after: object) -> tuple[list[Chunks], bool]:
        """Returns what waits for room or for another writer, and whether anything was written."""
        size = self._blocks_per_chunk
        waiting = list[Chunks]()
        offers = [StoreRequest(each.tenant, each.parent, each.keys, self._copier.block_bytes * size) for each in wanted]
        with self._lease_id() as lease_id:
            grants = shard.call(ShardServer.reserve, lease_id, offers)
            for chunks, grant in zip(wanted, map(self.link.check, grants), strict=True):
                self._copy(
                    chunks.copy or self._copier.store, grant.slots, chunks.block_ids[grant.first * size :], after
                )
                if grant.more_coming or any(chunks.parent in each.keys for each in waiting):
                    if end := grant.first + len(grant.slots):
                        keys = chunks.keys
                        block_ids = chunks.block_ids[end * size :]
                        chunks = chunks._replace(parent=keys[end - 1], keys=keys[end:], block_ids=block_ids)
                    waiting += [chunks] if chunks.keys else []
            if has_written := any(grant.slots for grant in grants):
                shard.notify(ShardServer.finish_write, lease_id, True)
        return waiting, has_written

    def _stream(
        self,
        shard: BlockingClient,
        copy: Copy,
        keys: Sequence[Key],
        first: int,
        remote: RemotePrefix | None,
        block_ids: Sequence[int | None],
        after: object,
    ) -> int:
        """As `_read`, through two bounce buffers in turn: the shard fills one while the other is copied."""
        size = self._blocks_per_chunk
        buffers = deque[tuple[ExitStack, SlotGrant]]()
        first = num_asked = self._first_needed(block_ids, first)
        with ExitStack() as leases:
            while True:
                while len(buffers) < 2 and num_asked < len(keys):
                    lease = leases.enter_context(ExitStack())
                    lease_id = lease.enter_context(self._lease(shard))
                    wanted = keys[num_asked : num_asked + KEYS_AT_ONCE]
                    ask: Callable[[], SlotGrant] = partial(
                        shard.call, ShardServer.lease_buffered, lease_id, wanted, remote
                    )
                    grant = self.link.check(ask() if buffers else retry_while_pending(ask))
                    if not grant.slots:
                        break
                    buffers.append((lease, grant))
                    num_asked += len(grant.slots)
                if not buffers:
                    return first
                lease, grant = buffers.popleft()
                count = self._read(copy, grant.slots, 0, block_ids[first * size :][: len(grant.slots) * size], after)
                lease.close()
                first += count
                if count < len(grant.slots):
                    return first

    def _read_directly(
        self,
        shard: BlockingClient,
        direct: DirectReader,
        copy: Copy,
        keys: Sequence[Key],
        first: int,
        block_ids: Sequence[int | None],
        after: object,
    ) -> int:
        """As `_read`, from the disks and past DRAM. The shard itself then tries the first chunk that this fails on."""
        first = self._first_needed(block_ids, first)
        if first >= len(keys):
            return len(keys)
        with self._lease(shard) as lease_id:
            places = shard.call(ShardServer.locate, lease_id, keys[first:])
            with closing(direct.read(keys[first:], places)) as batches:
                for buffer, offsets in batches:
                    copy(buffer, *self._pairs(offsets, block_ids[first * self._blocks_per_chunk :]), after)
                    first += len(offsets)
        return first

    def _first_needed(self, block_ids: Sequence[int | None], first: int) -> int:
        places = range(first * self._blocks_per_chunk, len(block_ids))
        return next((place // self._blocks_per_chunk for place in places if block_ids[place] is not None), first)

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
        size = self._blocks_per_chunk
        batches: dict[int, tuple[list[int], list[int | None]]] = defaultdict(lambda: ([], []))
        for index, slot in enumerate(slots):
            batches[slot.slab][0].append(slot.offset)
            batches[slot.slab][1].extend(block_ids[index * size : (index + 1) * size])
        for slab, batch in batches.items():
            offsets, ids = self._pairs(*batch)
            if ids:
                copy(self.link.slabs[slab].data, offsets, ids, after)

    def _pairs(self, chunk_offsets: Sequence[int], block_ids: Sequence[int | None]) -> tuple[list[int], list[int]]:
        """The offset and the id of each block that is wanted from those chunks."""
        size = self._blocks_per_chunk
        step = self._copier.block_bytes
        wanted = [
            (index, each) for index, each in enumerate(block_ids[: len(chunk_offsets) * size]) if each is not None
        ]
        return [chunk_offsets[index // size] + index % size * step for index, _ in wanted], [each for _, each in wanted]

    def _generation(self, slot: Slot) -> int:
        return self.link.slabs[slot.slab].generation(slot.offset)

    def _unchanged(self, slots: Sequence[Slot]) -> list[Slot]:
        return list(itertools.takewhile(lambda slot: self._generation(slot) == slot.generation, slots))
