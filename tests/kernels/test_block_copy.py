import mmap
import runpy
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from memplane.kernels.block_codec import CodedBlockCopier
from memplane.kernels.block_copy import block_copier, slots_reference
from memplane.kernels.block_layout import BlockLayout, Runs
from memplane.kernels.cuda_driver import CudaDriver, CudaError

NUM_BLOCKS = 11
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def make_layers(layout, device="cpu", dtype=torch.float32, content=6):
    sizes = {"L": 3, "B": NUM_BLOCKS, "H": 2, "N": 5, "C": content}
    physical = torch.randn([sizes[axis] for axis in layout], device=device).to(dtype)
    return list(physical.permute([layout.index(axis) for axis in "LBHNC"]))


def make_slab(num_bytes):
    return np.frombuffer(mmap.mmap(-1, num_bytes), np.uint8)


def assert_round_trip(copier, layers):
    size = copier.block_bytes
    slab = make_slab(8 * size + 3)
    copier.attach(slab)
    offsets, stored, loaded = [5 * size + 3, 0, size, 3 * size], [10, 2, 3, 0], [1, 7, 8, 4]
    slots = slots_reference(layers, stored)
    expected_slab = slab.copy()
    for offset, slot in zip(offsets, slots, strict=True):
        expected_slab[offset : offset + size] = slot.numpy()
    expected_layers = [layer.clone() for layer in layers]
    for layer in expected_layers:
        layer[loaded] = layer[stored]

    with ThreadPoolExecutor(1) as background:
        background.submit(copier.store, slab, offsets, stored, copier.fence()).result()
        assert np.array_equal(slab, expected_slab)
        background.submit(copier.load, slab, offsets, loaded, copier.fence()).result()
    assert all(map(torch.equal, layers, expected_layers))
    copier.detach(slab)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", ["BLHNC", "BLNHC", "LBHNC", "LBNHC"])
def test_blocks_reach_their_slots_and_return_and_nothing_else_changes(layout, dtype, device):
    layers = make_layers(layout, device, dtype)
    assert_round_trip(block_copier(layers), layers)


@on_each_device
def test_layers_may_be_separate_tensors_of_different_sizes(device):
    layers = [torch.randn(NUM_BLOCKS, width, device=device) for width in (1, 700, 33)]
    assert_round_trip(block_copier(layers), layers)


@on_each_device
def test_a_load_and_a_store_run_at_once(device):
    layers = make_layers("BLHNC", device, content=4096)
    copier = block_copier(layers)
    size, expected = copier.block_bytes, slots_reference(layers, [0, 1])
    slab = make_slab(2 * size)
    copier.attach(slab)
    copier.store(slab, [0], [0], copier.fence())
    with ThreadPoolExecutor(2) as threads:
        jobs = [((copier.load, [0], [9]), (copier.store, [size], [1]))[i % 2] for i in range(40)]
        list(threads.map(lambda job: job[0](slab, job[1], job[2], None), jobs))
    copier.detach(slab)
    assert torch.equal(slots_reference(layers, [9])[0], expected[0])
    assert np.array_equal(slab[size:], expected[1].numpy())


@on_each_device
@pytest.mark.parametrize("layout", ["BLHNC", "LBNHC"])
@pytest.mark.parametrize("make", [block_copier, partial(CodedBlockCopier, codec="int8")], ids=["exact", "int8"])
def test_a_tensor_on_the_device_loads_as_a_slab_does(make, layout, device):
    layers = make_layers(layout, device)
    copier = make(layers)
    slab, offsets = make_slab(3 * copier.block_bytes + 16), [2 * copier.block_bytes + 16, 16]
    copier.store(slab, offsets, [0, 1], copier.fence())
    copier.load(slab, offsets, [2, 3], None)
    copier.load(torch.tensor(slab, device=device)[16:], [2 * copier.block_bytes, 0], [4, 5], copier.fence())
    assert torch.equal(slots_reference(layers, [4, 5]), slots_reference(layers, [2, 3]))


@pytest.mark.parametrize("spoil", [lambda t: t[::2], lambda t: t.char(), lambda t: t[None], lambda t: t.to("meta")])
def test_a_tensor_that_is_not_plain_bytes_on_the_device_is_refused(spoil):
    with pytest.raises(ValueError, match="tensor of slots"):
        block_copier(make_layers("BLHNC")).load(spoil(torch.zeros(4096, dtype=torch.uint8)), [0], [0], None)


def test_runs_are_as_few_as_the_layout_allows():
    def count(layout, slots, block_ids):
        cache = BlockLayout(make_layers(layout))
        offsets = [slot * cache.block_bytes for slot in slots]
        return len(cache.load_runs(make_slab(9 * cache.block_bytes), offsets, block_ids).merged().sizes)

    assert count("BLHNC", [0, 1, 2], [4, 5, 6]) == 1
    assert count("BLHNC", [0, 1, 2], [4, 5, 9]) == 2
    assert count("BLHNC", [0, 2, 4], [4, 5, 6]) == 3
    assert count("LBHNC", [0, 1], [4, 5]) == 6


@pytest.mark.parametrize("layout", ["LHBNC", "BHLNC"])
def test_a_layout_that_scatters_a_block_is_refused(layout):
    with pytest.raises(ValueError, match="not one run of bytes"):
        block_copier(make_layers(layout))


@pytest.mark.parametrize(
    ("offsets", "block_ids"),
    [([0, -1], [0, 1]), ([0, 721], [0, 1]), ([0, 2**70], [0, 1]), ([0, 720], [0, NUM_BLOCKS]), ([0], [-1]), ([0], [])],
)
def test_a_bad_offset_or_block_moves_nothing(offsets, block_ids):
    layers = make_layers("BLHNC")
    copier, slab, before = block_copier(layers), make_slab(2 * 720), slots_reference(layers, range(NUM_BLOCKS))
    assert copier.block_bytes == 720
    for copy in (copier.load, copier.store):
        with pytest.raises(ValueError, match=r"offset|outside the cache"):
            copy(slab, offsets, block_ids, None)
        copy(slab, [], [], None)
    assert not slab.any()
    assert torch.equal(slots_reference(layers, range(NUM_BLOCKS)), before)


def test_a_read_only_slab_is_refused():
    with pytest.raises(ValueError, match="writable"):
        block_copier(make_layers("BLHNC")).store(np.frombuffer(bytes(4096), np.uint8), [0], [0], None)


@on_each_device
def test_a_detached_slab_is_not_kept_alive(device):
    copier, slab = block_copier(make_layers("BLHNC", device)), make_slab(4096)
    copier.attach(slab)
    copier.store(slab, [0], [0], None)
    copier.detach(slab)
    alive = weakref.ref(slab)
    del slab
    assert alive() is None


def fresh_triton_module():
    """Triton chooses between compiler and interpreter when a kernel is defined."""
    return runpy.run_path(find_spec("memplane.kernels.copy_runs_triton").origin)


@pytest.mark.parametrize("sizes", [[1], [4095, 4097, 3], [8, 32768, 32776], [8] * 37])
def test_the_triton_kernel_copies_exactly_its_runs_in_the_interpreter(sizes, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    sizes = np.array(sizes)
    starts = np.cumsum(sizes + 8) - sizes
    source = np.random.default_rng(0).integers(1, 256, starts[-1] + sizes[-1] + 8, np.uint8)
    target, expected = np.zeros_like(source), np.zeros_like(source)
    for start, size in zip(starts, sizes, strict=True):
        expected[start - 8 : start - 8 + size] = source[start : start + size]

    runs = Runs(source.ctypes.data + starts, target.ctypes.data + starts - 8, sizes)
    fresh_triton_module()["copy_runs"](runs, torch.device("cpu"))
    assert np.array_equal(target, expected)


@needs_gpu
@pytest.mark.parametrize("layout", ["BLHNC", "LBHNC"])
@pytest.mark.parametrize("winner", ["dma", "triton"])
def test_either_way_of_copying_gives_the_same_bytes(winner, layout, monkeypatch):
    layers = make_layers(layout, "cuda")
    copier = block_copier(layers)
    monkeypatch.setattr(copier, "_time", lambda lane, method: float(method != winner))
    assert_round_trip(copier, layers)


@needs_gpu
def test_calibration_succeeds_and_touches_neither_slab_nor_cache(caplog):
    layers = make_layers("BLHNC", "cuda", content=4096)
    copier, slab, before = block_copier(layers), make_slab(1 << 20), slots_reference(layers, range(NUM_BLOCKS))
    copier.attach(slab)
    copier.detach(slab)
    assert "could not" not in caplog.text
    assert not slab.any()
    assert torch.equal(slots_reference(layers, range(NUM_BLOCKS)), before)


@needs_gpu
def test_a_slab_that_cannot_be_pinned_still_works(monkeypatch, caplog):
    def refuse(*_):
        raise CudaError("refused")

    monkeypatch.setattr(CudaDriver, "register", refuse)
    layers = make_layers("BLHNC", "cuda")
    assert_round_trip(block_copier(layers), layers)
    assert "could not be pinned" in caplog.text


@needs_gpu
def test_a_store_waits_for_the_work_before_its_fence():
    layers = make_layers("BLHNC", "cuda")
    copier, slab = block_copier(layers), make_slab(4096)
    copier.attach(slab)
    torch.cuda._sleep(200_000_000)
    layers[0][0] = 7
    copier.store(slab, [0], [0], copier.fence())
    assert slab.view(np.float32)[0] == 7
    copier.detach(slab)
