"""The block copier for an accelerator that has no faster one, such as an AMD GPU. It has run only on CPU tensors.

cache <── torch's indexing ──> a batch of slots, on the same device <── a copy for each ──> slots
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from memplane.kernels.block_layout import Layout, Source, check_slab
from memplane.kernels.staging import SideStream, fence

_BATCH_BYTES = 16 << 20


class TorchBlockCopier:
    def __init__(self, layout: Layout) -> None:
        self.block_bytes = layout.block_bytes
        self._layout = layout
        self._loading = SideStream(layout.device)
        self._storing = SideStream(layout.device)

    def attach(self, slab: NDArray[np.uint8]) -> None:
        check_slab(slab)

    def detach(self, slab: NDArray[np.uint8]) -> None:
        with self._loading.running(None), self._storing.running(None):
            pass

    def fence(self) -> object | None:
        return fence(self._layout.device)

    def load(self, slab: Source, offsets: Sequence[int], block_ids: Sequence[int], after: object | None) -> None:
        with self._loading.running(after):
            for slots, views, index in self._batches(slab, offsets, block_ids):
                rows = views[0].new_empty(len(slots), len(slots[0]))
                torch._foreach_copy_(rows.unbind(), slots)
                for view, part in zip(views, rows.split([view.shape[-1] for view in views], 1), strict=True):
                    view[index] = part

    def store(
        self, slab: NDArray[np.uint8], offsets: Sequence[int], block_ids: Sequence[int], after: object | None
    ) -> None:
        with self._storing.running(after):
            for slots, views, index in self._batches(slab, offsets, block_ids):
                torch._foreach_copy_(slots, torch.cat([view[index] for view in views], 1).unbind())

    def _batches(
        self, slab: Source, offsets: Sequence[int], block_ids: Sequence[int]
    ) -> Iterator[tuple[list[torch.Tensor], Sequence[torch.Tensor], tuple[torch.Tensor, ...]]]:
        """For each: its slots, the layers that hold its blocks, and where they hold them."""
        self._layout.load_runs(slab, offsets, block_ids)  # For its checks. On a device, a bad index ends the process.
        slab_bytes = torch.as_tensor(slab)
        step = max(1, _BATCH_BYTES // self.block_bytes)
        for first in range(0, len(offsets), step):
            for part in self._layout.parts(block_ids[first : first + step]):
                size = sum(view.shape[-1] for view in part.views)
                slots = [slab_bytes.narrow(0, offsets[first + position], size) for position in part.positions]
                index = torch.from_numpy(np.stack([part.blocks, part.places])).to(self._layout.device)
                yield slots, part.views, index.unbind()
