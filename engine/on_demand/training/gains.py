"""What full attention gains over local attention, at every position of a text, in two passes of a frozen model.

The first pass is ordinary. In the second, each token sees the first pass's KV of the sinks and of its window, and its
own new KV. So all positions run at once, and each is what a local step would give after a history of full ones.

Shapes: S tokens, E the model's hidden size, N = S - 1 - sinks - window positions at which the two can differ.
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, DynamicCache

from memplane.engine.on_demand.head import SINKS

_TILE_TOKENS = 256


class Examples(NamedTuple):
    previous_NE: Tensor
    tokens_N: Tensor
    local_NE: Tensor
    gains_N: Tensor
    """The next token's negative log-likelihood after the local pass, less that after the full one."""


def load_model(folder: Path, device: str) -> Any:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")
    return model.to(device).eval().requires_grad_(False)


@torch.no_grad()
def measure_gains(model: Any, tokens: list[int], window: int) -> Examples:
    tokens_S = torch.tensor(tokens, device=model.device)
    full = model.base_model(tokens_S[None, :-1], use_cache=True)
    full_SE, tiles = full.last_hidden_state[0], []
    for positions in torch.arange(SINKS + window, len(full_SE), device=model.device).split(_TILE_TOKENS):
        local = _local_pass(model, full.past_key_values, tokens_S, positions, window)
        local_loss, full_loss = (_loss(model, each, tokens_S[positions + 1]) for each in (local, full_SE[positions]))
        tiles.append((full_SE[positions - 1].bfloat16(), tokens_S[positions], local.bfloat16(), local_loss - full_loss))
    return Examples(*(torch.cat(column).cpu() for column in zip(*tiles, strict=True)))


def _local_pass(model: Any, history: Any, tokens_S: Tensor, positions: Tensor, window: int) -> Tensor:
    seen = torch.arange(int(positions[-1]), device=model.device)
    seen = seen[(seen < SINKS) | (seen > positions[0] - window)]
    cache = DynamicCache()
    for index, layer in enumerate(history.layers):
        cache.update(layer.keys[:, :, seen], layer.values[:, :, seen], index)
    ages = positions[:, None] - seen
    mask = torch.cat([(seen < SINKS) | ((ages > 0) & (ages < window)), positions[:, None] == positions], 1)
    inputs = {"attention_mask": mask[None, None], "position_ids": positions[None], "past_key_values": cache}
    return model.base_model(tokens_S[None, positions], **inputs).last_hidden_state[0]


def _loss(model: Any, hidden: Tensor, following: Tensor) -> Tensor:
    config = model.config  # Granite and Cohere scale their logits outside the output layer.
    scale = getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
    return cross_entropy(model.get_output_embeddings()(hidden).float().mul_(scale), following, reduction="none")
