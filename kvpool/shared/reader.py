"""Reads chunks from the shared tier into DRAM. Call it under the shard's lock.

Bytes arrive in a buffer of their own, and are checked there. So a read that stalls can be given up at once, slots and
all, and whoever waits for it computes instead.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.rate import Rate
from memplane.kvpool.shared.circuit_breaker import STALL_S, CircuitBreaker
from memplane.kvpool.shared.segment import Segment
from memplane.kvpool.shared.store import cause_of
from memplane.kvpool.tiers.dram import Dram
from memplane.kvpool.tiers.slab import Buffer

NUM_READERS = 16
SLOWEST_BYTES_PER_S = 16 << 20


class SegmentPosition(NamedTuple):
    segment: Segment
    position: int


@dataclass(eq=False)
class _Read:
    segment: Segment
    first: int
    chunks: list[Chunk]
    due_s: float = 0.0


class SegmentReader:
    def __init__(self, dram: Dram, breaker: CircuitBreaker, on_broken: Callable[[str], None]) -> None:
        self.rate = Rate()
        self._dram = dram
        self._breaker = breaker
        self._on_broken = on_broken
        self._reads: dict[_Read, None] = {}  # Oldest first.
        self._moved_s = 0.0
        self._threads = ThreadPoolExecutor(NUM_READERS, "memplane-download")
        self._refuser = ThreadPoolExecutor(1, "memplane-refuse")  # The others may all hang.

    def begin(self, places: Sequence[SegmentPosition], chunks: Sequence[Chunk], now_s: float) -> None:
        """Fill `chunks`, whose writes have begun, and end each write. Those past the end of `places` fail."""
        reads: list[_Read] = []
        for (segment, position), chunk in zip(places, chunks, strict=False):
            if not reads or reads[-1].segment is not segment or reads[-1].first + len(reads[-1].chunks) != position:
                reads.append(_Read(segment, position, []))
            reads[-1].chunks.append(chunk)
        if not self._reads:
            self._moved_s = now_s
        queued_bytes = sum(len(read.chunks) * read.segment.chunk_bytes for read in self._reads)
        for read in reads:
            queued_bytes += len(read.chunks) * read.segment.chunk_bytes
            read.due_s = now_s + STALL_S + queued_bytes / SLOWEST_BYTES_PER_S
            self._reads[read] = None
            self._threads.submit(self._read, read)
        if unplaced := chunks[len(places) :]:  # Not at once, since the caller has yet to hold and grant their slots.
            self._refuser.submit(self._refuse, unplaced)

    def maintain(self, now_s: float) -> None:
        if self._reads and (now_s - self._moved_s > STALL_S or now_s > next(iter(self._reads)).due_s):
            self._give_up("it is too slow", now_s)

    def close(self) -> None:
        self._reads.clear()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._refuser.shutdown(wait=False)

    def _refuse(self, chunks: Sequence[Chunk]) -> None:
        with self._breaker.locked():
            self._end(chunks, is_sound=False)

    def _read(self, read: _Read) -> None:
        if read not in self._reads:
            return
        try:
            contents = self._breaker.store.read(read.segment, read.first, read.first + len(read.chunks))
        except Exception as error:  # noqa: BLE001 - Any failure is counted, and costs a miss.
            with self._breaker.locked() as now_s:
                if read in self._reads:
                    self._give_up(cause_of(error), now_s)
        else:
            self._land(read, contents)

    def _land(self, read: _Read, contents: Sequence[Buffer]) -> None:
        with self._breaker.locked() as now_s:
            if read not in self._reads:
                return
            del self._reads[read]
            self.rate.add(sum(map(len, contents)), now_s - self._moved_s, now_s)
            self._moved_s = now_s
        for chunk, content in zip(read.chunks, contents, strict=False):
            self._dram.view(chunk)[:] = content
        with self._breaker.locked():
            self._breaker.counts["bytes_read"] += sum(map(len, contents))
            self._end(read.chunks[: len(contents)], is_sound=True)
            self._end(read.chunks[len(contents) :], is_sound=False)
            if len(contents) < len(read.chunks):
                self._breaker.counts["failed_reads"] += 1
                self._on_broken(read.segment.name)

    def _give_up(self, cause: str, now_s: float) -> None:
        self._breaker.fail(cause, now_s)
        self._breaker.counts["failed_reads"] += 1
        while self._reads:
            self._end(self._reads.popitem()[0].chunks, is_sound=False)

    def _end(self, chunks: Sequence[Chunk], *, is_sound: bool) -> None:
        for chunk in chunks:
            self._dram.end_write(chunk, is_sound=is_sound)
