"""A slab: a large shared buffer of slots, with a table of their generations at its head.

    | padding to a page | generations: 8 bytes for each 64 KiB | slot | slot | free | slot | ...

The shard changes a slot's generation before it lets anyone write there again. A reader that finds the generation
unchanged after its copy has therefore read one chunk, whole, and learns so without a call. In the same way it learns
when a chunk that is being read from disk has landed: until then, its generation has the PENDING bit.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_BYTES = 4096
MIN_SLOT_BYTES = 64 << 10
PENDING = 1 << 63
Buffer = NDArray[np.uint8]


class Slot(NamedTuple):
    slab: int
    offset: int
    generation: int


def slot_bytes(chunk_bytes: int) -> int:
    return max(whole_pages(chunk_bytes), MIN_SLOT_BYTES)


class Slab:
    """One process's view of a slab. Whoever mapped `buffer` keeps it mapped."""

    def __init__(self, buffer: Buffer) -> None:
        start = -buffer.ctypes.data % PAGE_BYTES
        table_bytes = whole_pages(8 * (len(buffer) // MIN_SLOT_BYTES + 1))
        data_bytes = (len(buffer) - start - table_bytes) // PAGE_BYTES * PAGE_BYTES
        self._generations = buffer[start : start + table_bytes].view(np.uint64).data
        self.data = buffer[start + table_bytes :][:data_bytes]

    def generation(self, offset: int) -> int:
        return self._generations[offset // MIN_SLOT_BYTES]

    def set_generation(self, offset: int, generation: int) -> None:
        self._generations[offset // MIN_SLOT_BYTES] = generation


def whole_pages(num_bytes: int) -> int:
    return -(-num_bytes // PAGE_BYTES) * PAGE_BYTES
