"""The shared tier, as a shard uses it: much like another node. Call it under the shard's lock.

A miss costs no call, since each shard has the catalogue. While the coordinator is down, a shard goes on reading what it
knows of, and writes until its share of the free room is used; a new shard waits. Pins and prefetches do not use it.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

from memplane.kvpool.config import PoolConfig
from memplane.kvpool.index.keys import Key
from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.messages import SHARED, UNSHARED_TENANT, CheckpointEnds, RemotePrefix
from memplane.kvpool.purge import Purge
from memplane.kvpool.shard import TOLD_CHECKPOINTS
from memplane.kvpool.shared.catalogue import Span, end_of
from memplane.kvpool.shared.circuit_breaker import CircuitBreaker, Locked
from memplane.kvpool.shared.contents import Contents
from memplane.kvpool.shared.flush import flush_shared
from memplane.kvpool.shared.messages import CatalogueUpdate, ShardReport
from memplane.kvpool.shared.reader import SegmentPosition, SegmentReader
from memplane.kvpool.shared.writer import SegmentWriter
from memplane.kvpool.tiers.dram import Dram
from memplane.kvpool.tiers.placement import Placement

REMEMBERED_PLACES = 1 << 17


class SharedTier:
    def __init__(self, pool: PoolConfig, placement: Placement, locked: Locked, *, awaits_purges: bool) -> None:
        assert pool.shared and isinstance(placement.dram, Dram)
        self.contents = Contents(is_behind=awaits_purges)
        self.breaker = CircuitBreaker(pool.shared, locked)
        left_out = {tenant for tenant, quota in pool.quotas_of("shared").items() if not quota}
        self.writer = SegmentWriter(placement, self.contents, self.breaker, {*left_out, UNSHARED_TENANT})
        self._config = pool.shared
        self._dram = placement.dram
        self._reader = SegmentReader(placement.dram, self.breaker, self.contents.note_broken)
        # For reads into a bounce buffer, which do not know what precedes them.
        self._places: OrderedDict[Key, SegmentPosition] = OrderedDict()

    @property
    def is_busy(self) -> bool:
        return self.writer.is_uploading or (bool(self.writer.tails) and self.writer.can_write)

    def find(self, keys: Sequence[Key], num_local: int, now_s: float) -> RemotePrefix | None:
        """If it holds more of `keys` than the node does. Either way that counts as a use."""
        spans = self._readable(keys)
        self.contents.used.update(span.segment.name for span in spans[-1:])
        if end_of(spans) <= num_local:
            return None
        segment = spans[0].segment
        if not self._dram.could_hold(segment.tenant, segment.chunk_bytes):
            return None
        for key, place in zip(keys, _places(spans), strict=False):
            self._places[key] = place
            self._places.move_to_end(key)
        while len(self._places) > REMEMBERED_PLACES:
            self._places.popitem(last=False)
        chunk_s = self._reader.rate.seconds_for(segment.chunk_bytes, now_s)
        return RemotePrefix(SHARED, end_of(spans), segment.tenant, segment.chunk_bytes, chunk_s)

    def add_checkpoints(self, local: CheckpointEnds, keys: Sequence[Key]) -> CheckpointEnds:
        count = end_of(self._readable(keys))
        ends = (end for end in range(count, 0, -1) if keys[end - 1] in self.contents.catalogue.checkpoints)
        return CheckpointEnds(local.ends, max(local.num_chunks, count), list(itertools.islice(ends, TOLD_CHECKPOINTS)))

    def fetch(self, prefix: Sequence[Key], chunks: Sequence[Chunk]) -> None:
        """As a TransferClient's."""
        with self.breaker.locked() as now_s:
            if prefix:
                places = _places(self._readable(prefix))[len(prefix) - len(chunks) :]
            else:
                known = itertools.takewhile(lambda chunk: self._is_placed(chunk.key), chunks)
                places = [self._places[chunk.key] for chunk in known]
            self._reader.begin(places, chunks, now_s)

    def note_purge(self, purge: Purge) -> None:
        self.contents.note_purge(purge)
        self.writer.drop_spills()
        for key in itertools.chain(purge.keys, *purge.branches):
            self._places.pop(key, None)

    def note_faulty(self, chunk: Chunk) -> None:
        """The copies of it and of all that follows it go too, or they would be read back in its place."""
        catalogue = self.contents.catalogue
        keys = [each.key for each in chunk.to_root()][::-1]
        segments = [span.segment for span in catalogue.spans(keys) if span.end == len(keys)]
        segments += [segment for each in chunk.family() for segment in catalogue.beginning_with(each.key)]
        for name in {segment.name for segment in segments} - self.contents.uploading:
            self.contents.note_broken(name)

    def report(self) -> ShardReport:
        return self.contents.report(self.breaker.doubtful)

    def update(self, update: CatalogueUpdate, now_s: float) -> bool:
        follows = self.contents.update(update)
        if follows and update.terms:
            self.breaker.coordinator_fault = None
            self.breaker.expect(update.terms.identity)
            self.maintain(now_s)
        return follows

    def maintain(self, now_s: float) -> None:
        self._reader.maintain(now_s)
        self.breaker.maintain(now_s)
        self.writer.advance(now_s)

    def flush(self) -> int:
        """It blocks, so call it without the shard's lock. Returns how many chunks are not written."""
        return flush_shared(self.writer, self.contents, self.breaker, self._dram)

    def describe(self) -> dict[str, object]:
        contents = self.contents
        counts = ("bytes_read", "bytes_written", "failed_reads", "failed_writes")
        return {
            "url": self._config.url,
            "up": self.breaker.is_up and contents.is_known,
            "fault": self.breaker.fault or self.breaker.coordinator_fault,
            "bytes": contents.terms.used_bytes,
            "capacity": int(self._config.capacity),
            "chunks": contents.catalogue.num_chunks,
            "pending_writes": len(self.writer.tails) + len(contents.uploading),
            **{name: self.breaker.counts[name] for name in counts},
        }

    def close(self) -> None:
        self.breaker.close()
        self._reader.close()
        self.writer.close()

    def _readable(self, keys: Sequence[Key]) -> list[Span]:
        return self.contents.readable(keys) if self.breaker.is_up else []

    def _is_placed(self, key: Key) -> bool:
        place = self._places.get(key)
        return self.breaker.is_up and place is not None and place.segment.name in self.contents.catalogue.segments


def _places(spans: Sequence[Span]) -> list[SegmentPosition]:
    places: list[SegmentPosition] = []
    for segment, first, end in spans:
        places += [SegmentPosition(segment, index - first) for index in range(len(places), end)]
    return places
