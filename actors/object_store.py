"""Slabs as objects in Ray's object store.

Ray promises only that an object can be read. Its store is mapped writable, though, so we write through an alias of the
read-only view. `create_slab` proves at each start that this still works.
"""

import ctypes
import mmap
from pathlib import Path

import numpy as np
import ray

from memplane.kvpool.tiers.slab import Buffer

_MADV_POPULATE_WRITE = 23
NO_ROOM = (
    "Ray's object store has no room in shared memory for the KV pool. "
    "Lower pool.dram, or enlarge the object store and /dev/shm."
)


class SlabError(Exception):
    """The object store cannot hold a slab."""


def create_slab(num_bytes: int) -> tuple[ray.ObjectRef, Buffer]:
    """Keep the buffer for life: Ray may spill an object that nobody has mapped, and later writes are then lost."""
    ref = ray.put(np.zeros(num_bytes, np.uint8))
    buffer = map_slab(ref, timeout_s=60)
    if not _in_shared_memory(buffer.ctypes.data):  # A full store puts objects in files on disk, without a word.
        del ref, buffer
        raise SlabError(NO_ROOM)
    buffer[-1] = 1
    if ray.get(ref)[-1] != 1:
        raise SlabError("Writes to Ray's object store are not shared. Install the version of Ray that memplane pins.")
    return ref, buffer


def map_slab(ref: ray.ObjectRef, *, timeout_s: float) -> Buffer:
    """A writable alias of the object, which stays pinned until the alias and all its slices are gone."""
    view = ray.get(ref, timeout=timeout_s)
    memory = (ctypes.c_uint8 * len(view)).from_address(view.ctypes.data)
    memory.pinned = view  # type: ignore[attr-defined]
    # Each process pays its own page faults. Pay them now, and not in the first loads.
    skew = view.ctypes.data % mmap.PAGESIZE
    address = ctypes.c_void_p(view.ctypes.data - skew)
    length = ctypes.c_size_t(len(view) + skew)
    ctypes.CDLL(None).madvise(address, length, _MADV_POPULATE_WRITE)
    return np.frombuffer(memoryview(memory), np.uint8)


def _in_shared_memory(address: int) -> bool:
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return " /dev/shm/" in line
    return False
