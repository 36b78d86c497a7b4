import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from memplane.kernels.paged_attention import Scoring, paged_attention, paged_attention_reference

LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]


def make_case(num_past, num_new, *, layout="BLHNC", heads=(3, 3), head_size=8, block_size=32, dtype=torch.float32):
    """Return a query, one layer's view of a cache, the sequence's shuffled blocks and its length."""
    torch.manual_seed(0)
    (num_kv_heads, group), seq_len = heads, num_past + num_new
    num_blocks = -(-seq_len // block_size)
    sizes = {"L": 2, "B": num_blocks + 3, "H": num_kv_heads, "N": block_size, "C": 2 * head_size}
    cache = torch.randn([sizes[axis] for axis in layout]).to(dtype).permute([layout.index(axis) for axis in "LBHNC"])[1]
    # A slice, as the query is of a fused QKV projection.
    query = torch.randn(num_new, num_kv_heads * group + 2, head_size).to(dtype)[:, :-2]
    return query, cache, torch.randperm(len(cache))[:num_blocks], seq_len


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    num_past=st.sampled_from([0, 1, 31, 32, 33, 300]),
    num_new=st.sampled_from([1, 2, 33, 256, 257, 530]),
    layout=st.sampled_from(LAYOUTS),
    heads=st.sampled_from([(1, 1), (1, 4), (3, 3), (2, 1)]),
    head_size=st.sampled_from([5, 64]),
    block_size=st.sampled_from([1, 7, 32]),
    window=st.sampled_from([None, 1, 2, 32, 33, 300, 4096]),
    soft_cap=st.sampled_from([None, 1.5]),
    has_sinks=st.booleans(),
)
@example(
    num_past=300,
    num_new=530,
    layout="BLHNC",
    heads=(3, 3),
    head_size=64,
    block_size=32,
    window=None,
    soft_cap=None,
    has_sinks=False,
)
def test_attention_equals_the_reference(num_past, num_new, window, soft_cap, has_sinks, **shape):
    case = make_case(num_past, num_new, **shape)
    scoring = Scoring(0.3, window, soft_cap, 3 + torch.randn(case[0].shape[1]) if has_sinks else None)
    # The reference is in float64; float32 sums over hundreds of terms stay within a few 1e-6 of it.
    torch.testing.assert_close(
        paged_attention(*case, scoring), paged_attention_reference(*case, scoring), atol=2e-5, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "scoring", [Scoring(0.3), Scoring(0.3, window=20, soft_cap=5.0), Scoring(0.3, sink_scores_Q=torch.arange(9.0))]
)
@pytest.mark.parametrize("num_new", [1, 9])
def test_half_precision_differs_by_rounding_only(num_new, scoring, dtype):
    case = make_case(70, num_new, dtype=dtype)
    expected = paged_attention_reference(*case, scoring)
    torch.testing.assert_close(paged_attention(*case, scoring), expected, atol=4 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("num_new", [1, 9])
def test_garbage_outside_the_window_and_past_the_end_is_not_read(num_new):
    query, cache, blocks, seq_len = make_case(100, num_new)
    scoring = Scoring(0.3, window=20)
    expected = paged_attention_reference(query, cache, blocks, seq_len, scoring)
    for position in [*range(100 + 1 - 20), *range(seq_len, 128)]:
        cache[blocks[position // 32], :, position % 32] = torch.nan
    torch.testing.assert_close(paged_attention(query, cache, blocks, seq_len, scoring), expected)
