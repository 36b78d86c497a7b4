"""Chunks that were brought into DRAM on a guess: they stay within a budget, and are counted as used or wasted."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence

from memplane.kvpool.index.tree import Chunk
from memplane.kvpool.tiers.tier import Tier

PATIENCE_S = 120.0


class Prefetches:
    def __init__(self, dram: Tier) -> None:
        self._dram = dram
        self._guesses: deque[tuple[float, list[Chunk]]] = deque()
        self._unused: set[Chunk] = set()
        self._counts: Counter[str] = Counter()

    @property
    def next_expiry_s(self) -> float:
        return self._guesses[0][0] + PATIENCE_S if self._guesses else math.inf

    def make_room(self, num_bytes: int, budget_bytes: int, keep_since_s: float) -> bool:
        """Give up guesses from before that time, oldest first, until this much more fits the budget."""
        budget_bytes = min(budget_bytes, self._dram.capacity_bytes // 2)
        while num_bytes <= budget_bytes < self._counts["waiting_bytes"] + num_bytes:
            if self._guesses[0][0] >= keep_since_s:
                return False
            for chunk in reversed(self._give_up_oldest()):
                if self._dram.has(chunk) and not chunk.num_holds and not chunk.children:
                    self._dram.remove(chunk)
        return num_bytes <= budget_bytes

    def add(self, chunks: Sequence[Chunk], now_s: float) -> None:
        if chunks:
            self._guesses.append((now_s, list(chunks)))
            self._unused.update(chunks)
            self._counts["waiting_bytes"] += sum(chunk.num_bytes for chunk in chunks)

    def note_use(self, chunks: Iterable[Chunk]) -> None:
        if self._unused:
            self._end(chunks, "used")

    def expire(self, now_s: float) -> None:
        while self._guesses and self._guesses[0][0] + PATIENCE_S <= now_s:
            self._give_up_oldest()

    def describe(self) -> dict[str, int]:
        return {name: self._counts[name] for name in ("used_chunks", "wasted_chunks", "waiting_bytes")}

    def _give_up_oldest(self) -> list[Chunk]:
        return self._end(self._guesses.popleft()[1], "wasted")

    def _end(self, chunks: Iterable[Chunk], outcome: str) -> list[Chunk]:
        ended = [chunk for chunk in chunks if chunk in self._unused]
        self._unused.difference_update(ended)
        self._counts[f"{outcome}_chunks"] += len(ended)
        self._counts["waiting_bytes"] -= sum(chunk.num_bytes for chunk in ended)
        return ended
