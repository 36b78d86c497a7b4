"""A shard's copy of which segments the shared tier holds. It has an entry for each segment, and none for a chunk."""

from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

from memplane.kvpool.index.keys import KEY_BYTES, Key, differ_only_in_number
from memplane.kvpool.shared.segment import Segment


class Span(NamedTuple):
    """The segment begins with a prompt's chunks from `first` to `end`."""

    segment: Segment
    first: int
    end: int


class Catalogue:
    def __init__(self) -> None:
        self.segments: dict[str, Segment] = {}
        self.num_chunks = 0
        self.checkpoints: Counter[Key] = Counter()
        """By the chunk that they follow. Each begins a segment."""
        self._by_first: dict[Key, tuple[Segment, ...]] = {}  # Two nodes may write the same chunks at once.

    def add(self, segment: Segment) -> None:
        if segment.name in self.segments:
            return
        first = segment.packed_keys[:KEY_BYTES]
        self.segments[segment.name] = segment
        self.num_chunks += segment.num_chunks
        self._by_first[first] = (*self._by_first.get(first, ()), segment)
        if segment.parent and differ_only_in_number(first, segment.parent):
            self.checkpoints[segment.parent] += 1

    def remove(self, name: str) -> None:
        segment = self.segments.pop(name, None)
        if segment is None:
            return
        first = segment.packed_keys[:KEY_BYTES]
        self.num_chunks -= segment.num_chunks
        if others := tuple(each for each in self._by_first.pop(first) if each is not segment):
            self._by_first[first] = others
        if segment.parent and differ_only_in_number(first, segment.parent):
            self.checkpoints[segment.parent] -= 1
            if not self.checkpoints[segment.parent]:
                del self.checkpoints[segment.parent]

    def beginning_with(self, key: Key) -> tuple[Segment, ...]:
        return self._by_first.get(key, ())

    def spans(self, keys: Sequence[Key], left_out: Container[str] = ()) -> list[Span]:
        """They cover the longest prefix of `keys` that is held. Each ends later than the one before."""
        spans: list[Span] = []
        covered = 0
        for first, key in enumerate(keys):
            if first > covered:
                break
            for segment in self._by_first.get(key, ()):
                end = first + _count_common(segment, keys[first : first + segment.num_chunks])
                if end > covered and segment.name not in left_out:
                    spans.append(Span(segment, first, end))
                    covered = end
        return spans


def end_of(spans: Sequence[Span]) -> int:
    return spans[-1].end if spans else 0


def _count_common(segment: Segment, keys: Sequence[Key]) -> int:
    if segment.packed_keys.startswith(b"".join(keys)):
        return len(keys)
    return next(index for index, key in enumerate(segment.keys) if key != keys[index])
