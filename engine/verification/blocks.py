"""Judges a stored block against the recomputed ones. KV differs a little with the batch that computed it."""

import math
from typing import NamedTuple

import torch

from memplane.engine.reuse import BlockFormat
from memplane.engine.verification.findings import Kind
from memplane.kernels import quantise

NUM_SECTIONS = 16  # Each is judged alone, so that one wrong layer is not lost among the rest.
SKETCH_NUMBERS = 4096
_TOLERANCE_BY_BYTES = {4: 0.01, 2: 0.15, 1: 0.3}


class Verdict(NamedTuple):
    kind: Kind | None
    error: float
    belongs_at: int | None = None
    """The number of the block that it holds."""


def numbers(content: bytes, block: BlockFormat, num_blocks: int) -> torch.Tensor:
    """A chunk in float32, with a row for each block."""
    rows = torch.frombuffer(bytearray(content), dtype=torch.uint8)[: num_blocks * block.num_bytes].view(num_blocks, -1)
    if block.codec == "exact":
        dtype = getattr(torch, block.dtype)
        return rows.view(torch.float8_e4m3fn if dtype == torch.uint8 else dtype).float()
    decoded = torch.empty(num_blocks, *block.shape)
    quantise.decode(decoded, torch.arange(num_blocks), rows, "fp8" if block.codec == "fp8" else "int8")
    return decoded.flatten(1)


def sketch(row: torch.Tensor) -> torch.Tensor:
    return row[:: len(row) // SKETCH_NUMBERS | 1].clone()


def judge(
    stored: torch.Tensor, is_readable: bool, fresh: torch.Tensor, sketches: list[torch.Tensor], block: BlockFormat
) -> Verdict:
    """`sketches` are of all the prompt's recomputed blocks."""
    tolerance = _TOLERANCE_BY_BYTES[getattr(torch, block.dtype).itemsize if block.codec == "exact" else 1]
    sections = list(zip(stored.chunk(NUM_SECTIONS), fresh.chunk(NUM_SECTIONS), strict=True))
    if (error := max(_error(*pair) for pair in sections)) <= tolerance:
        return Verdict(None if is_readable else "lost", error)
    if any(theirs.any() and not ours.any() for ours, theirs in sections):
        return Verdict("lost", error)
    own = sketch(stored)
    least, nearest = min((_error(own, each), index) for index, each in enumerate(sketches))
    if least <= tolerance and not torch.equal(sketches[nearest], sketch(fresh)):
        return Verdict("misplaced", error, nearest)
    return Verdict("foreign", error)


def _error(stored: torch.Tensor, fresh: torch.Tensor) -> float:
    error = float((stored - fresh).norm() / fresh.norm().clamp_min(1e-20))
    return math.inf if math.isnan(error) else error
