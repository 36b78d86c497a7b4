"""The embedded index of one subject's capsules, or of a tenant's shared ones. It lives in memory, and follows SQL."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memplane.storage.capsule_tables import Embedding

SATURATION = 0.9  # BM25's k1.
LENGTH_WEIGHT = 0.4  # BM25's b.
Scores = NDArray[np.float32]


class IndexPartition:
    """A capsule has a slot for each of its entries. Slots are only added: one that is dropped is never valid."""

    def __init__(self) -> None:
        self.serial = self.num_erasures = self.num_terms = self.num_dropped = 0
        self.slots: dict[str, slice] = {}
        self._owners: list[tuple[str, tuple[int, str]]] = []
        self._copies: dict[int, list[str]] = defaultdict(list)
        self._lengths = array("i")
        self._validity = array("d")  # From and until, for each slot.
        self._postings: dict[str, array[int]] = defaultdict(lambda: array("i"))  # A slot and a count, in turn.
        self._vector_slots = array("i")
        self._vectors: Embedding | None = None

    @property
    def num_slots(self) -> int:
        return len(self._owners)

    def count(self, term: str) -> int:
        return len(self._postings.get(term, ())) // 2

    def add(
        self,
        capsule_id: str,
        content: int,
        trust: str,
        entries: Sequence[Counter[str]],
        vectors: Embedding | None,
        validity: tuple[float, float],
    ) -> None:
        """Copies have the same `content`."""
        first = self.num_slots
        self._copies[content].append(capsule_id)
        self.slots[capsule_id] = slice(first, first + len(entries))
        for slot, terms in enumerate(entries, first):
            self._owners.append((capsule_id, (content, trust)))
            self._lengths.append(terms.total())
            self._validity.extend(validity)
            self.num_terms += self._lengths[-1]
            for term, count in terms.items():
                self._postings[term].extend((slot, count))
        if vectors is not None:
            self._add_vectors(first, vectors)

    def _add_vectors(self, first_slot: int, vectors: Embedding) -> None:
        start = len(self._vector_slots)
        end = start + len(vectors)
        if self._vectors is None or end > len(self._vectors):
            self._vectors = _grown(vectors[:0] if self._vectors is None else self._vectors, end + end // 2)
        self._vectors[start:end] = vectors
        self._vector_slots.extend(range(first_slot, first_slot + len(vectors)))

    def drop(self, capsule_id: str) -> None:
        if (slots := self.slots.pop(capsule_id, None)) is not None:
            self.num_dropped += slots.stop - slots.start
            np.frombuffer(self._validity).reshape(-1, 2)[slots] = np.inf, -np.inf
            if self._vectors is not None:
                start, end = np.searchsorted(np.frombuffer(self._vector_slots, np.int32), [slots.start, slots.stop])
                self._vectors[start:end] = 0

    def copies(self, capsule_id: str, limit: int) -> list[str]:
        """Its own id is among them."""
        content = self._content_of(capsule_id)
        same = (each for each in self._copies[content] if each in self.slots and self._content_of(each) == content)
        return list(islice(same, limit))

    def _content_of(self, capsule_id: str) -> int:
        return self._owners[self.slots[capsule_id].start][1][0]

    def bm25(self, weights: Mapping[str, float], usual_length: float) -> Scores:
        """Of each slot. One of the usual length that has every term once scores the sum of their weights."""
        scores = np.zeros(self.num_slots, np.float32)
        lengths = np.frombuffer(self._lengths, np.int32)
        for term, weight in weights.items():
            if term in self._postings:
                slots, counts = np.frombuffer(self._postings[term], np.int32).reshape(-1, 2).T
                damping = SATURATION * (1 - LENGTH_WEIGHT + LENGTH_WEIGHT * lengths[slots] / usual_length)
                scores[slots] += weight * counts * (SATURATION + 1) / (counts + damping)
        return scores

    def cosines(self, vector: Embedding) -> Scores:
        """Of each slot; NaN where it has no vector here."""
        cosines = np.full(self.num_slots, np.nan, np.float32)
        if self._vectors is not None:
            cosines[np.frombuffer(self._vector_slots, np.int32)] = self._vectors[: len(self._vector_slots)] @ vector
        return cosines

    def best(self, scores: Scores, limit: int, now_s: float) -> list[str]:
        """Valid capsules, by their best slots, and of copies only one for each trust."""
        opens_s, closes_s = np.frombuffer(self._validity).reshape(-1, 2).T
        valid = np.flatnonzero((opens_s <= now_s) & (now_s < closes_s))
        found: dict[Hashable, str] = {}
        for slot in _descending(valid, scores[valid], 4 * limit):
            capsule_id, content = self._owners[slot]
            found.setdefault(content, capsule_id)
            if len(found) == limit:
                break
        return list(found.values())


def _descending(slots: NDArray[np.intp], scores: Scores, num_likely: int) -> Iterator[int]:
    """Older slots first among equals. The rest are sorted only if the likely ones do not suffice."""
    least = np.partition(scores, -num_likely)[-num_likely] if len(scores) > num_likely else -np.inf
    for part in (scores >= least, scores < least):
        yield from slots[part][np.argsort(-scores[part], kind="stable")].tolist()


def _grown(values: NDArray[np.floating], length: int) -> NDArray[Any]:
    larger = np.zeros((length, *values.shape[1:]), values.dtype)
    larger[: len(values)] = values
    return larger
