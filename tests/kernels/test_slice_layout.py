"""Slices of the layouts that vLLM's GPU backends use, which no CPU engine has."""

import numpy as np
import pytest
import torch

from memplane.kernels.block_copy import layout_copier
from memplane.kernels.slice_layout import SlicedGroup, SliceLayout

NUM_BLOCKS, BLOCK_TOKENS, HEADS, CHANNELS = 3, 96, 2, 8


@pytest.mark.parametrize("kernel_tokens", [96, 32, 16])
@pytest.mark.parametrize("heads_first", [True, False])
def test_a_slice_carries_just_its_tokens_to_another_block(kernel_tokens, heads_first, cpu_environment):
    from memplane.engine.connector.groups import CacheGeometry, CacheGroup, GroupKind
    from memplane.engine.connector.paged_cache import slice_by_tokens

    def tokens(layer):
        """As [block, token, head, channel]."""
        return layer.transpose(1, 2).reshape(NUM_BLOCKS, BLOCK_TOKENS, HEADS, CHANNELS).clone()

    count = NUM_BLOCKS * BLOCK_TOKENS // kernel_tokens
    layers = [torch.randn(count, kernel_tokens, HEADS, CHANNELS).transpose(1, 2) for _ in range(2)]
    layers = [layer.contiguous() if heads_first else layer for layer in layers]
    group = CacheGroup(GroupKind.FULL, BLOCK_TOKENS, 6, "")
    geometry = CacheGeometry((group, group), 16, 2)
    copier = layout_copier(SliceLayout([SlicedGroup([], 6), slice_by_tokens(layers, group, NUM_BLOCKS)]))
    expected = list(map(tokens, layers))
    for each in expected:
        each[0, 16:80] = each[2, 16:80]

    slab, offsets = np.zeros(4 * copier.block_bytes, np.uint8), [index * copier.block_bytes for index in range(4)]
    copier.store(slab, offsets, geometry.slices(1, [2], range(16, 80)), None)
    copier.load(slab, offsets, geometry.slices(1, [0], range(16, 80)), None)
    assert all(map(torch.equal, map(tokens, layers), expected))
