"""The embedded index of one subject's capsules, or of a tenant's shared ones. It lives in memory, and follows SQL."""

import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memplane.storage.capsule_tables import Embedding

_WORD = re.compile(r"\w+")


def words_of(text: str, entities: Iterable[str] = ()) -> set[str]:
    return set(_WORD.findall(unicodedata.normalize("NFKC", " ".join([text, *entities])).casefold()))


class Shelf:
    """Slots are only added. One that is dropped gets a window that never opens."""

    def __init__(self) -> None:
        self.serial = self.num_erasures = 0
        self.slots: dict[str, int] = {}
        self._ids: list[str] = []
        self._postings: dict[str, array[int]] = defaultdict(lambda: array("i"))
        self._windows = np.zeros((0, 2))
        self._vectors: Embedding | None = None

    @property
    def num_slots(self) -> int:
        return len(self._ids)

    def count(self, word: str) -> int:
        return len(self._postings.get(word, ()))

    def add(self, capsule_id: str, words: set[str], vector: Embedding | None, window: tuple[float, float]) -> None:
        slot = self.slots[capsule_id] = len(self._ids)
        self._ids.append(capsule_id)
        if slot == len(self._windows):
            self._windows = _grown(self._windows, slot + slot // 2 + 4)
        self._windows[slot] = window
        if vector is not None:
            self._vectors = np.zeros((0, len(vector)), np.float32) if self._vectors is None else self._vectors
            if slot >= len(self._vectors):
                self._vectors = _grown(self._vectors, len(self._windows))
            self._vectors[slot] = vector
        for word in words:
            self._postings[word].append(slot)

    def drop(self, capsule_id: str) -> None:
        if (slot := self.slots.pop(capsule_id, None)) is not None:
            self._windows[slot] = np.inf, -np.inf
            if self._vectors is not None:
                self._vectors[slot : slot + 1] = 0

    def best(self, weights: Mapping[str, float], vector: Embedding, limit: int, now_s: float) -> list[str]:
        """By the weights of the words that each has, plus its product with `vector`."""
        scores = np.zeros(self.num_slots, np.float32)
        for word, weight in weights.items():
            if word in self._postings:
                scores[np.frombuffer(self._postings[word], np.int32)] += weight
        if self._vectors is not None:
            scores[: len(self._vectors)] += self._vectors[: self.num_slots] @ vector
        opens_s, closes_s = self._windows[: self.num_slots].T
        slots = np.flatnonzero((opens_s <= now_s) & (now_s < closes_s))
        if len(slots) > limit:
            slots = slots[np.argpartition(scores[slots], -limit)[-limit:]]
        return [self._ids[slot] for slot in slots]


def _grown(values: NDArray[np.floating], length: int) -> NDArray[Any]:
    larger = np.zeros((length, *values.shape[1:]), values.dtype)
    larger[: len(values)] = values
    return larger
