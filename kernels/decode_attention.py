"""Attention for one new token of each request, over all its past or only a few of its tokens. The torch reference.

Shapes: R requests, T rows of queries, Q query heads, D head size, B blocks of a request, and the cache as in
`paged_attention.py`. A new token is the last of its request, and its KV is in the cache already.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class AttentionGate(NamedTuple):
    is_local_R: Tensor
    """Int8, on the cache's device. It may be longer than the batch."""
    window: int
    """A local token sees this many, itself included,"""
    sinks: int
    """this many from the start,"""
    recalled_RM: Tensor | None = None
    """and some from between. Int32: how many, and then their places, each once."""


class Batch(NamedTuple):
    starts_R1: Tensor
    """Request `r` has the queries `starts[r]:starts[r + 1]`. It is left alone unless that is exactly one."""
    lengths_R: Tensor
    blocks_RB: Tensor


class Scales(NamedTuple):
    scores: float
    keys: Tensor | None = None
    """For an FP8 cache: a float32 scalar on the device, as is the next."""
    values: Tensor | None = None


def decode_attention(
    query_TQD: Tensor,
    cache_PHNC: Tensor,
    batch: Batch,
    gate: AttentionGate,
    scales: Scales,
    out_TQD: Tensor,
    only_local: bool,
) -> None:
    """With `only_local`, the rows of full requests are left alone too."""
    starts = batch.starts_R1.tolist()
    size = cache_PHNC.shape[2]
    for request, length in enumerate(batch.lengths_R.tolist()):
        row = starts[request]
        is_local = bool(gate.is_local_R[request])
        if starts[request + 1] != row + 1 or not length or (only_local and not is_local):
            continue
        seen_S = torch.arange(length, device=cache_PHNC.device)
        if is_local:
            seen_S = seen_S[(seen_S < gate.sinks) | (seen_S >= length - gate.window)]
            if gate.recalled_RM is not None:
                seen_S = torch.cat([seen_S, gate.recalled_RM[request, 1 : 1 + int(gate.recalled_RM[request, 0])]])
        kv_SHC = cache_PHNC[batch.blocks_RB[request, seen_S // size].long(), :, seen_S % size].double()
        key_SQD, value_SQD = kv_SHC.repeat_interleave(query_TQD.shape[1] // kv_SHC.shape[1], 1).chunk(2, -1)
        if scales.keys is not None and scales.values is not None:
            key_SQD = key_SQD * scales.keys
            value_SQD = value_SQD * scales.values
        scores_QS = torch.einsum("qd,sqd->qs", query_TQD[row].double(), key_SQD) * scales.scores
        out_TQD[row] = torch.einsum("qs,sqd->qd", scores_QS.softmax(-1), value_SQD)
