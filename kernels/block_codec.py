"""A block copier whose slots hold 8-bit KV. Blocks are coded on their own device, so half the bytes cross the bus.

    cache <── encode, decode ──> staging, on the same device <── a plain block copier ──> slots

On a GPU, loads alternate between two staging areas: one is decoded while the other fills.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from memplane.kernels import quantise
from memplane.kernels.block_copy import block_copier
from memplane.kernels.block_layout import Source, check_pairs
from memplane.kernels.by_device import kernels_for
from memplane.kernels.quantise import Codec
from memplane.kernels.staging import SideStream, stacked

_AREA_BYTES = {"cpu": 2 << 20, "cuda": 64 << 20}  # What stays in a CPU's cache; what keeps a bus busy between calls.
_STORE_AREA = 2


class CodedBlockCopier:
    def __init__(self, layers: Sequence[torch.Tensor], codec: Codec) -> None:
        """Raises ValueError for a cache that it cannot code."""
        self._layers = tuple(layers)
        self._cache = stacked(layers)
        self._codec = codec
        self._device = device = self._cache.device
        self.block_bytes = quantise.coded_bytes(self._cache.shape[1:])
        self._area_blocks = max(1, _AREA_BYTES.get(device.type, _AREA_BYTES["cuda"]) // self.block_bytes)
        self._staging = torch.zeros(3 * self._area_blocks, self.block_bytes, dtype=torch.uint8, device=device)
        self._plain = block_copier([self._staging])
        self._loading = SideStream(device)
        self._storing = SideStream(device)
        self._kernels = kernels_for(device)

    def attach(self, slab: NDArray[np.uint8]) -> None:
        self._plain.attach(slab)

    def detach(self, slab: NDArray[np.uint8]) -> None:
        self._plain.detach(slab)

    def fence(self) -> object | None:
        return self._plain.fence()

    def load(self, slab: Source, offsets: Sequence[int], block_ids: Sequence[int], after: object | None) -> None:
        check_pairs(slab, offsets, block_ids, self.block_bytes, len(self._cache), self._device)
        with self._loading.running(after):
            # Slots in host memory are filled already, so their first copies need not wait.
            decoded = [after if isinstance(slab, torch.Tensor) else None] * 2
            for index, (part, ids) in enumerate(self._batches(block_ids)):
                rows = self._rows(index % 2, len(ids))
                self._plain.load(slab, offsets[part], rows, decoded[index % 2])
                self._kernels.decode(self._cache, ids, self._staging[rows.start : rows.stop], self._codec)
                decoded[index % 2] = self._plain.fence()

    def store(
        self, slab: NDArray[np.uint8], offsets: Sequence[int], block_ids: Sequence[int], after: object | None
    ) -> None:
        check_pairs(slab, offsets, block_ids, self.block_bytes, len(self._cache), self._device)
        with self._storing.running(after):
            for part, ids in self._batches(block_ids):
                rows = self._rows(_STORE_AREA, len(ids))
                self._kernels.encode(self._cache, ids, self._staging[rows.start : rows.stop], self._codec)
                self._plain.store(slab, offsets[part], rows, self._plain.fence())

    def _batches(self, block_ids: Sequence[int]) -> Iterator[tuple[slice, torch.Tensor]]:
        ids = torch.tensor(block_ids, dtype=torch.int64, device=self._device)
        for first in range(0, len(block_ids), self._area_blocks):
            part = slice(first, first + self._area_blocks)
            yield part, ids[part]

    def _rows(self, area: int, count: int) -> range:
        return range(area * self._area_blocks, area * self._area_blocks + count)
