"""What full attention gains over local attention, at every position of a text, in two passes of a frozen model.

The first pass is ordinary. In the second, each token sees the first pass's KV of the sinks, of its window and of
what it recalls, and its own new KV. So all positions run at once, and each is what a local step would give after a
history of full ones.

Shapes: S tokens, E the model's hidden size, V its vocabulary, N the positions where the two passes differ,
C features of n-gram matches.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers import AutoModelForCausalLM, DynamicCache

from memplane.engine.on_demand.head import SINKS
from memplane.engine.on_demand.ngram_matches import find_matches

_TILE_TOKENS = 256


class Examples(NamedTuple):
    previous_NE: Tensor
    tokens_N: Tensor
    matches_NC: Tensor
    gains_N: Tensor
    """The next token's negative log-likelihood after the local pass, less that after the full one."""
    expected_gains_N: Tensor
    """The same, averaged over all next tokens as the full pass weighs them: a KL divergence."""
    entropies_N: Tensor
    """Of the local pass's prediction."""


def load_model(folder: Path, device: str, dtype: torch.dtype = torch.float32) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")
    return model.to(device).eval().requires_grad_(False)


@torch.no_grad()
def measure_gains(model: Any, tokens: list[int], window: int) -> Examples:
    tokens_S = torch.tensor(tokens, device=model.device)
    full = model.base_model(tokens_S[None, :-1], use_cache=True)
    full_SE = full.last_hidden_state[0]
    tiles = []
    predict = _predictor(model)
    known = np.array(tokens)
    for positions in torch.arange(SINKS + window, len(full_SE), device=model.device).split(_TILE_TOKENS):
        features, recalled = zip(
            *(find_matches(known[: each + 1], window, SINKS) for each in positions.tolist()), strict=True
        )
        local = _local_pass(model, full.past_key_values, tokens_S, positions, _seen(positions, window, recalled))
        labels = compare(predict(local), predict(full_SE[positions]), tokens_S[positions + 1])
        tiles.append((full_SE[positions - 1].bfloat16(), tokens_S[positions], torch.tensor(features), *labels))
    return Examples(*(torch.cat(column).cpu() for column in zip(*tiles, strict=True)))


def compare(local_NV: Tensor, full_NV: Tensor, following_N: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    gains_NV = full_NV - local_NV
    expected_N = full_NV.exp().mul_(gains_NV).sum(-1).clamp_min(0)
    return gains_NV.gather(1, following_N[:, None])[:, 0], expected_N, -local_NV.exp().mul_(local_NV).sum(-1)


def _seen(positions: Tensor, window: int, recalled: Sequence[list[int]]) -> Tensor:
    """For each position, which of the earlier ones its local step attends to."""
    earlier = torch.arange(int(positions[-1]))
    ages = positions.cpu()[:, None] - earlier
    seen = (earlier < SINKS) | ((ages > 0) & (ages < window))
    for row, places in zip(seen.numpy(), recalled, strict=True):
        row[places] = True
    return seen.to(positions.device)


def _local_pass(model: Any, history: Any, tokens_S: Tensor, positions: Tensor, seen: Tensor) -> Tensor:
    cache = DynamicCache()
    (used,) = seen.any(0).nonzero(as_tuple=True)
    for index, layer in enumerate(history.layers):
        cache.update(layer.keys[:, :, used], layer.values[:, :, used], index)
    mask = torch.cat([seen[:, used], positions[:, None] == positions], 1)
    inputs = {"attention_mask": mask[None, None], "position_ids": positions[None], "past_key_values": cache}
    return model.base_model(tokens_S[None, positions], **inputs).last_hidden_state[0]


def _predictor(model: Any) -> Callable[[Tensor], Tensor]:
    """From hidden states to log-probabilities, in float32: bfloat16 would round most gains away."""
    config = model.config
    layer = model.get_output_embeddings()
    scale = getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)  # Cohere's, and Granite's.
    weight = layer.weight.float()
    bias = None if layer.bias is None else layer.bias.float()
    return lambda hidden: linear(hidden.float() * scale, weight, bias).log_softmax(-1)
