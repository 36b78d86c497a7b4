"""A Triton gather and scatter between raw addresses, in device memory or in host memory mapped to the device."""

import numpy as np
import torch
import triton
import triton.language as tl

from memplane.kernels.block_layout import Runs

# The bus sets the pace, so a few programs take turns at the tiles and leave the other multiprocessors to the model.
# Neither number has been tuned on a GPU.
_NUM_PROGRAMS = 16
_TILE_WORDS = 4096


@triton.jit(do_not_specialize=["num_runs", "tiles_per_run"])
def copy_runs_kernel(table_ptr, num_runs, tiles_per_run, WORD: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    for tile in range(tl.program_id(0), num_runs * tiles_per_run, tl.num_programs(0)):
        row_ptr = table_ptr + tile // tiles_per_run * 3  # Source, target, number of words.
        source_ptr = tl.load(row_ptr).to(tl.pointer_type(WORD))
        target_ptr = tl.load(row_ptr + 1).to(tl.pointer_type(WORD))
        words = tile % tiles_per_run * TILE + tl.arange(0, TILE)
        inside = words < tl.load(row_ptr + 2)
        tl.store(target_ptr + words, tl.load(source_ptr + words, mask=inside), mask=inside)


def copy_runs(runs: Runs, device: torch.device) -> None:
    """Queue the copies on the current stream. Each run takes as many tiles as the longest, so do not merge them."""
    table = np.stack(runs, axis=1)
    word, word_bytes = (tl.int8, 1) if (table % 8).any() else (tl.int64, 8)
    table[:, 2] //= word_bytes
    tiles_per_run = -(-int(table[:, 2].max()) // _TILE_WORDS)
    copy_runs_kernel[(_NUM_PROGRAMS,)](
        torch.from_numpy(table).to(device), len(table), tiles_per_run, WORD=word, TILE=_TILE_WORDS, num_warps=8
    )
