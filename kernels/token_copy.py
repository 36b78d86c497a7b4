"""Copies runs of tokens between a cache and slots, where the two are not aligned to the same blocks.

cache <── move_tokens ──> staging, on the same device <── a block copier ──> slots
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from memplane.kernels.block_copy import BlockCopier
from memplane.kernels.block_layout import Source
from memplane.kernels.by_device import kernels_for
from memplane.kernels.rotate import Rotary
from memplane.kernels.staging import SideStream, stacked

_AREA_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}


class TokenRun(NamedTuple):
    """The tokens from `stored_at` of a list of stored blocks are those from `position` of a request."""

    stored_at: int
    num_tokens: int
    position: int
    block_ids: Sequence[int]
    """The request's, from its first token."""
    shift: int = 0
    """How far their position has moved since their keys were computed."""


class TokenCopier:
    """As a BlockCopier, but its `numbers` count the stored blocks from their first."""

    def __init__(
        self, layers: Sequence[torch.Tensor], rotary: Rotary, copier: Callable[[Sequence[torch.Tensor]], BlockCopier]
    ) -> None:
        """Raises ValueError for a cache that it cannot address."""
        self._layers = tuple(layers)
        self._cache = stacked([layer.unsqueeze(1) if layer.ndim == 3 else layer for layer in layers])
        self._rotary = rotary
        self._copier = copier
        self._device = self._cache.device
        self.block_tokens = self._cache.shape[3]
        self._side = SideStream(self._device)
        self._move = kernels_for(self._device).move_tokens

    def load(self, run: TokenRun, slab: Source, offsets: Sequence[int], numbers: Sequence[int], after: object) -> None:
        with self._side.running(after):
            staging, copier = self._staging
            rotation = self._rotary.rotation(run.shift, self._device)
            for part, rows, staged, cached in self._batches(run, numbers):
                copier.load(slab, offsets[part], rows, copier.fence())
                self._move(staging, staged, self._cache, cached, rotation)

    def store(
        self, run: TokenRun, slab: NDArray[np.uint8], offsets: Sequence[int], numbers: Sequence[int], after: object
    ) -> None:
        """Slots are zero outside the run, since a block's unused end holds the KV of some earlier request."""
        with self._side.running(after):
            staging, copier = self._staging
            rotation = self._rotary.rotation(0, self._device)
            for part, rows, staged, cached in self._batches(run, numbers):
                staging[: len(rows)].zero_()
                if len(staged):
                    self._move(self._cache, cached, staging, staged, rotation)
                copier.store(slab, offsets[part], rows, copier.fence())

    @cached_property
    def _staging(self) -> tuple[torch.Tensor, BlockCopier]:
        """Each layer of a block lies as in the cache, so that its slots are the same."""
        block = self._cache[0]
        order = [0, *sorted(range(1, 4), key=block.stride, reverse=True)]
        area_bytes = _AREA_BYTES.get(self._device.type, _AREA_BYTES["cuda"])
        count = max(1, area_bytes // (block.numel() * block.element_size()))
        area = block.new_zeros(count, *(block.shape[axis] for axis in order))
        area = area.permute(0, *(1 + order.index(axis) for axis in range(4)))
        return area, self._copier(area.unbind(1))

    def _batches(
        self, run: TokenRun, numbers: Sequence[int]
    ) -> Iterator[tuple[slice, range, torch.Tensor, torch.Tensor]]:
        """For each: its part of `numbers`, its staging blocks, and its tokens' slots there and in the cache."""
        size = self.block_tokens
        step = len(self._staging[0])
        block_ids = np.array(run.block_ids, np.int64)
        for first in range(0, len(numbers), step):
            part = slice(first, first + step)
            tokens = (np.array(numbers[part], np.int64)[:, None] * size + np.arange(size)).ravel() - run.stored_at
            staged = np.flatnonzero((tokens >= 0) & (tokens < run.num_tokens))
            positions = tokens[staged] + run.position
            slots = torch.from_numpy(np.stack([staged, block_ids[positions // size] * size + positions % size]))
            slots = slots.to(self._device)
            yield part, range(len(numbers[part])), slots[0], slots[1]
