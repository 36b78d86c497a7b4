"""Turns "these blocks, those slots" into runs of bytes to copy.

A slot holds one block: its layers in order, each as it lies in memory.

    cache, blocks outermost   | b0: L0 L1 L2 | b1: L0 L1 L2 |        one run for each block
    cache, layers outermost   | L0: b0 b1 | L1: b0 b1 | L2: b0 b1 |  one run for each layer of each block
    slot                      | L0 L1 L2 |
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

Source = NDArray[np.uint8] | torch.Tensor
"""Where a load finds its slots: a slab in host memory, or a tensor of bytes on the cache's own device."""


class Runs(NamedTuple):
    """Copy `sizes[i]` bytes from address `sources[i]` to address `targets[i]`."""

    sources: NDArray[np.int64]
    targets: NDArray[np.int64]
    sizes: NDArray[np.int64]

    def reversed(self) -> "Runs":
        return Runs(self.targets, self.sources, self.sizes)

    def merged(self) -> "Runs":
        """Join each run to the one before it, where it continues that run on both sides."""
        continues = (np.diff(self.sources) == self.sizes[:-1]) & (np.diff(self.targets) == self.sizes[:-1])
        firsts = np.flatnonzero(np.concatenate(([True], ~continues)))
        return Runs(self.sources[firsts], self.targets[firsts], np.add.reduceat(self.sizes, firsts))


class Part(NamedTuple):
    """Blocks that lie in the same layers, for a copier that indexes tensors.

    The slot of the `positions[i]`th block asked for holds `view[blocks[i], places[i]]` of each view in turn.
    """

    positions: Sequence[int]
    views: Sequence[torch.Tensor]
    blocks: NDArray[np.int64]
    places: NDArray[np.int64]


class Layout(Protocol):
    device: torch.device
    block_bytes: int
    run_sizes: NDArray[np.int64]
    """Of one block."""

    def load_runs(self, slab: Source, offsets: Sequence[int], block_ids: Sequence[int]) -> Runs: ...
    def parts(self, block_ids: Sequence[int]) -> list[Part]: ...


class BlockLayout:
    """Where each block's bytes lie. It keeps the layers alive, because it hands out their raw addresses."""

    def __init__(self, layers: Sequence[torch.Tensor]) -> None:
        if not layers or len({(layer.device, len(layer)) for layer in layers}) > 1:
            raise ValueError("A KV cache needs one or more layers, all on one device and with equally many blocks.")
        self._layers = tuple(layers)
        self.device = layers[0].device
        self.num_blocks = len(layers[0])

        runs: list[list[int]] = []  # For each run of block 0: its address, the step to the next block's, its size.
        for index, layer in enumerate(layers):
            address = layer.data_ptr()
            step = layer.stride(0) * layer.element_size()
            size = _dense_bytes(layer, index)
            if runs and runs[-1][0] + runs[-1][2] == address and runs[-1][1] == step and runs[-1][2] + size <= step:
                runs[-1][2] += size
            else:
                runs.append([address, step, size])
        self._addresses, self._steps, self.run_sizes = np.array(runs, np.int64).T
        self._slot_starts = np.cumsum(self.run_sizes) - self.run_sizes
        self.block_bytes = int(self.run_sizes.sum())

    def load_runs(self, slab: Source, offsets: Sequence[int], block_ids: Sequence[int]) -> Runs:
        """Return the runs that lead from slots to blocks. Raise ValueError if one would leave the slab or the cache."""
        check_pairs(slab, offsets, block_ids, self.block_bytes, self.num_blocks, self.device)
        slots = address_of(slab) + np.array(offsets, np.int64)[:, None] + self._slot_starts
        blocks = self._addresses + np.array(block_ids, np.int64)[:, None] * self._steps
        return Runs(slots.ravel(), blocks.ravel(), np.tile(self.run_sizes, len(offsets)))

    def parts(self, block_ids: Sequence[int]) -> list[Part]:
        blocks = np.array(block_ids, np.int64)
        return [Part(range(len(blocks)), self.byte_views(1), blocks, np.zeros_like(blocks))]

    def byte_views(self, num_places: int) -> list[torch.Tensor]:
        """Each layer as uint8 [blocks, places, bytes]. The first place is the block, and the others follow it."""
        views = []
        for layer in self._layers:
            size = layer[0].numel()
            views.append(layer.as_strided((len(layer), num_places, size), (layer.stride(0), size, 1)).view(torch.uint8))
        return views


def check_pairs(
    slab: Source,
    offsets: Sequence[int],
    block_ids: Sequence[int],
    block_bytes: int,
    num_blocks: int,
    device: torch.device,
) -> None:
    if not isinstance(slab, torch.Tensor):
        check_slab(slab)
    elif (slab.dtype, slab.stride(), slab.device) != (torch.uint8, (1,), device):
        raise ValueError(f"A tensor of slots must be contiguous, one-dimensional, of uint8, and on {device}.")
    if len(offsets) != len(block_ids):
        raise ValueError(f"Got {len(offsets)} offsets for {len(block_ids)} blocks; each block needs one.")
    for offset, block_id in zip(offsets, block_ids, strict=True):
        if not 0 <= offset <= len(slab) - block_bytes:
            raise ValueError(f"{block_bytes} bytes at offset {offset} do not fit a slab of {len(slab)} bytes.")
        if not 0 <= block_id < num_blocks:
            raise ValueError(f"Block {block_id} is outside the cache, which has {num_blocks} blocks.")


def check_slab(slab: NDArray[np.uint8]) -> None:
    if slab.dtype != np.uint8 or slab.ndim != 1 or not slab.flags.c_contiguous or not slab.flags.writeable:
        raise ValueError("A slab must be a writable, contiguous, one-dimensional array of uint8.")


def address_of(slab: Source) -> int:
    return slab.data_ptr() if isinstance(slab, torch.Tensor) else slab.ctypes.data


def _dense_bytes(layer: torch.Tensor, index: int) -> int:
    span = 1
    for stride, size in sorted(zip(layer.stride()[1:], layer.shape[1:], strict=True)):
        if size > 1 and stride != span:
            raise ValueError(
                f"A block of layer {index} (shape {tuple(layer.shape)}, strides {layer.stride()}) is not one run of "
                "bytes. Use a KV cache layout whose two outermost axes are layer and block, such as BLHNC."
            )
        span *= size
    return span * layer.element_size()
