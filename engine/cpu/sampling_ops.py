"""The two steps of sampling that vLLM's CPU model runner expects to find compiled, under `torch.ops._C`.

vLLM fixes the names and the order of arguments. `logits[i]` is for the request in row `rows[i]` of the other tables.
"""

import numpy as np
import torch
from torch import Tensor


def gumbel_sample_cpu(
    logits: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Draw one token for each request. The noise depends on seed and position alone, never on the rest of the batch."""
    tokens = np.empty(len(logits), np.int64)
    for i, (scores, row, position) in enumerate(
        zip(logits.float().numpy(), rows.tolist(), positions.tolist(), strict=True)
    ):
        temperature = temperatures.numpy()[row] if row >= 0 else 0
        if temperature > 0:
            rng = np.random.default_rng([int(seeds[row]) % 2**64, position])
            gumbel = -np.log(rng.standard_exponential(len(scores)) + np.finfo(np.float64).tiny)
            scores = (scores / temperature if apply_temperature else scores) + gumbel
        tokens[i] = scores.argmax()
    return torch.from_numpy(tokens)


def apply_logit_bias_cpu(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed_tokens: Tensor,
    num_biased: Tensor,
    biased_tokens: Tensor,
    biases: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    may_stop_early: Tensor,
    stop_tokens: Tensor,
    any_may_stop_early: bool,
) -> None:
    """Apply allowed_token_ids, logit_bias and min_tokens to `logits`, in place."""
    for scores, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=True):
        if len(allowed := allowed_tokens[row, : num_allowed[row]]):
            kept = scores[allowed]
            scores.fill_(-torch.inf)
            scores[allowed] = kept
        scores[biased_tokens[row, : num_biased[row]]] += biases[row, : num_biased[row]]
        if position + 1 < min_lens[row]:
            stops = stop_tokens[row, : num_stops[row]]
            kept = scores[stops]
            scores[stops] = -torch.inf
            # A grammar that is complete allows nothing but a stop, and it outranks min_tokens.
            if any_may_stop_early and may_stop_early[row] and scores.isneginf().all():
                scores[stops] = kept


OPS = (gumbel_sample_cpu, apply_logit_bias_cpu)
