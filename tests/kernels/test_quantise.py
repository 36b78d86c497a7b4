from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kernel_cases import needs_gpu, new_slab, run_apart

from memplane.kernels import block_codec, quantise
from memplane.kernels.block_codec import CodedBlockCopier

each_codec = pytest.mark.parametrize("codec", ["int8", "fp8"])


def make_cache(shape=(9, 3, 2, 5, 12), dtype=torch.float32, layout="BLHNC", device="cpu"):
    """Its keys have an outlier channel, and its values an outlier token and one of zeros."""
    cache = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    cache[..., 1] *= 300
    cache[..., 0, shape[-1] // 2 :] *= 300
    cache[..., -1, shape[-1] // 2 :] = 0
    physical = cache.permute(["BLHNC".index(axis) for axis in layout]).contiguous().to(device, dtype)
    return physical.permute([layout.index(axis) for axis in "BLHNC"])


@each_codec
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(("dtype", "layout"), [(torch.float32, "BLHNC"), (torch.bfloat16, "LBNHC")])
def test_blocks_return_close_beside_outliers_and_nothing_else_changes(codec, device, dtype, layout, monkeypatch):
    monkeypatch.setitem(block_codec._AREA_BYTES, device, 1000)  # Several batches.
    cache = make_cache(dtype=dtype, layout=layout, device=device)
    before, copier = cache.clone(), CodedBlockCopier(cache.unbind(1), codec)
    slab, stored, loaded = new_slab(6 * copier.block_bytes), [8, 0, 3, 3, 0], [1, 7, 4, 2, 6]
    offsets = [place * copier.block_bytes for place in (5, 0, 1, 3, 2)]
    copier.attach(slab)
    with ThreadPoolExecutor(1) as background:
        background.submit(copier.store, slab, offsets, stored, copier.fence()).result()
        background.submit(copier.load, slab, offsets, loaded, copier.fence()).result()
    copier.detach(slab)
    exact, error = before[stored].float(), (cache[loaded] - before[stored]).float().abs()
    # Half a step of int8, where ordinary entries stay under 5; or half of E4M3's three bits. Both after bfloat16.
    is_ordinary = torch.ones_like(exact, dtype=torch.bool)
    is_ordinary[..., 1] = is_ordinary[..., 0, 6:] = False
    assert (error <= (0.035 if codec == "int8" else exact.abs() / 14 + 1e-4))[is_ordinary].all()
    assert error.norm() / exact.norm() < (0.01 if codec == "int8" else 0.04)
    assert torch.equal(cache[[0, 3, 5, 8]], before[[0, 3, 5, 8]])
    assert not slab[4 * copier.block_bytes : 5 * copier.block_bytes].any()


def test_a_cache_that_it_cannot_code_and_a_block_outside_it_are_refused():
    with pytest.raises(ValueError, match="evenly spaced"):
        CodedBlockCopier([layer for index, layer in enumerate(torch.zeros(4, 2, 1, 4, 4)) if index != 2], "int8")
    with pytest.raises(ValueError, match="outside the cache"):
        CodedBlockCopier(make_cache().unbind(1), "int8").load(new_slab(4096), [0], [9], None)


def compare_triton_with_torch(device):
    from memplane.kernels import quantise_triton

    ids = torch.tensor([2, 0], device=device)
    for shape, dtype, layout in [
        ((3, 2, 3, 5, 12), torch.float32, "LBNHC"),
        ((3, 1, 1, 1, 2), torch.float32, "BLHNC"),
        ((3, 2, 2, 16, 160), torch.float16, "BLHNC"),
        *[((3, 2, 2, 64, 256), torch.bfloat16, "BLHNC")] * (device == "cuda"),  # The interpreter rounds it wrongly.
    ]:
        for codec in ("int8", "fp8"):
            cache = make_cache(shape, dtype, layout, device)
            cache[2, ..., 1:, 1] *= 1e-5  # These fall among FP8's subnormals.
            results = []
            for module in (quantise, quantise_triton):
                coded = torch.zeros(2, quantise.coded_bytes(shape[1:]), dtype=torch.uint8, device=device)
                module.encode(cache, ids, coded, codec)
                results.append([torch.zeros_like(cache), torch.zeros_like(cache)])
                quantise.decode(results[-1][0], ids, coded, codec)
                quantise_triton.decode(results[-1][1], ids, coded, codec)
            (reference, crossed), (other, fused) = results
            assert torch.equal(reference, crossed) and torch.equal(other, fused) and reference[0].any()
            # A GPU's division may differ in its last bit, and so move a code that lay halfway.
            assert (reference != fused).float().mean() <= (1e-2 if device == "cuda" else 0)


@pytest.mark.slow
def test_the_triton_kernel_matches_torch_in_the_interpreter(tmp_path):
    run_apart(__file__, "compare_triton_with_torch('cpu')", tmp_path, interpret=True)


@needs_gpu
def test_the_triton_kernel_matches_torch_on_a_gpu():
    compare_triton_with_torch("cuda")
