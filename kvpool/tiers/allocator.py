"""Free space in a tier's slabs or files, shared by models whose chunks differ in size."""

from bisect import bisect_left, insort
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Place = tuple[int, int]  # A slab and an offset in it.


class Allocator:
    """Best fit. Neighbouring free extents merge, so room that one model leaves can serve another."""

    def __init__(self, slab_bytes: Sequence[int]) -> None:
        self.largest_bytes = max(slab_bytes)
        self._size_at: dict[Place, int] = {}
        self._start_of_end: dict[Place, int] = {}
        self._places_of_size: dict[int, dict[Place, None]] = {}
        self._sizes: list[int] = []
        for slab, size in reversed(list(enumerate(slab_bytes))):  # The first is used first.
            self._add(slab, 0, size)

    def exclude(self, slabs: NDArray[np.int64], starts: NDArray[np.int64], ends: NDArray[np.int64]) -> None:
        """Before any other call: mark as taken these extents, which are in order and do not overlap."""
        for slab, first, count in zip(*np.unique(slabs, return_index=True, return_counts=True), strict=True):
            gap_starts = np.append(0, ends[first : first + count])
            gap_sizes = np.append(starts[first : first + count], self._take(int(slab), 0)) - gap_starts
            for gap in np.flatnonzero(gap_sizes):
                self._add(int(slab), int(gap_starts[gap]), int(gap_sizes[gap]))

    def free_extents(self) -> list[tuple[int, int, int]]:
        """The slab, offset and size of each."""
        return [(*place, size) for place, size in self._size_at.items()]

    def bytes_in_gaps_below(self, size: int) -> int:
        return sum(gap * len(self._places_of_size[gap]) for gap in self._sizes[: bisect_left(self._sizes, size)])

    def fits(self, size: int) -> bool:
        return bool(self._sizes) and self._sizes[-1] >= size

    def allocate(self, size: int) -> Place | None:
        index = bisect_left(self._sizes, size)
        if index == len(self._sizes):
            return None
        slab, offset = next(reversed(self._places_of_size[self._sizes[index]]))
        if spare := self._take(slab, offset) - size:
            self._add(slab, offset + size, spare)
        return slab, offset

    def free(self, slab: int, offset: int, size: int) -> None:
        if (slab, offset + size) in self._size_at:
            size += self._take(slab, offset + size)
        if (slab, offset) in self._start_of_end:
            offset = self._start_of_end[slab, offset]
            size += self._take(slab, offset)
        self._add(slab, offset, size)

    def _add(self, slab: int, offset: int, size: int) -> None:
        self._size_at[slab, offset] = size
        self._start_of_end[slab, offset + size] = offset
        if size not in self._places_of_size:
            insort(self._sizes, size)
        self._places_of_size.setdefault(size, {})[slab, offset] = None

    def _take(self, slab: int, offset: int) -> int:
        size = self._size_at.pop((slab, offset))
        del self._start_of_end[slab, offset + size]
        del self._places_of_size[size][slab, offset]
        if not self._places_of_size[size]:
            del self._places_of_size[size]
            self._sizes.remove(size)
        return size
