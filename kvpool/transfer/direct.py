"""Reads chunks from the pool's disks straight into an engine's device, through NIXL's backend for GPUDirect Storage.

The buffer on the device has two halves. One fills while the other is checked and copied into blocks. On a CPU the same
code runs on NIXL's POSIX backend.
"""

import logging
import os
import threading
import time
import uuid
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from memplane.kernels.checksum import checksums
from memplane.kernels.staging import SideStream
from memplane.kvpool.index.keys import Key
from memplane.kvpool.messages import DiskLocation, pauses
from memplane.kvpool.tiers.slab import PAGE_BYTES, slot_bytes

logger = logging.getLogger(__name__)
GDS_DRIVER = Path("/proc/driver/nvidia-fs")
HALF_BYTES = 16 << 20  # Or one chunk, if that is larger. Checking a half takes three times its room.
STALL_S = 2.0
_POLL_S = 0.0002, 0.002


class _Read(NamedTuple):
    handle: int
    opened: ExitStack


def direct_reader(device: torch.device, chunk_bytes: int) -> "NixlReader | None":
    """If this machine has GPUDirect Storage."""
    if device.type != "cuda" or not GDS_DRIVER.exists():
        return None
    try:
        return NixlReader(device, chunk_bytes)
    except Exception as error:  # noqa: BLE001 - NIXL's errors have no common class.
        logger.warning("GPUDirect Storage did not start, so loads from disk pass through DRAM: %s", error)
        return None


class NixlReader:
    """After any failure but a checksum's it reads no more, since bytes could still land in its buffer."""

    def __init__(self, device: torch.device, chunk_bytes: int) -> None:
        from nixl import _bindings as nixl

        self._nixl: Any = nixl
        self._name = uuid.uuid4().hex
        self._row_bytes = slot_bytes(chunk_bytes) + PAGE_BYTES
        count = max(HALF_BYTES // self._row_bytes, 1)
        room = torch.empty(2 * count * self._row_bytes + PAGE_BYTES, dtype=torch.uint8, device=device)
        buffer = room[-room.data_ptr() % PAGE_BYTES :][: len(room) - PAGE_BYTES]
        self._halves = buffer.view(2, count, self._row_bytes)
        self._side = SideStream(device)
        self._device_number = device.index or 0
        self._lock = threading.Lock()
        self._is_broken = False
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = False
        self._agent = self._nixl.nixlAgent(self._name, config)
        is_host = device.type == "cpu"
        self._agent.createBackend("POSIX" if is_host else "GDS", {})
        self._memory = self._nixl.DRAM_SEG if is_host else self._nixl.VRAM_SEG
        region = buffer.data_ptr(), len(buffer), self._device_number, ""
        self._agent.registerMem(self._nixl.nixlRegDList(self._memory, [region]), [])

    def read(
        self, keys: Sequence[Key], places: Sequence[DiskLocation]
    ) -> Generator[tuple[torch.Tensor, Sequence[int]], None, None]:
        """Each batch is overwritten once the next has been asked for."""
        size = self._halves.shape[1]
        with self._lock:
            coming = self._begin(places[:size], self._halves[0])
            try:
                for number, first in enumerate(range(0, len(places), size)):
                    landed = coming
                    coming = None
                    if not self._wait(landed):
                        return
                    coming = self._begin(places[first + size : first + 2 * size], self._halves[1 - number % 2])
                    rows = self._halves[number % 2, : len(places) - first]
                    count = self._count_sound(keys[first : first + len(rows)], rows)
                    if count:
                        yield rows.flatten(), range(0, count * self._row_bytes, self._row_bytes)
                    if count < len(rows):
                        return
            finally:
                self._wait(coming)

    def _begin(self, places: Sequence[DiskLocation], rows: torch.Tensor) -> _Read | None:
        if not places or self._is_broken:
            return None
        nixl = self._nixl
        size = self._row_bytes
        try:
            with self._side.running(None), ExitStack() as opened:  # cuFile needs the device to be current.
                files = {}
                for path, is_direct in {(place.path, place.is_direct) for place in places}:
                    files[path] = os.open(path, os.O_RDONLY | (os.O_DIRECT if is_direct else 0))
                    opened.callback(os.close, files[path])
                sizes = {path: os.fstat(file).st_size for path, file in files.items()}
                if any(place.offset + size > sizes[place.path] for place in places):
                    return None
                whole = nixl.nixlRegDList(nixl.FILE_SEG, [(0, sizes[path], file, "") for path, file in files.items()])
                self._agent.registerMem(whole, [])
                opened.callback(self._agent.deregisterMem, whole, [])
                targets = [(row.data_ptr(), size, self._device_number) for row in rows[: len(places)]]
                sources = [(place.offset, size, files[place.path]) for place in places]
                ends = nixl.nixlXferDList(self._memory, targets), nixl.nixlXferDList(nixl.FILE_SEG, sources)
                handle = self._agent.createXferReq(nixl.NIXL_READ, *ends, self._name, b"", [])
                opened.callback(self._agent.releaseXferReq, handle)
                self._agent.postXferReq(handle, b"")
                return _Read(handle, opened.pop_all())
        except OSError:  # The shard will find that too, and drop the chunks.
            return None
        except Exception as error:  # noqa: BLE001
            self._give_up(str(error))
            return None

    def _wait(self, read: _Read | None) -> bool:
        """Whether it has landed."""
        if read is None:
            return False
        try:
            for pause_s in pauses(STALL_S, *_POLL_S):
                if self._agent.getXferStatus(read.handle) != self._nixl.NIXL_IN_PROG:
                    read.opened.close()
                    return True
                time.sleep(pause_s)
            self._give_up("a read has stalled")
        except Exception as error:  # noqa: BLE001
            self._give_up(str(error))
        return False

    def _count_sound(self, keys: Sequence[Key], rows: torch.Tensor) -> int:
        with self._side.running(None):
            computed = checksums(keys, rows[:, :-PAGE_BYTES])
            pages = rows[:, -PAGE_BYTES:].cpu().numpy()
        matches = [page.tobytes() == each.ljust(PAGE_BYTES, b"\0") for page, each in zip(pages, computed, strict=True)]
        return [*matches, False].index(False)

    def _give_up(self, reason: str) -> None:
        logger.warning("Loads from disk pass through DRAM from now on, because a direct read failed: %s", reason)
        self._is_broken = True
