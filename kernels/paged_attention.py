"""Causal attention on a CPU, over a paged KV cache with any strides.

Shapes: P = blocks in the cache, H = KV heads, N = tokens in a block, D = head size, C = 2 * D (K, then V),
Q = query heads, G = Q / H, T = new tokens, S = tokens attended to, B = blocks of one sequence.
The T new tokens are the last of the sequence, and their KV is in the cache already.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_flash = torch._scaled_dot_product_flash_attention_for_cpu

# Soft caps and sliding windows need explicit scores. Taking this many queries at a time bounds their memory.
_QUERY_TILE = 256


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int | None = None  # A token sees this many tokens, itself included.
    soft_cap: float | None = None
    sink_scores_Q: Tensor | None = None  # Each head's learnt sink: one more score in its softmax, with no value.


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
    if scoring.sink_scores_Q is not None:
        scores_QTS = torch.cat((scores_QTS, scoring.sink_scores_Q[:, None, None].expand(-1, num_new, 1)), dim=-1)
    return torch.einsum("qts,sqd->tqd", scores_QTS.softmax(-1)[..., :seq_len], value_SQD).to(query_TQD.dtype)


def paged_attention(query_TQD: Tensor, cache_PHNC: Tensor, blocks_B: Tensor, seq_len: int, scoring: Scoring) -> Tensor:
    """Attend for one sequence. Tokens outside every window are not used, so their blocks may hold anything."""
    window = scoring.window or seq_len
    num_past = seq_len - len(query_TQD)
    first = max(0, num_past + 1 - window)
    kv_HSC = _gather(cache_PHNC, blocks_B, first, seq_len)
    if not scoring.soft_cap and seq_len - first <= window:
        return _attend_causally(query_TQD, kv_HSC, scoring.scale, scoring.sink_scores_Q)

    results = []
    start = num_past - first
    for tile_TQD in query_TQD.split(_QUERY_TILE):
        end = start + len(tile_TQD)
        results.append(_attend_by_scores(tile_TQD, kv_HSC[:, max(0, start + 1 - window) : end], scoring))
        start = end
    return torch.cat(results)


def paged_latent_attention(
    query_TQC: Tensor, cache_PNC: Tensor, blocks_B: Tensor, seq_len: int, scale: float
) -> Tensor:
    """Attend for one sequence, over one head whose keys are also its values."""
    latent_1SC = _gather(cache_PNC[:, None], blocks_B, 0, seq_len)
    return _attend_causally(query_TQC, torch.cat((latent_1SC, latent_1SC), -1), scale)


def _gather(cache_PHNC: Tensor, blocks_B: Tensor, first: int, end: int) -> Tensor:
    """Copy tokens `first:end` of a sequence out of the cache, as [H, S, C].

    Attending to each block where it lies measured slower than this copy and one call over all of them.
    """
    _, num_heads, block_size, content = cache_PHNC.shape
    blocks_B = blocks_B[first // block_size : -(-end // block_size)]
    kv_HBNC = cache_PHNC.new_empty(num_heads, len(blocks_B), block_size, content)
    torch.index_select(cache_PHNC, 0, blocks_B, out=kv_HBNC.transpose(0, 1))
    return kv_HBNC.flatten(1, 2).narrow(1, first % block_size, end - first)


def _attend_causally(query_TQD: Tensor, kv_HSC: Tensor, scale: float, sink_scores_Q: Tensor | None = None) -> Tensor:
    """Attend to the past with no mask and to the new tokens causally, and weigh the two by their softmax sums."""
    if len(query_TQD) == 1:
        return _drain(*_attend_to_all(query_TQD, kv_HSC, scale), sink_scores_Q)
    num_past = kv_HSC.shape[1] - len(query_TQD)
    key_1HTD, value_1HTD = kv_HSC[None, :, num_past:].chunk(2, dim=-1)
    new_1QTD, new_lse_1QT = _flash(query_TQD.transpose(0, 1)[None], key_1HTD, value_1HTD, is_causal=True, scale=scale)
    new_TQD = new_1QTD[0].transpose(0, 1)
    if num_past == 0:
        return _drain(new_TQD, new_lse_1QT, sink_scores_Q)
    past_TQD, past_lse = _attend_to_all(query_TQD, kv_HSC[:, :num_past], scale)
    past_lse_1QT = past_lse.reshape_as(new_lse_1QT)
    past_share_QT = torch.sigmoid(past_lse_1QT - new_lse_1QT)[0]
    both_TQD = torch.lerp(new_TQD.float(), past_TQD.float(), past_share_QT.T[..., None])
    return _drain(both_TQD, torch.logaddexp(past_lse_1QT, new_lse_1QT), sink_scores_Q).to(query_TQD.dtype)


def _drain(out_TQD: Tensor, lse: Tensor, sink_scores_Q: Tensor | None) -> Tensor:
    """Take the sinks' share out of attention that ignored them. `lse` is the log of its softmax sums, as [Q, T]."""
    if sink_scores_Q is None:
        return out_TQD
    share_TQ = torch.sigmoid(lse.reshape(len(sink_scores_Q), -1).T - sink_scores_Q)
    return (out_TQD * share_TQ[..., None]).to(out_TQD.dtype)


def _attend_to_all(query_TQD: Tensor, kv_HSC: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return unmasked attention as [T, Q, D], and the log of its softmax sums, which reshapes to [Q, T]."""
    key_1HSD, value_1HSD = kv_HSC[None].chunk(2, dim=-1)
    out, lse = _flash(_fold(query_TQD, len(kv_HSC))[None], key_1HSD, value_1HSD, scale=scale)
    return _unfold(out, len(query_TQD)), lse


def _attend_by_scores(query_TQD: Tensor, kv_HSC: Tensor, scoring: Scoring) -> Tensor:
    num_heads, num_tokens, _ = kv_HSC.shape
    key_HSD, value_HSD = kv_HSC.float().chunk(2, dim=-1)
    scores = (_fold(query_TQD, num_heads).float() * scoring.scale) @ key_HSD.mT
    if scoring.soft_cap:
        scores.div_(scoring.soft_cap).tanh_().mul_(scoring.soft_cap)
    age_TS = torch.arange(num_tokens - len(query_TQD), num_tokens)[:, None] - torch.arange(num_tokens)
    scores.view(-1, *age_TS.shape).masked_fill_((age_TS < 0) | (age_TS >= (scoring.window or num_tokens)), -torch.inf)
    out_TQD = _unfold(scores.softmax(-1) @ value_HSD, len(query_TQD))
    if scoring.sink_scores_Q is not None:
        out_TQD = _drain(out_TQD, scores.logsumexp(-1), scoring.sink_scores_Q)
    return out_TQD.to(query_TQD.dtype)


def _fold(query_TQD: Tensor, num_kv_heads: int) -> Tensor:
    """Return [H, G * T, D]: the heads that share a KV head become more queries, so that each key is read once."""
    return query_TQD.transpose(0, 1).reshape(num_kv_heads, -1, query_TQD.shape[2])


def _unfold(folded: Tensor, num_new: int) -> Tensor:
    return folded.reshape(-1, num_new, folded.shape[-1]).transpose(0, 1)
