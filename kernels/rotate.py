"""Moves single tokens' KV between paged caches, rotating their keys to a new position. This is the torch reference.

A cache is [blocks, layers, heads, tokens, channels]. Token `i` of a list of blocks lies in its block `i // tokens`.
"""

from typing import NamedTuple

import torch


class Rotary(NamedTuple):
    """Which of a token's channels carry its position."""

    first_channel: int
    frequencies: torch.Tensor
    """In radians a token, for each pair of channels. Float64, on the CPU."""
    is_interleaved: bool
    """A pair is two neighbours. Otherwise it has one channel from each half."""

    def rotation(self, shift: int, device: torch.device) -> "Rotation":
        angles = self.frequencies * shift
        cos, sin = (part.to(device, torch.float32) for part in (angles.cos(), angles.sin()))
        return Rotation(self.first_channel, cos, sin, self.is_interleaved)


class Rotation(NamedTuple):
    """A pure rotation, so any scale that the model gave its keys stays."""

    first_channel: int
    cos: torch.Tensor
    sin: torch.Tensor
    is_interleaved: bool


def move_tokens(
    source: torch.Tensor,
    source_slots_N: torch.Tensor,
    target: torch.Tensor,
    target_slots_N: torch.Tensor,
    rotation: Rotation,
) -> None:
    """A slot is `block * tokens + offset`. The keys are rotated in float32, and rounded once."""
    size = source.shape[3]
    num_pairs = len(rotation.cos)
    moved_NLHC = source[source_slots_N // size, :, :, source_slots_N % size]
    rotary = moved_NLHC[..., rotation.first_channel : rotation.first_channel + 2 * num_pairs]
    x, y = (rotary[..., 0::2], rotary[..., 1::2]) if rotation.is_interleaved else rotary.chunk(2, -1)
    rotated = x * rotation.cos - y * rotation.sin, y * rotation.cos + x * rotation.sin
    x[...], y[...] = rotated
    target[target_slots_N // size, :, :, target_slots_N % size] = moved_NLHC
