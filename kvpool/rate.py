"""How fast something works, learned from what it has done."""

import math

FORGET_S = 60.0


class Rate:
    """Work for each second busy. What was done more than `memory_s` of busy time ago counts for little."""

    def __init__(self, memory_s: float = 2.0) -> None:
        self._memory_s = memory_s
        self._amount = self._busy_s = 0.0
        self._measured_s = -math.inf

    @property
    def per_s(self) -> float | None:
        return self._amount / self._busy_s if self._amount and self._busy_s else None

    def add(self, amount: float, busy_s: float, now_s: float) -> None:
        kept = math.exp(-busy_s / self._memory_s)
        self._amount = self._amount * kept + amount
        self._busy_s = self._busy_s * kept + busy_s
        self._measured_s = now_s

    def is_known(self, now_s: float) -> bool:
        """Not until it has had a fair trial, nor after a long rest, so that what was slow is tried anew."""
        return self._busy_s >= self._memory_s / 4 and now_s - self._measured_s < FORGET_S

    def seconds_for(self, amount: float, now_s: float) -> float:
        """0 if it is not known."""
        return amount / self.per_s if self.is_known(now_s) and self.per_s else 0.0
