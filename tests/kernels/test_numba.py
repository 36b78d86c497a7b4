"""The CPU's kernels, each against its torch reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from memplane.kernels import decode_attention as attention
from memplane.kernels import decode_attention_numba, quantise, quantise_numba, rotate, rotate_numba
from memplane.kernels.decode_attention import AttentionGate, Batch, Scales


def make_cache(shape, dtype, layout):
    cache = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    physical = cache.permute(["BLHNC".index(axis) for axis in layout]).contiguous().to(dtype)
    return physical.permute([layout.index(axis) for axis in "BLHNC"])


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "codec"),
    [
        ((3, 2, 3, 5, 12), torch.float32, "LBNHC", "int8"),
        ((3, 2, 3, 64, 12), torch.float32, "BLHNC", "fp8"),
        ((3, 3, 2, 5, 12), torch.bfloat16, "BLHNC", "fp8"),
        ((3, 2, 2, 16, 160), torch.float16, "BLHNC", "int8"),
    ],
)
def test_the_codec_gives_the_bytes_of_the_reference(shape, dtype, layout, codec):
    cache, ids, results = make_cache(shape, dtype, layout), torch.tensor([2, 0]), []
    cache[..., 1] *= 300
    cache[..., -1, shape[-1] // 2 :] = 0
    cache[2, ..., 1:, 1] *= 1e-5  # These fall among FP8's subnormals.
    for module in (quantise, quantise_numba):
        coded, decoded = torch.zeros(2, quantise.coded_bytes(shape[1:]), dtype=torch.uint8), torch.ones_like(cache)
        module.encode(cache, ids, coded, codec)
        module.decode(decoded, ids, coded, codec)
        results.append((coded, decoded))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "first", "num_pairs", "is_interleaved"),
    [
        ((9, 3, 2, 5, 12), torch.float32, "LBNHC", 0, 3, False),
        ((6, 2, 1, 7, 72), torch.bfloat16, "BLHNC", 56, 8, True),
    ],
)
def test_rotation_equals_the_reference(shape, dtype, layout, first, num_pairs, is_interleaved):
    source, count = make_cache(shape, dtype, layout), shape[0] * shape[3]
    rotation = rotate.Rotary(first, 0.7 ** torch.arange(num_pairs).double(), is_interleaved).rotation(
        -77, source.device
    )
    old, new = (torch.randperm(count)[3:] for _ in range(2))
    targets = [torch.zeros(shape, dtype=dtype) for _ in range(2)]
    for module, target in zip((rotate, rotate_numba), targets, strict=True):
        module.move_tokens(source, old, target, new, rotation)
    torch.testing.assert_close(*targets)


def attention_case(requests, heads, block, window, sinks, dtype, size, num_recalled=0):
    """Each request is (new tokens, length, is local). All KV that no request may read is NaN."""
    torch.manual_seed(0)
    counts, lengths, gates = map(torch.tensor, zip(*requests, strict=True))
    blocks = torch.randperm(len(requests) * -(-int(lengths.max() + 1) // block)).view(len(requests), -1)
    cache = torch.full((blocks.numel(), 2, block, heads[0], 2 * size), torch.nan)[:, 1].transpose(1, 2)
    recalled = torch.zeros(len(requests), 41, dtype=torch.int32)
    for row, length, is_local, listed in zip(blocks, lengths, gates, recalled, strict=True):
        seen, places = torch.arange(length), sinks + torch.randperm(max(length - window - sinks, 0))[:num_recalled]
        listed[0], listed[1 : 1 + len(places)] = len(places), places
        seen = torch.cat([seen[(seen < sinks) | (seen >= length - window)], places]) if is_local else seen
        cache[row[seen // block], :, seen % block] = torch.randn(len(seen), heads[0], 2 * size)
    query = 3 * torch.randn(int(counts.sum()), heads[0] * heads[1] + 1, size).to(dtype)[:, 1:]
    batch = Batch(torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int(), lengths.int(), blocks.int())
    return (
        query,
        cache.to(dtype),
        batch,
        AttentionGate(gates.to(torch.int8), window, sinks, recalled if num_recalled else None),
    )


def attend(module, query, cache, batch, gate, only_local=False):
    out = torch.full_like(query, 7)
    module.decode_attention(query, cache, batch, gate, Scales(0.3), out, only_local)
    return out


@settings(max_examples=60)
@given(
    requests=st.lists(
        st.tuples(
            st.sampled_from([1, 1, 1, 0, 3]), st.sampled_from([0, 1, 4, 15, 16, 33, 512, 513, 1100]), st.booleans()
        ),
        min_size=1,
        max_size=4,
    ),
    heads=st.sampled_from([(1, 1), (1, 17), (3, 3)]),
    block=st.sampled_from([1, 7, 32, 80]),
    window=st.sampled_from([1, 11, 600]),
    sinks=st.sampled_from([0, 4, 9]),
    kind=st.sampled_from([(torch.float32, 21, 1e-5), (torch.bfloat16, 64, 2e-2)]),
    only_local=st.booleans(),
    num_recalled=st.sampled_from([0, 3, 40]),
)
def test_attention_equals_the_reference(requests, heads, block, window, sinks, kind, only_local, num_recalled):
    case = attention_case(requests, heads, block, window, sinks, *kind[:2], num_recalled)
    expected, result = (attend(module, *case, only_local) for module in (attention, decode_attention_numba))
    torch.testing.assert_close(result, expected, atol=kind[2], rtol=0)


def test_a_request_attends_to_the_same_bits_in_any_batch():
    query, cache, batch, gate = attention_case(
        [(1, 1100, False), (1, 2000, False)], (3, 3), 32, 1, 0, torch.float32, 21
    )
    alone = Batch(batch.starts_R1[:2], batch.lengths_R[:1], batch.blocks_RB[:1])
    together, apart = (attend(decode_attention_numba, query, cache, each, gate) for each in (batch, alone))
    assert torch.equal(together[0], apart[0])
