"""Moves whole blocks between an engine's KV cache and slots in host memory, with one copy."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from memplane.kernels.block_copy_cuda import CudaBlockCopier
from memplane.kernels.block_layout import BlockLayout, Layout, Runs, Source, check_slab
from memplane.kernels.cuda_driver import is_nvidia

_OPENMP = ctypes.PyDLL(torch._C.__file__)  # Finds the OpenMP that torch links. Its calls keep the GIL.


class BlockCopier(Protocol):
    """Block `block_ids[i]` pairs with the slot `slab[offsets[i]:][:block_bytes]`.

    A load and a store may run at once, on two threads. Each waits for `after`, a result of `fence`, copies without the
    GIL, and returns when the bytes have landed. An id or offset out of range raises ValueError before any byte moves.
    """

    block_bytes: int

    def attach(self, slab: NDArray[np.uint8]) -> None:
        """Prepare a page-aligned slab for fast copies. It must stay mapped until `detach`."""

    def detach(self, slab: NDArray[np.uint8]) -> None:
        """Wait for the copies under way, and let go of the slab."""

    def fence(self) -> object | None:
        """Mark the work that the calling thread has queued on the device so far."""

    def load(self, slab: Source, offsets: Sequence[int], block_ids: Sequence[int], after: object | None) -> None:
        """Overwrite the blocks with the slots. A tensor is never attached. It must be filled by `after`."""

    def store(
        self, slab: NDArray[np.uint8], offsets: Sequence[int], block_ids: Sequence[int], after: object | None
    ) -> None:
        """Overwrite the slots with the blocks."""


def block_copier(layers: Sequence[torch.Tensor]) -> BlockCopier:
    """Make a copier for a cache, given each layer's view with the block index first.

    Raises ValueError for a cache that it cannot carry.
    """
    return layout_copier(BlockLayout(layers))


def layout_copier(layout: Layout) -> BlockCopier:
    if layout.device.type == "cpu":
        return HostBlockCopier(layout)
    if is_nvidia(layout.device):
        return CudaBlockCopier(layout)
    from memplane.kernels.block_copy_torch import TorchBlockCopier

    return TorchBlockCopier(layout)


def slots_reference(layers: Sequence[torch.Tensor], block_ids: Sequence[int]) -> torch.Tensor:
    """Return what the slots of these blocks hold, as uint8 [len(block_ids), block_bytes] on the CPU."""
    parts = []
    for layer in layers:
        physical_order = sorted(range(1, layer.ndim), key=layer.stride, reverse=True)
        parts.append(layer.permute(0, *physical_order)[list(block_ids)].flatten(1).contiguous().view(torch.uint8))
    return torch.cat(parts, dim=1).cpu()


class HostBlockCopier:
    def __init__(self, layout: Layout) -> None:
        self.block_bytes = layout.block_bytes
        self._layout = layout
        self._loading = threading.Lock()
        self._storing = threading.Lock()

    def attach(self, slab: NDArray[np.uint8]) -> None:
        check_slab(slab)

    def detach(self, slab: NDArray[np.uint8]) -> None:
        with self._loading, self._storing:
            pass

    def fence(self) -> None:
        return None  # On a CPU, a forward pass is over when it returns.

    def load(self, slab: Source, offsets: Sequence[int], block_ids: Sequence[int], after: object | None) -> None:
        with self._loading:
            self._copy(self._layout.load_runs(slab, offsets, block_ids))

    def store(
        self, slab: NDArray[np.uint8], offsets: Sequence[int], block_ids: Sequence[int], after: object | None
    ) -> None:
        with self._storing:
            self._copy(self._layout.load_runs(slab, offsets, block_ids).reversed())

    def _copy(self, runs: Runs) -> None:
        if not len(runs.sizes):
            return
        sources, targets, sizes = (column.tolist() for column in runs.merged())
        with on_this_thread():
            # One call for all runs. Every call gives up the GIL, and winning it back from a busy engine takes 5 ms.
            torch._foreach_copy_(list(map(_bytes_at, targets, sizes)), list(map(_bytes_at, sources, sizes)))


@contextmanager
def on_this_thread() -> Iterator[None]:
    """A second team of OpenMP threads would compete with the engine's for its cores."""
    num_threads = torch.get_num_threads()
    _OPENMP.omp_set_num_threads(1)
    try:
        yield
    finally:
        _OPENMP.omp_set_num_threads(num_threads)


def _bytes_at(address: int, size: int) -> torch.Tensor:
    # Unlike slicing a tensor, this keeps the GIL.
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
