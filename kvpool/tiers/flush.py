"""Writes out what DRAM holds, whatever the policy thinks of it."""

from concurrent.futures import Future

from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.tiers.copies import STALL_S
from memplane.kvpool.tiers.placement import Placement
from memplane.kvpool.tiers.tier import Tier

WAIT_FOR_WRITERS_S = 2.0  # The last reply's chunks may still be on their way from the engine.


class Flush:
    """Of the chunks that were there when it began. The newest go first, in case the disks are too small for all."""

    def __init__(self, placement: Placement, now_s: float) -> None:
        self._placement = placement
        self._began_s = now_s
        self._chunks = set(placement.dram.chunks.values())
        self._tails: list[Chunk] | None = None
        self._held: list[tuple[Tier, Chunk]] = []  # Or a full disk would make room for one tail by evicting another.
        self._progress: tuple[Chunk, tuple[Tier, Chunk] | None] | None = None
        self._awaited: set[Future[None]] = set()
        self._notes: list[Future[None]] = []
        self._last_writes: set[Future[None]] | None = None

    def advance(self, now_s: float) -> bool:
        """Call until it returns True."""
        placement = self._placement
        dram = self._placement.dram
        if self._tails is None:
            if not self._chunks.isdisjoint(dram.unready) and now_s - self._began_s < WAIT_FOR_WRITERS_S:
                return False
            self._notes = [note for disk in placement.disks for note in disk.note_uses(now_s)]
            ready = self._chunks - dram.unready
            tails = (chunk for chunk in ready if ready.isdisjoint(chunk.each_child()))
            self._tails = sorted(tails, key=lambda chunk: (chunk.visit.used_s, chunk.key))
        while self._tails:
            if tail := next(filter(dram.has, self._tails[-1].to_root()), None):
                placement.demote(dram, tail, now_s, forced=True)
                if not placement.is_below(dram, tail) and self._may_yet_fit(tail, now_s):
                    return False
                if copy := self._longest_copy(tail):
                    copy[0].hold(copy[1])
                    self._held.append(copy)
            self._tails.pop()
        if self._last_writes is None:
            self._last_writes = set(placement.copies.writes())
        is_noting = not all(note.done() for note in self._notes) and now_s - self._began_s < STALL_S["write"]
        if is_noting or not self._last_writes.isdisjoint(placement.copies.writes()):
            return False
        while self._held:
            disk, chunk = self._held.pop()
            disk.release(chunk)
        return True

    def count_unwritten(self) -> int:
        dram = self._placement.dram
        return sum(dram.has(chunk) and not self._placement.is_below(dram, chunk) for chunk in self._chunks)

    def _may_yet_fit(self, tail: Chunk, now_s: float) -> bool:
        """Not if it has come no further in the time that all the writes before it took."""
        disks = self._placement.disks
        writes = self._placement.copies.writes()
        if not any(
            disk.could_hold(tail.tenant, tail.num_bytes) and disk.may_write(tail.num_bytes, now_s) for disk in disks
        ):
            return False
        if (progress := (tail, self._longest_copy(tail))) != self._progress:
            self._progress = progress
            self._awaited = set(writes)
        return not self._awaited.isdisjoint(writes)

    def _longest_copy(self, tail: Chunk) -> tuple[Tier, Chunk] | None:
        disks = self._placement.disks
        return next(((d, d.chunks[each.key]) for each in tail.to_root() for d in disks if each.key in d.chunks), None)
