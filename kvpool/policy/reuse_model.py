"""Learns how long chunks wait for their next use.

Ages fall into bins that widen by a constant factor. The rate of reuse in a bin is a base rate times one factor for
each trait of the visit, fitted to the waits seen so far, those still going on included. With nothing seen, every bin
has the same rate, which ranks chunks as LRU does.
"""

import functools
import math
import random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Traits = tuple[int, ...]
Floats = NDArray[np.float64]

NUM_BINS = 48  # Up to 19 days.
MAX_WAITS = 1 << 15
_FIRST_BIN_S = 0.1
_BINS_PER_DOUBLING = 2
_PRIOR_RATE = 0.05
_PRIOR_EVENTS = 4.0, 1000.0  # The least and the most evidence that a factor needs to move halfway.
_FITTING_ROUNDS = 3
_BINS = np.arange(NUM_BINS)
_WIDTHS_S = np.diff(_FIRST_BIN_S * 2 ** (np.arange(NUM_BINS + 1) / _BINS_PER_DOUBLING))
_NEAR, _FAR = (np.exp(-(((_BINS[:, None] - _BINS) / width) ** 2) / 2) for width in (0.8, 2.0))


def age_bin(age_s: float) -> int:
    return min(int(_BINS_PER_DOUBLING * math.log2(1 + max(age_s, 0) / _FIRST_BIN_S)), NUM_BINS - 1)


class Forecast(NamedTuple):
    """For a chunk that has waited until bin `a`, and would be kept through bin `b`, at `[a, b]`."""

    hits: Floats
    held_s: Floats


class Wait(NamedTuple):
    row: int
    serial: int


class ReuseModel:
    def __init__(self) -> None:
        self._class_of: dict[Traits, int] = {}
        self._classes, self._serials = np.zeros((2, MAX_WAITS), np.int64)
        self._starts_s, self._ends_s = np.zeros((2, MAX_WAITS))
        self._num_begun = 0
        self._random = random.Random(0)
        self._base = np.full(NUM_BINS, _PRIOR_RATE)
        self._factors: list[Floats] = []  # For each trait: [its value, bin].
        self._worths: dict[Traits | None, list[float]] = {}
        self.forecast = functools.lru_cache(64)(self._forecast)

    def begin(self, traits: Traits, start_s: float) -> Wait:
        # Forgetting at random, and not the oldest, leaves some waits long enough to learn of long absences from.
        row = self._num_begun if self._num_begun < MAX_WAITS else self._random.randrange(MAX_WAITS)
        self._num_begun += 1
        self._classes[row] = self._class_of.setdefault(traits, len(self._class_of))
        self._serials[row] = self._num_begun
        self._starts_s[row] = start_s
        self._ends_s[row] = math.inf
        return Wait(row, self._num_begun)

    def end(self, wait: Wait, reused_s: float) -> None:
        if self._serials[wait.row] == wait.serial:
            self._ends_s[wait.row] = reused_s

    def fit(self, now_s: float) -> None:
        if not self._class_of:
            return
        events, exposure = self._count(now_s)
        values = np.array(list(self._class_of)).T
        members = [np.eye(column.max() + 1)[column].T for column in values]  # For each trait: [value, class].
        self._factors = [np.ones((len(member), NUM_BINS)) for member in members]
        for _ in range(_FITTING_ROUNDS):
            weighted = exposure * math.prod(
                factor[column] for factor, column in zip(self._factors, values, strict=True)
            )
            self._base = (events.sum(0) @ _NEAR + _PRIOR_RATE) / (weighted.sum(0) @ _NEAR + 1)
            expected = weighted * self._base
            for index, (member, column) in enumerate(zip(members, values, strict=True)):
                expected /= self._factors[index][column]
                self._factors[index] = _ratio(member @ events, member @ expected)
                expected *= self._factors[index][column]
        self._worths.clear()
        self.forecast.cache_clear()

    def worth(self, traits: Traits | None, age_s: float) -> float:
        """Hits for each second held, if the chunk is kept for the time that makes this greatest."""
        if traits not in self._worths:
            hits, held_s = self.forecast(traits)
            self._worths[traits] = (hits / np.maximum(held_s, 1e-9)).max(1).tolist()
        return self._worths[traits][age_bin(age_s)]

    def _forecast(self, traits: Traits | None) -> Forecast:
        rates = self._base.copy()
        for factor, value in zip(self._factors, traits or (), strict=False):
            if value < len(factor):
                rates *= factor[value]
        before = np.cumsum(rates) - rates
        reused = np.triu(np.exp(np.minimum(before[:, None] - before, 0))) * -np.expm1(-rates)
        return Forecast(reused.cumsum(1), (reused / rates * _WIDTHS_S).cumsum(1))

    def _count(self, now_s: float) -> tuple[Floats, Floats]:
        """By class and bin: the reuses, and the time spent waiting, in widths of that bin."""
        rows = slice(min(self._num_begun, MAX_WAITS))
        ages_s = np.maximum(np.minimum(self._ends_s[rows], now_s) - self._starts_s[rows], 0)
        positions = np.minimum(_BINS_PER_DOUBLING * np.log2(1 + ages_s / _FIRST_BIN_S), NUM_BINS - 0.5)
        cells = self._classes[rows] * NUM_BINS + positions.astype(np.int64)
        last, events, part = (
            np.bincount(cells, weights, len(self._class_of) * NUM_BINS).reshape(-1, NUM_BINS)
            for weights in (None, np.isfinite(self._ends_s[rows]), positions % 1)
        )
        return events.astype(np.float64), last.sum(1, keepdims=True) - last.cumsum(1) + part


def _ratio(seen: Floats, expected: Floats) -> Floats:
    """Seen over expected near each bin. Where little is known, it leans on all bins together, and those on 1."""
    overall = _shrunk(seen.sum(1, keepdims=True), expected.sum(1, keepdims=True))
    return overall * _shrunk(seen @ _FAR, overall * expected @ _FAR)


def _shrunk(seen: Floats, expected: Floats) -> Floats:
    """The less a trait's counts differ beyond what chance would give, the more evidence it needs to have a say."""
    spread = ((seen - expected) ** 2 - expected).sum() / max((expected**2).sum(), 1e-9)
    prior = np.clip(1 / max(spread, 1e-9), *_PRIOR_EVENTS)
    return (seen + prior) / (expected + prior)
