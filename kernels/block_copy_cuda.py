"""The block copier for a cache on an NVIDIA GPU. It has not run on one yet."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from memplane.kernels.block_layout import Layout, Runs, Source, address_of, check_slab
from memplane.kernels.cuda_driver import CudaDriver, CudaError
from memplane.kernels.pinned_slab import PinnedSlab

logger = logging.getLogger(__name__)

Method = Literal["dma", "triton"]

_CALIBRATION_BYTES = 32 << 20
_CALIBRATION_ROUNDS = 4
_PINNED = WeakValueDictionary[int, PinnedSlab]()  # By address. What one copier pins is pinned for the whole process.


class _Lane:
    """One direction of copying: a side stream, used by one thread at a time."""

    def __init__(self, driver: CudaDriver, device: torch.device, *, to_device: bool) -> None:
        self.to_device = to_device
        self.method: Method = "dma"
        self.lock = threading.Lock()
        self._driver = driver
        self._device = device
        self._stream = torch.cuda.Stream(device)

    @contextmanager
    def running(self, after: object | None = None) -> Iterator[None]:
        """Make the lane's stream current. On leaving, by an error too, wait for all that was queued on it."""
        torch.cuda.set_device(self._device)
        self._driver.bind_thread()
        if after is not None:
            assert isinstance(after, torch.cuda.Event), "`after` must come from fence()"
            self._stream.wait_event(after)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            done = torch.cuda.Event(blocking=True)  # Sleeps, where a stream's own synchronize would spin.
            done.record(self._stream)
            done.synchronize()

    def queue(self, load_runs: Runs, method: Method, *, pinned: bool = True) -> None:
        runs = load_runs if self.to_device else load_runs.reversed()
        if method == "triton":
            from memplane.kernels.copy_runs_triton import copy_runs

            copy_runs(runs, self._device)
        else:
            (self._driver.copy_batch if pinned else self._driver.copy_each)(runs, self._stream.cuda_stream)


class CudaBlockCopier:
    def __init__(self, layout: Layout) -> None:
        self.block_bytes = layout.block_bytes
        self._layout = layout
        self._driver = CudaDriver(layout.device.index)
        self._loads = _Lane(self._driver, layout.device, to_device=True)
        self._stores = _Lane(self._driver, layout.device, to_device=False)
        self._calibrated = False
        self._is_serving = False  # A slab that follows a detached one is a restarted shard's.
        self._pinned: dict[int, PinnedSlab] = {}  # By address.

    def attach(self, slab: NDArray[np.uint8]) -> None:
        check_slab(slab)
        if slab.ctypes.data in self._pinned:
            return
        self._driver.bind_thread()
        try:
            pinned = PinnedSlab(self._driver, slab, is_serving=self._is_serving)
        except CudaError as error:
            logger.warning("A slab of %d bytes could not be pinned, so its copies are slower: %s", len(slab), error)
            return
        with self._loads.lock, self._stores.lock:
            self._pinned[slab.ctypes.data] = _PINNED[slab.ctypes.data] = pinned
            if not self._calibrated:
                self._calibrated = True
                self._calibrate(self._loads)
                self._calibrate(self._stores)

    def detach(self, slab: NDArray[np.uint8]) -> None:
        with self._loads.lock, self._stores.lock:
            pinned = self._pinned.pop(slab.ctypes.data, None)
        self._is_serving = True
        if pinned:
            _PINNED.pop(slab.ctypes.data, None)
            self._driver.bind_thread()
            pinned.unpin()

    def fence(self) -> object:
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self._layout.device))
        return event

    def load(self, slab: Source, offsets: Sequence[int], block_ids: Sequence[int], after: object | None) -> None:
        self._copy(self._loads, slab, self._layout.load_runs(slab, offsets, block_ids), after)

    def store(
        self, slab: NDArray[np.uint8], offsets: Sequence[int], block_ids: Sequence[int], after: object | None
    ) -> None:
        self._copy(self._stores, slab, self._layout.load_runs(slab, offsets, block_ids), after)

    def _copy(self, lane: _Lane, slab: Source, runs: Runs, after: object | None) -> None:
        if not len(runs.sizes):
            return
        with lane.lock, lane.running(after):
            pinned = _PINNED.get(address_of(slab))
            method = lane.method if pinned else "dma"
            # Runs of different layers may touch and yet belong to two allocations, which no one DMA may span.
            if method == "dma" and len(self._layout.run_sizes) == 1:
                runs = runs.merged()
            if pinned:
                lane.queue(pinned.mapped(runs), method)
            else:
                lane.queue(runs, method, pinned=isinstance(slab, torch.Tensor))

    def _calibrate(self, lane: _Lane) -> None:
        try:
            dma_s = self._time(lane, "dma")
            triton_s = self._time(lane, "triton")
        except Exception:  # Triton needs a C compiler, and the scratch buffers need memory. DMA needs neither.
            logger.warning("The ways of copying KV blocks could not be compared, so DMA is used.", exc_info=True)
            return
        lane.method = "triton" if triton_s < dma_s else "dma"
        direction = "loads" if lane.to_device else "stores"
        logger.info("KV %s use %s: DMA took %.2f ms, Triton %.2f.", direction, lane.method, dma_s * 1e3, triton_s * 1e3)

    def _time(self, lane: _Lane, method: Method) -> float:
        """Return the best time for runs of this cache's sizes, between scratch buffers. Raise if bytes go astray."""
        sizes = np.tile(self._layout.run_sizes, max(2, _CALIBRATION_BYTES // self.block_bytes))
        starts = np.cumsum(sizes) - sizes
        with lane.running():
            host = torch.zeros(int(sizes.sum()), dtype=torch.uint8, device="cpu", pin_memory=True)
            device = torch.zeros(len(host), dtype=torch.uint8, device=self._layout.device)
            # A pattern, because drawing random numbers would disturb the engine's seeded generator.
            (host if lane.to_device else device).copy_(
                torch.from_numpy(np.resize(np.arange(251, dtype=np.uint8), len(host)))
            )
        order = np.random.default_rng(0).permutation(len(sizes))  # In order, the driver might join the runs.
        runs = Runs(host.data_ptr() + starts[order], device.data_ptr() + starts[order], sizes[order])

        times_s = []
        for _ in range(_CALIBRATION_ROUNDS):
            start_s = time.perf_counter()
            with lane.running():
                lane.queue(runs, method)
            times_s.append(time.perf_counter() - start_s)
        with lane.running():
            if not torch.equal(device.cpu(), host):
                raise CudaError(f"A trial copy by {method} gave wrong bytes.")
        return min(times_s)
