"""A slab that an NVIDIA GPU can reach.

The driver holds a lock while it pins, and the engine's launches wait for that lock. So a slab is pinned in pieces.
"""

import mmap
import time

import numpy as np
from numpy.typing import NDArray

from memplane.kernels.block_layout import Runs
from memplane.kernels.cuda_driver import CudaDriver, CudaError

PIECE_BYTES = 64 << 20


class PinnedSlab:
    def __init__(self, driver: CudaDriver, slab: NDArray[np.uint8], *, is_serving: bool) -> None:
        """While the engine `is_serving`, it gets half of the driver's time. Raises CudaError, with nothing pinned."""
        self._driver = driver
        self._address = slab.ctypes.data
        self._mapped: list[int] = []
        try:
            for start in range(0, len(slab), PIECE_BYTES):
                piece = slab[start : start + PIECE_BYTES]
                piece[:: mmap.PAGESIZE].max()  # Takes the page faults outside the driver's lock.
                start_s = time.perf_counter()
                self._mapped.append(driver.register(piece.ctypes.data, len(piece)))
                if is_serving:
                    time.sleep(time.perf_counter() - start_s)
        except CudaError:
            self.unpin()
            raise
        self._mapped_starts = np.array(self._mapped, np.int64)

    def unpin(self) -> None:
        while self._mapped:
            self._mapped.pop()
            start_s = time.perf_counter()
            self._driver.unregister(self._address + len(self._mapped) * PIECE_BYTES)
            time.sleep(time.perf_counter() - start_s)

    def mapped(self, load_runs: Runs) -> Runs:
        """The same runs from the addresses that the device sees, which under WSL 2 are not the host's.

        They are cut where a piece ends, since no copy may span two.
        """
        starts = load_runs.sources - self._address
        ends = starts + load_runs.sizes
        counts = (ends - 1) // PIECE_BYTES - starts // PIECE_BYTES + 1
        run = np.repeat(np.arange(len(counts)), counts)
        pieces = starts[run] // PIECE_BYTES + np.arange(len(run)) - (np.cumsum(counts) - counts)[run]
        cut_starts = np.maximum(starts[run], pieces * PIECE_BYTES)
        cut_ends = np.minimum(ends[run], (pieces + 1) * PIECE_BYTES)
        return Runs(
            self._mapped_starts[pieces] + cut_starts % PIECE_BYTES,
            load_runs.targets[run] + cut_starts - starts[run],
            cut_ends - cut_starts,
        )
