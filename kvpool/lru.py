"""The eviction policy."""

import heapq

from memplane.kvpool.keys import Key


class Lru:
    """Of the chunks that may be evicted, picks the one used longest ago."""

    def __init__(self) -> None:
        self._used_s: dict[Key, float] = {}
        self._heap: list[tuple[float, Key]] = []  # Entries that disagree with `_used_s` are out of date.

    def offer(self, key: Key, *, used_s: float) -> None:
        self._used_s[key] = used_s
        heapq.heappush(self._heap, (used_s, key))
        if len(self._heap) > 2 * len(self._used_s) + 64:
            self._heap = sorted((used_s, key) for key, used_s in self._used_s.items())

    def withdraw(self, key: Key) -> None:
        self._used_s.pop(key, None)

    def pop_victim(self) -> Key | None:
        while self._heap:
            used_s, key = heapq.heappop(self._heap)
            if self._used_s.get(key) == used_s:
                del self._used_s[key]
                return key
        return None
