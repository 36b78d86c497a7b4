"""vLLM's own FlashAttention over a paged cache: what the gated kernel is measured against."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor


def flash_decode(query_RQD: Tensor, cache_PHNC: Tensor, blocks_RB: Tensor) -> Callable[[], object] | None:
    """One token of each request, over all its blocks. None if vLLM is not installed."""
    if not find_spec("vllm"):
        return None
    from vllm.v1.attention.backends.fa_utils import flash_attn_varlen_func, get_flash_attn_version

    length = blocks_RB.shape[1] * cache_PHNC.shape[2]
    starts = torch.arange(len(query_RQD) + 1).to(blocks_RB).int()
    keys, values = cache_PHNC.transpose(1, 2).chunk(2, -1)
    paging = {"seqused_k": torch.full_like(starts[1:], length), "max_seqlen_k": length, "block_table": blocks_RB.int()}
    rest = {"cu_seqlens_q": starts, "max_seqlen_q": 1, "fa_version": get_flash_attn_version()}
    return partial(flash_attn_varlen_func, q=query_RQD, k=keys, v=values, **paging, **rest)
