"""The copier for other accelerators, with CPU tensors as a stand-in for theirs, against the CPU's own."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from memplane.kernels import block_copy, block_copy_torch, quantise, rotate
from memplane.kernels.block_codec import CodedBlockCopier
from memplane.kernels.block_copy import block_copier, layout_copier
from memplane.kernels.block_copy_torch import TorchBlockCopier
from memplane.kernels.block_layout import BlockLayout
from memplane.kernels.by_device import kernels_for
from memplane.kernels.rotate import Rotary
from memplane.kernels.slice_layout import SlicedGroup, SliceLayout
from memplane.kernels.token_copy import TokenCopier, TokenRun


def exact(layers):
    copier = block_copier(layers)
    return copier.block_bytes, copier.store, copier.load


def coded(layers):
    copier = CodedBlockCopier(layers, "int8")
    return copier.block_bytes, copier.store, copier.load


def spliced(layers):
    tokens = TokenCopier(layers, Rotary(0, 0.7 ** torch.arange(3).double(), False), block_copier)
    run = TokenRun(1, 30, 2, [8, 0, 3, 5, 1, 7, 4, 2], shift=9)
    return block_copier(layers).block_bytes, partial(tokens.store, run), partial(tokens.load, run)


def sliced(layers):
    halves = [layer.permute(0, *sorted((1, 2, 3), key=layer.stride, reverse=True)).chunk(2, 1)[0] for layer in layers]
    copier = layout_copier(SliceLayout([SlicedGroup(halves[:2], 2), SlicedGroup([], 1), SlicedGroup(layers[2:], 1)]))
    return copier.block_bytes, copier.store, copier.load


@pytest.mark.parametrize("source", [np.asarray, torch.tensor], ids=["slab", "tensor"])
@pytest.mark.parametrize(("layout", "dtype"), [("BLHNC", torch.bfloat16), ("LBNHC", torch.float32)])
@pytest.mark.parametrize("make", [exact, coded, spliced, sliced])
def test_it_moves_the_same_bytes_as_the_cpus_copier(make, layout, dtype, source, monkeypatch):
    monkeypatch.setattr(block_copy_torch, "_BATCH_BYTES", 2500)  # Several batches.
    results = []
    for copier in (block_copy.HostBlockCopier, TorchBlockCopier):
        monkeypatch.setattr(block_copy, "HostBlockCopier", copier)
        sizes = [{"B": 9, "L": 3, "H": 2, "N": 4, "C": 12}[axis] for axis in layout]
        cache = torch.randn(sizes, generator=torch.Generator().manual_seed(0)).to(dtype)
        before = cache.clone()
        size, store, load = make(cache.permute([layout.index(axis) for axis in "LBHNC"]).unbind())
        slab, offsets = np.full(7 * size + 3, 7, np.uint8), [5 * size + 3, 0, size, 3 * size, 2 * size]
        store(slab, offsets, [8, 0, 3, 1, 2], None)
        load(source(slab), offsets, [5, 6, 0, 4, 8], None)
        assert not torch.equal(cache, before)
        results.append((torch.from_numpy(slab), cache))
    assert all(map(torch.equal, *results))


def test_a_bad_block_in_a_late_batch_moves_nothing(monkeypatch):
    monkeypatch.setattr(block_copy_torch, "_BATCH_BYTES", 1)
    layer = torch.zeros(2, 4)
    with pytest.raises(ValueError, match="outside the cache"):
        TorchBlockCopier(BlockLayout([layer])).load(np.ones(16, np.uint8), [0, 0], [0, 2], None)
    assert not layer.any()


@pytest.mark.parametrize(("device", "hip"), [("cuda", "7.0"), ("xpu", None)])
def test_other_accelerators_get_torch_for_everything_on_a_side_stream(device, hip, monkeypatch):
    """The device's module is a stand-in, which records its calls."""
    module = mock.MagicMock()
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    layout = mock.Mock(device=torch.device(device), block_bytes=8)
    assert kernels_for(layout.device) == (quantise.encode, quantise.decode, rotate.move_tokens)

    copier = layout_copier(layout)
    copier.store(np.zeros(8, np.uint8), [], [], copier.fence())
    recorded = module.current_stream().record_event()
    assert module.Stream().method_calls == [mock.call.wait_event(recorded), mock.call.synchronize()]
