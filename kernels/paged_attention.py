"""Causal attention on a CPU, over a paged KV cache with any strides.

Shapes: P = blocks in the cache, H = KV heads, N = tokens in a block, D = head size, C = 2 * D (K, then V),
Q = query heads, G = Q / H, T = new tokens, S = tokens attended to, B = blocks of one sequence.
The T new tokens are the last of the sequence, and their KV is in the cache already.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_flash = torch._scaled_dot_product_flash_attention_for_cpu

# Windows and soft caps go through explicit scores. Taking this many queries at a time bounds their memory.
_QUERY_TILE = 128


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int | None = None  # A token sees this many tokens, itself included.
    soft_cap: float | None = None


def paged_attention_reference(
    query_TQD: Tensor, cache_PHNC: Tensor, blocks_B: Tensor, seq_len: int, scoring: Scoring
) -> Tensor:
    num_new, num_heads, _ = query_TQD.shape
    kv_SHC = cache_PHNC[blocks_B].transpose(1, 2).flatten(0, 1)[:seq_len].double()
    key_SQD, value_SQD = kv_SHC.repeat_interleave(num_heads // kv_SHC.shape[1], dim=1).chunk(2, dim=-1)
    scores_QTS = torch.einsum("tqd,sqd->qts", query_TQD.double(), key_SQD) * scoring.scale
    if scoring.soft_cap:
        scores_QTS = scoring.soft_cap * torch.tanh(scores_QTS / scoring.soft_cap)
    age_TS = torch.arange(seq_len - num_new, seq_len)[:, None] - torch.arange(seq_len)
    scores_QTS[:, (age_TS < 0) | (age_TS >= (scoring.window or seq_len))] = -torch.inf
    return torch.einsum("qts,sqd->tqd", scores_QTS.softmax(-1), value_SQD).to(query_TQD.dtype)


def paged_attention(query_TQD: Tensor, cache_PHNC: Tensor, blocks_B: Tensor, seq_len: int, scoring: Scoring) -> Tensor:
    """Attend for one sequence. Tokens outside every window are not used, so their blocks may hold anything."""
    num_new = len(query_TQD)
    first = max(0, seq_len - num_new + 1 - scoring.window) if scoring.window else 0
    key_HSD, value_HSD = _gather(cache_PHNC, blocks_B, first, seq_len).chunk(2, dim=-1)
    if scoring.soft_cap or (scoring.window and seq_len - first > scoring.window):
        return _attend_in_tiles(query_TQD, key_HSD, value_HSD, scoring)
    if num_new == 1:
        return _attend_to_all(query_TQD, key_HSD, value_HSD, scoring.scale)[0]

    # A mask over the past would cost as much as the scores. So attend to the past without one and to the new tokens
    # causally, and weigh the two results by their softmax denominators.
    num_past = seq_len - first - num_new
    new_1QTD, new_lse_1QT = _flash(
        query_TQD.transpose(0, 1)[None],
        key_HSD[None, :, num_past:],
        value_HSD[None, :, num_past:],
        is_causal=True,
        scale=scoring.scale,
    )
    new_TQD = new_1QTD[0].transpose(0, 1)
    if num_past == 0:
        return new_TQD
    past_TQD, past_lse_TQ = _attend_to_all(query_TQD, key_HSD[:, :num_past], value_HSD[:, :num_past], scoring.scale)
    past_share_TQ = torch.sigmoid(past_lse_TQ - new_lse_1QT[0].T)
    return torch.lerp(new_TQD.float(), past_TQD.float(), past_share_TQ[..., None]).to(query_TQD.dtype)


def _gather(cache_PHNC: Tensor, blocks_B: Tensor, first: int, end: int) -> Tensor:
    """Copy tokens `first:end` of a sequence out of the cache, as [H, S, C]."""
    block_size = cache_PHNC.shape[2]
    blocks_B = blocks_B[first // block_size : -(-end // block_size)]
    kv_HSC = cache_PHNC.transpose(0, 1)[:, blocks_B].flatten(1, 2)
    return kv_HSC[:, first % block_size :][:, : end - first]


def _attend_to_all(query_TQD: Tensor, key_HSD: Tensor, value_HSD: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return unmasked attention as [T, Q, D], and the log of its softmax denominator as [T, Q]."""
    num_new, num_heads, head_size = query_TQD.shape
    # The G heads that share a KV head go in as more queries, so each key is read once.
    folded = query_TQD.transpose(0, 1).reshape(1, len(key_HSD), -1, head_size)
    out, lse = _flash(folded, key_HSD[None], value_HSD[None], scale=scale)
    return out.reshape(num_heads, num_new, head_size).transpose(0, 1), lse.reshape(num_heads, num_new).T


def _attend_in_tiles(query_TQD: Tensor, key_HSD: Tensor, value_HSD: Tensor, scoring: Scoring) -> Tensor:
    num_heads, num_tokens, head_size = key_HSD.shape
    window = scoring.window or num_tokens
    key_HSD, value_HSD = key_HSD.float(), value_HSD.float()
    results, start = [], num_tokens - len(query_TQD)
    for tile_TQD in query_TQD.split(_QUERY_TILE):
        first, end = max(0, start + 1 - window), start + len(tile_TQD)
        folded = tile_TQD.transpose(0, 1).reshape(num_heads, -1, head_size).float() * scoring.scale
        scores = folded @ key_HSD[:, first:end].mT
        if scoring.soft_cap:
            scores.div_(scoring.soft_cap).tanh_().mul_(scoring.soft_cap)
        age_TS = torch.arange(start, end)[:, None] - torch.arange(first, end)
        scores.view(-1, *age_TS.shape).masked_fill_((age_TS < 0) | (age_TS >= window), -torch.inf)
        out = scores.softmax(-1) @ value_HSD[:, first:end]
        results.append(out.view(-1, len(tile_TQD), head_size).transpose(0, 1))
        start = end
    return torch.cat(results).to(query_TQD.dtype)
