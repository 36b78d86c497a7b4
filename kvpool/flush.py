"""Writes out what DRAM holds, whatever the policy thinks of it."""

from concurrent.futures import Future

from memplane.kvpool.placement import Placement


class Flush:
    """Of the chunks that were ready when it began."""

    def __init__(self, placement: Placement) -> None:
        self._placement, dram = placement, placement.dram
        self._chunks = [chunk for chunk in dram.chunks.values() if chunk not in dram.unready]
        tails = (chunk for chunk in self._chunks if all(child in dram.unready for child in chunk.each_child()))
        # Oldest out first: if the disks are too small, the newest are those that stay.
        self._tails = sorted(tails, key=lambda chunk: chunk.visit.used_s, reverse=True)
        self._last_writes: set[Future[None]] | None = None

    def advance(self, now_s: float) -> bool:
        """Returns whether it has ended."""
        placement, dram = self._placement, self._placement.dram
        while self._tails:
            if tail := next(filter(dram.has, self._tails[-1].to_root()), None):
                placement.demote(dram, tail, now_s, forced=True)
                if not placement.is_below(dram, tail) and placement.copies.writes():
                    return False
            self._tails.pop()
        if self._last_writes is None:
            self._last_writes = set(placement.copies.writes())
        return self._last_writes.isdisjoint(placement.copies.writes())

    def count_unwritten(self) -> int:
        dram = self._placement.dram
        return sum(dram.has(chunk) and not self._placement.is_below(dram, chunk) for chunk in self._chunks)
