"""Copies to the shared tier what engines have stored. Call it under the shard's lock.

It remembers where each prompt ends, and writes what the tier lacks of the way there, from DRAM or a disk. A chunk is
held only until it has been copied to a buffer, so a slow store delays no eviction. On a node with no disk, the chunks
of a prompt that DRAM cannot hold are spilled: they come straight from a bounce buffer.
"""

import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from memplane.kvpool.index.keys import Key, differ_only_in_number
from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.shared.catalogue import end_of
from memplane.kvpool.shared.circuit_breaker import CircuitBreaker
from memplane.kvpool.shared.contents import Contents
from memplane.kvpool.shared.segment import (
    CHECKSUM_BYTES,
    HEADER_BYTES,
    MOST_CHUNKS,
    SEGMENT_BYTES,
    Segment,
    new_name,
    pack,
)
from memplane.kvpool.shared.store import cause_of
from memplane.kvpool.tiers.copies import Unreadable
from memplane.kvpool.tiers.disk import Disk
from memplane.kvpool.tiers.disk_files import aligned_buffer
from memplane.kvpool.tiers.dram import Dram
from memplane.kvpool.tiers.placement import Placement
from memplane.kvpool.tiers.slab import Buffer
from memplane.kvpool.tiers.tier import REGION_STRIDE, Tier

NUM_WRITERS = 8
IDLE_S = 2.0  # A prompt that has less than a segment to write waits this long for more.
MOST_TAILS = 1 << 16
TAILS_AT_ONCE = 32  # Each takes a walk along its prompt.
REMEMBERED_SPILLS = 1 << 14
SPILL_PATIENCE_S = 1.0
_AT_ONCE = -math.inf


class _Tail(NamedTuple):
    chunk: Chunk
    due_s: float
    new_bytes: int


class _Spill(NamedTuple):
    chunk: Chunk
    parent: Key | None


class SegmentWriter:
    def __init__(
        self, placement: Placement, contents: Contents, breaker: CircuitBreaker, left_out: Container[str]
    ) -> None:
        """`left_out`: the tenants whose KV is never written."""
        self.tails: OrderedDict[Key, _Tail] = OrderedDict()
        self.moved_s = 0.0
        """When an upload last began or ended."""
        self._placement = placement
        self._contents = contents
        self._breaker = breaker
        self._left_out = left_out
        self._spills: deque[_Spill] = deque()
        self._spilled: OrderedDict[Key, None] = OrderedDict()  # Chunks under which a spill may go on.
        self._threads = ThreadPoolExecutor(NUM_WRITERS, "memplane-upload")

    @property
    def can_write(self) -> bool:
        return self._breaker.is_up and not self._breaker.doubtful and self._contents.is_known

    @property
    def is_uploading(self) -> bool:
        return bool(self._contents.uploading)

    def is_for(self, tenant: str) -> bool:
        return tenant not in self._left_out

    def note_stored(self, key: Key, now_s: float) -> None:
        found = self._find(key)
        if not found or not self.is_for(found[1].tenant):
            return
        chunk = found[1]
        new_bytes = chunk.num_bytes
        before = self.tails.get(chunk.parent.key) if chunk.parent else None
        if before and before.due_s != _AT_ONCE:
            new_bytes += self.tails.pop(before.chunk.key).new_bytes
        self._queue(_Tail(chunk, now_s if new_bytes >= SEGMENT_BYTES else now_s + IDLE_S, new_bytes))

    def hurry(self, chunk: Chunk) -> None:
        """It goes before all others."""
        self._queue(_Tail(chunk, _AT_ONCE, 0))
        self.tails.move_to_end(chunk.key, last=False)

    def missing(self, chunk: Chunk) -> list[Key]:
        """What has not landed of the way to it."""
        keys = [each.key for each in self._way_to(chunk)[1]]
        return keys[end_of(self._contents.catalogue.spans(keys, self._contents.uploading)) :]

    def is_taking_spills(self, chunk_bytes: int, now_s: float) -> bool:
        is_stuck = len(self._contents.uploading) >= NUM_WRITERS and now_s - self.moved_s > SPILL_PATIENCE_S
        return self.can_write and not is_stuck and self._most_chunks(chunk_bytes) > 0

    def count_spilled(self, path: Sequence[Key], num_in_dram: int, now_s: float) -> int | None:
        """How many of `path`, which may begin anywhere in a prompt, are written or on their way.

        None until those in DRAM are, since the bounce buffer may take their room.
        """
        last = self._placement.dram.chunks[path[num_in_dram - 1]] if num_in_dram else None
        head = [chunk.key for chunk in last.to_root()][::-1] if last else []
        beyond = end_of(self._contents.catalogue.spans([*head, *path[num_in_dram:]])) - len(head)
        if last and beyond < 0:
            self.hurry(last)
            self.advance(now_s)
            return None
        count = num_in_dram + beyond
        while count < len(path) and path[count] in self._spilled:
            count += 1
        if not self._placement.tombstones.keys().isdisjoint(path[:count]):
            return len(path)
        if count:
            self._remember(path[count - 1])
        return count

    def spill(self, chunk: Chunk, parent: Key | None) -> None:
        if parent is None or parent in self._spilled:
            self._placement.dram.hold(chunk)
            self._spills.append(_Spill(chunk, parent))
            self._remember(chunk.key)

    def drop_spills(self) -> None:
        """After a purge too, since nothing says what they descend from."""
        self._spilled.clear()
        while self._spills:
            self._placement.dram.release(self._spills.pop().chunk)

    def advance(self, now_s: float) -> None:
        if self._spills and not self.is_taking_spills(self._spills[0].chunk.num_bytes, now_s):
            self.drop_spills()
        while self._spills and self._has_idle_thread():
            self._upload_spills(now_s)
        due = (tail for tail in self.tails.values() if tail.due_s <= now_s) if self._has_idle_thread() else ()
        for tail in list(itertools.islice(due, TAILS_AT_ONCE)):
            if self._has_idle_thread() and self._upload_way(tail.chunk, now_s):
                del self.tails[tail.chunk.key]
            elif self._most_chunks(tail.chunk.num_bytes) <= 0:
                break

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _has_idle_thread(self) -> bool:
        return self.can_write and len(self._contents.uploading) < NUM_WRITERS

    def _queue(self, tail: _Tail) -> None:
        if len(self.tails) >= MOST_TAILS:
            self.tails.popitem()
        self.tails[tail.chunk.key] = tail

    def _remember(self, key: Key) -> None:
        self._spilled[key] = None
        if len(self._spilled) > REMEMBERED_SPILLS:
            self._spilled.popitem(last=False)

    def _find(self, key: Key) -> tuple[Tier, Chunk] | None:
        return next(((tier, tier.chunks[key]) for tier in self._placement.readable_tiers() if key in tier.chunks), None)

    def _way_to(self, chunk: Chunk) -> tuple[Tier, list[Chunk]]:
        """From the start of its prompt, as far as some tier still has that."""
        for each in chunk.to_root():
            if found := self._find(each.key):
                return found[0], list(found[1].to_root())[::-1]
        return self._placement.dram, []

    def _most_chunks(self, chunk_bytes: int) -> int:
        allowed = (self._contents.room_bytes - HEADER_BYTES) // (chunk_bytes + CHECKSUM_BYTES)
        return min(max(SEGMENT_BYTES // chunk_bytes, 1), MOST_CHUNKS, allowed)

    def _count_next(self, parent: Key | None, chunks: Sequence[Chunk]) -> int:
        """How many of these, which follow each other, make one segment. A checkpoint begins its own."""
        keys = [chunk.key for chunk in chunks[: max(self._most_chunks(chunks[0].num_bytes), 0)]]
        is_checkpoint = parent is not None and differ_only_in_number(chunks[0].key, parent)
        for index in range(1, len(keys)):
            begins_checkpoint = not is_checkpoint and differ_only_in_number(keys[index], keys[index - 1])
            if begins_checkpoint or self._contents.catalogue.beginning_with(keys[index]):
                return index
        return len(keys)

    def _upload_way(self, last: Chunk, now_s: float) -> bool:
        """Returns whether nothing is left to begin."""
        tier, way = self._way_to(last)
        spans = self._contents.catalogue.spans([chunk.key for chunk in way])
        self._contents.used.update(span.segment.name for span in spans[-1:])
        first = end_of(spans)
        while first < len(way) and self._has_idle_thread():
            ready = list(itertools.takewhile(lambda each: each not in tier.unready, way[first : first + MOST_CHUNKS]))
            parent = way[first - 1].key if first else None
            if not ready or not (count := self._count_next(parent, ready)):
                return False
            for chunk in ready[:count]:
                tier.hold(chunk)
            self._begin(tier, ready[:count], parent, now_s)
            first += count
            if first < len(way) and self._contents.catalogue.beginning_with(way[first].key):
                first = max(first, end_of(self._contents.catalogue.spans([chunk.key for chunk in way])))
        return first == len(way)

    def _upload_spills(self, now_s: float) -> None:
        chain = [self._spills[0].chunk]
        for spill in itertools.islice(self._spills, 1, MOST_CHUNKS):
            if spill.parent != chain[-1].key:
                break
            chain.append(spill.chunk)
        parent = self._spills[0].parent
        if not (count := self._count_next(parent, chain)):
            self.drop_spills()
            return
        self._begin(self._placement.dram, [self._spills.popleft().chunk for _ in range(count)], parent, now_s)

    def _begin(self, tier: Tier, chunks: Sequence[Chunk], parent: Key | None, now_s: float) -> None:
        """It takes over a hold on each."""
        contents = self._contents
        keys = b"".join(chunk.key for chunk in chunks)
        first = chunks[0]
        segment = Segment(new_name(), first.tenant, parent, keys, first.num_bytes, contents.terms.log, contents.applied)
        contents.begin_upload(segment)
        self.moved_s = now_s
        self._threads.submit(self._upload, segment, tier, chunks)

    def _upload(self, segment: Segment, tier: Tier, chunks: Sequence[Chunk]) -> None:
        error = None
        try:
            self._breaker.store.write(segment, self._pack(segment, tier, chunks))
        except Exception as raised:  # noqa: BLE001 - Any failure is counted, and costs a miss.
            error = raised
        with self._breaker.locked() as now_s:
            self.moved_s = now_s
            self._contents.end_upload(segment.name, is_sound=error is None)
            if error is None:
                self._breaker.counts["bytes_written"] += segment.num_bytes
            elif isinstance(error, Unreadable):
                self._breaker.counts["failed_writes"] += 1
            else:
                self._breaker.counts["failed_writes"] += 1
                self._breaker.doubtful.append(segment)
                self._breaker.fail(cause_of(error), now_s, stops_reads=False)
                self.hurry(chunks[-1])
            self.advance(now_s)

    def _pack(self, segment: Segment, tier: Tier, chunks: Sequence[Chunk]) -> Buffer:
        """A chunk that its disk has lost leaves that disk, or it would be tried for ever."""
        contents: list[Buffer] = []
        try:
            contents.extend(_content(tier, chunk) for chunk in chunks)
            return pack(segment, contents)
        finally:
            with self._breaker.locked():
                if len(contents) < len(chunks) and tier.has(chunks[len(contents)]):
                    tier.remove(chunks[len(contents)])
                for chunk in chunks:
                    tier.release(chunk)


def _content(tier: Tier, chunk: Chunk) -> Buffer:
    if isinstance(tier, Dram):
        return tier.view(chunk)
    assert isinstance(tier, Disk)
    return tier.files.read(chunk.key, *divmod(chunk.address, REGION_STRIDE), aligned_buffer(chunk.num_bytes))
