"""The chunks that may be evicted, in the order that the policy gives them."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from memplane.kvpool.policy.base import Policy

if TYPE_CHECKING:
    from memplane.kvpool.index.tree import Chunk

# Worth changes with age, so all are ranked afresh from time to time. This keeps that under a thousandth of a core.
RERANK_S_PER_CHUNK = 2e-3
_Entry = tuple[float, float, int, "Chunk"]


class Ranking:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._unranked: dict[Chunk, None] = {}
        self._entries: dict[Chunk, _Entry] = {}
        self._heaps: dict[str, list[_Entry]] = defaultdict(list)  # By tenant. Those not in `_entries` are out of date.
        self._serials = itertools.count()
        self._ranked_s = -math.inf
        self._num_withdrawn = 0

    def __iter__(self) -> Iterator["Chunk"]:
        return itertools.chain(self._entries, self._unranked)

    def offer(self, chunk: "Chunk") -> None:
        self._unranked[chunk] = None

    def withdraw(self, chunk: "Chunk") -> None:
        self._unranked.pop(chunk, None)
        if self._entries.pop(chunk, None):
            self._num_withdrawn += 1

    def coldest(self, now_s: float, tenant: str | None = None) -> "Chunk | None":
        self._rank(now_s)
        best = None
        for heap in self._heaps.values() if tenant is None else [self._heaps[tenant]]:
            while heap and self._entries.get(heap[0][3]) is not heap[0]:
                heapq.heappop(heap)
                self._num_withdrawn -= 1
            if heap and (best is None or heap[0] < best):
                best = heap[0]
        return best[3] if best else None

    def coldest_first(self, now_s: float) -> Iterator["Chunk"]:
        """As they stand now. Some may be gone by their turn."""
        self._rank(now_s)
        entries = list(self._entries.values())
        heapq.heapify(entries)
        while entries:
            yield heapq.heappop(entries)[3]

    def _rank(self, now_s: float) -> None:
        count = len(self._entries)
        if now_s - self._ranked_s > count * RERANK_S_PER_CHUNK or self._num_withdrawn > count + 64:
            self._unranked |= dict.fromkeys(self._entries)
            self._entries.clear()
            self._heaps.clear()
            self._ranked_s = now_s
            self._num_withdrawn = 0
        for chunk in self._unranked:
            entry = self._policy.worth(chunk.visit, now_s), chunk.visit.used_s, next(self._serials), chunk
            self._entries[chunk] = entry
            heapq.heappush(self._heaps[chunk.tenant], entry)
        self._unranked.clear()
