"""The recurrences of gated delta net and Mamba 2 layers, for one sequence on a CPU.

Each head keeps a matrix. At each token it decays, takes in `value` under `key`, and is read with `query`:

    state = exp(log_decay) * state
    state = state + outer(value, key)                         Mamba 2
    state = state + outer(beta * (value - state @ key), key)  gated delta net
    output = state @ query

Shapes: T = tokens, H = heads, K = key size, V = value size. No function changes its arguments.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# The work within a chunk grows with the square of this, and the number of calls into torch falls with it.
_CHUNK_TOKENS = 64


class Updates(NamedTuple):
    query_THK: Tensor
    key_THK: Tensor
    value_THV: Tensor
    log_decay_TH: Tensor
    beta_TH: Tensor | None = None  # None for Mamba 2.

    def part(self, start: int, end: int) -> "Updates":
        query, key, value, log_decay, beta = self
        span = slice(start, end)
        return Updates(query[span], key[span], value[span], log_decay[span], None if beta is None else beta[span])


def recur_reference(updates: Updates, state_HVK: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs as [T, H, V], and the state after the last token."""
    outputs = []
    for t, (query_HK, key_HK, value_HV) in enumerate(zip(*updates[:3], strict=True)):
        state_HVK = state_HVK * updates.log_decay_TH[t, :, None, None].exp()
        if updates.beta_TH is not None:
            value_HV = updates.beta_TH[t, :, None] * (value_HV - (state_HVK @ key_HK[..., None])[..., 0])
        state_HVK = torch.addcmul(state_HVK, value_HV[..., None], key_HK[:, None])
        outputs.append((state_HVK @ query_HK[..., None])[..., 0])
    return torch.stack(outputs), state_HVK


def recur(updates: Updates, state_HVK: Tensor) -> tuple[Tensor, Tensor]:
    """Return what the reference does, from a few matrix products for each chunk of tokens."""
    num_tokens = len(updates.query_THK)
    if num_tokens == 1:
        return recur_reference(updates, state_HVK)
    outputs = []
    for start in range(0, num_tokens, _CHUNK_TOKENS):
        output_THV, state_HVK = _recur_chunk(updates.part(start, start + _CHUNK_TOKENS), state_HVK)
        outputs.append(output_THV)
    return torch.cat(outputs), state_HVK


def _recur_chunk(updates: Updates, state_HVK: Tensor) -> tuple[Tensor, Tensor]:
    query_HTK, key_HTK, value_HTV = (part.transpose(0, 1) for part in updates[:3])
    # Differences of these sums are small beside the sums, so float32 would round them away.
    log_kept_HT1 = updates.log_decay_TH.T.double().cumsum(1)[..., None]
    # What is left at token i of the first state, and of what token j wrote.
    kept_HT1 = log_kept_HT1.to(state_HVK.dtype).exp()
    kept_HTT = (log_kept_HT1 - log_kept_HT1.mT).to(state_HVK.dtype).tril().exp().tril()

    if updates.beta_TH is not None:
        # What a token writes depends on what the earlier ones wrote: a triangular system.
        beta_HT1 = updates.beta_TH.T[..., None]
        overlap_HTT = beta_HT1 * kept_HTT * (key_HTK @ key_HTK.mT)
        missing_HTV = beta_HT1 * (value_HTV - kept_HT1 * (key_HTK @ state_HVK.mT))
        value_HTV = torch.linalg.solve_triangular(overlap_HTT, missing_HTV, upper=False, unitriangular=True)

    output_HTV = kept_HT1 * (query_HTK @ state_HVK.mT) + (kept_HTT * (query_HTK @ key_HTK.mT)) @ value_HTV
    state_HVK = kept_HT1[:, -1:] * state_HVK + (value_HTV.mT * kept_HTT[:, -1:]) @ key_HTK
    return output_HTV.transpose(0, 1), state_HVK
