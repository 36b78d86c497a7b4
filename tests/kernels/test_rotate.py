from functools import partial

import pytest
import torch
from kernel_cases import needs_gpu, new_slab, run_apart

from memplane.kernels import rotate, token_copy
from memplane.kernels.block_codec import CodedBlockCopier
from memplane.kernels.block_copy import block_copier
from memplane.kernels.rotate import Rotary
from memplane.kernels.token_copy import TokenCopier, TokenRun


def make_cache(shape=(9, 3, 2, 5, 12), dtype=torch.float32, layout="BLHNC", device="cpu"):
    cache = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    physical = cache.permute(["BLHNC".index(axis) for axis in layout]).contiguous().to(device, dtype)
    return physical.permute([layout.index(axis) for axis in "BLHNC"])


def rotary(first, num_pairs, is_interleaved):
    return Rotary(first, 0.7 ** torch.arange(num_pairs).double(), is_interleaved)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(("layout", "codec"), [("BLHNC", None), ("LBNHC", None), ("BLHNC", "int8")])
def test_a_run_is_repacked_by_token_and_takes_nothing_else_along(device, layout, codec, monkeypatch):
    monkeypatch.setitem(token_copy._AREA_BYTES, device, 3000)  # Several batches.
    cache, make = (
        make_cache(layout=layout, device=device),
        partial(CodedBlockCopier, codec=codec) if codec else block_copier,
    )
    before, tokens, plain = (
        cache.clone(),
        TokenCopier(cache.unbind(1), rotary(0, 3, False), make),
        make(cache.unbind(1)),
    )
    slab, offsets = new_slab(4 * plain.block_bytes), [place * plain.block_bytes for place in (2, 0, 3, 1)]

    def by_token(blocks):
        return blocks.permute(0, 3, 1, 2, 4).flatten(0, 1)

    tokens.store(TokenRun(0, 13, 3, [8, 0, 3, 5]), slab, offsets, range(4), None)
    tokens.load(TokenRun(2, 11, 1, [1, 7, 4]), torch.tensor(slab, device=device), offsets[:3], range(3), plain.fence())

    expected = by_token(before[[1, 7, 4]])
    expected[1:12] = by_token(before[[8, 0, 3, 5]])[5:16]
    torch.testing.assert_close(by_token(cache[[1, 7, 4]]), expected, atol=0.05 if codec else 0, rtol=0)
    assert torch.equal(cache[[0, 2, 3, 5, 6, 8]], before[[0, 2, 3, 5, 6, 8]])
    plain.load(slab, offsets, [0, 2, 3, 5], None)
    assert by_token(cache[[0, 2, 3, 5]])[12].any() and not by_token(cache[[0, 2, 3, 5]])[13:].any()


def compare_triton_with_torch(device):
    from memplane.kernels import rotate_triton

    for shape, dtype, layout, how in [
        ((9, 3, 2, 5, 12), torch.float32, "BLHNC", rotary(0, 3, False)),
        ((4, 2, 3, 16, 20), torch.float16, "LBNHC", rotary(0, 2, True)),
        ((6, 2, 1, 7, 600), torch.float32, "BLHNC", rotary(536, 32, True)),
    ]:
        source, count = make_cache(shape, dtype, layout, device), shape[0] * shape[3]
        slots = [torch.randperm(count)[: count - 3].to(device) for _ in range(2)]
        targets = [torch.zeros(shape, dtype=dtype, device=device) for _ in range(2)]
        for kernel, target in zip((rotate, rotate_triton), targets, strict=True):
            kernel.move_tokens(source, slots[0], target, slots[1], how.rotation(-77, device))
        torch.testing.assert_close(*targets)


@pytest.mark.slow
def test_the_triton_kernel_matches_torch_in_the_interpreter(tmp_path):
    run_apart(__file__, "compare_triton_with_torch('cpu')", tmp_path, interpret=True)


@needs_gpu
def test_the_triton_kernel_matches_torch_on_a_gpu():
    compare_triton_with_torch("cuda")
