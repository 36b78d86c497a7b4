"""The prefill that a replica has been given and has not finished."""

from collections.abc import Hashable


class Backlog:
    def __init__(self) -> None:
        self._work_s: dict[Hashable, float] = {}
        self._total_s = self._moved_s = 0.0

    def __len__(self) -> int:
        return len(self._work_s)

    def add(self, request: Hashable, work_s: float, now_s: float) -> None:
        if not self._work_s:
            self._total_s = 0.0
            self._moved_s = now_s
        self._work_s[request] = work_s
        self._total_s += work_s

    def remove(self, request: Hashable, now_s: float) -> None:
        if request in self._work_s:
            self._total_s -= self._work_s.pop(request)
            self._moved_s = now_s

    def left_s(self, now_s: float) -> float:
        """Work that is overdue is taken to have a little left."""
        return max(self._total_s - (now_s - self._moved_s), self._total_s / 10) if self._work_s else 0.0
