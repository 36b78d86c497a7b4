"""Addresses a cache whose layers come in groups, each with a block table of its own.

A slice is an equal share of one block, through all the layers of one group. It takes the place of a block in a slot.

    number = (block * slices in a block + place in the block) * groups + group
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from memplane.kernels.block_layout import BlockLayout, Part, Runs, Source


class SlicedGroup(NamedTuple):
    first_slices: Sequence[torch.Tensor]
    """Views of every block's first slice, with the block index first. In memory, the others follow each directly."""
    num_slices: int


class SliceLayout:
    def __init__(self, groups: Sequence[SlicedGroup]) -> None:
        """A pipeline stage may have no layer in some groups. Raises ValueError."""
        self._num_groups = len(groups)
        self._groups = {
            index: (BlockLayout(group.first_slices), group.num_slices)
            for index, group in enumerate(groups)
            if group.first_slices
        }
        if not self._groups:
            raise ValueError("one of its pipeline stages has no cache")
        largest = max((layout for layout, _ in self._groups.values()), key=lambda layout: layout.block_bytes)
        self.device = largest.device
        self.block_bytes = largest.block_bytes
        self.run_sizes = largest.run_sizes
        self.slice_bytes = [self._groups[i][0].block_bytes if i in self._groups else 0 for i in range(len(groups))]

    def load_runs(self, slab: Source, offsets: Sequence[int], block_ids: Sequence[int]) -> Runs:
        numbers, groups = np.divmod(np.array(block_ids, np.int64), self._num_groups)
        found = []
        for index, (layout, num_slices) in self._groups.items():
            blocks, places = np.divmod(numbers[groups == index], num_slices)
            runs = layout.load_runs(slab, np.array(offsets, np.int64)[groups == index].tolist(), blocks.tolist())
            found.append(runs._replace(targets=runs.targets + (places[:, None] * layout.run_sizes).ravel()))
        return Runs(*map(np.concatenate, zip(*found, strict=True)))

    def parts(self, block_ids: Sequence[int]) -> list[Part]:
        numbers, groups = np.divmod(np.array(block_ids, np.int64), self._num_groups)
        return [
            Part(positions, layout.byte_views(num_slices), *np.divmod(numbers[positions], num_slices))
            for index, (layout, num_slices) in self._groups.items()
            if (positions := np.flatnonzero(groups == index).tolist())
        ]
