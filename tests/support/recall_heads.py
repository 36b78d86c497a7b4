"""A recall head really trained for a tiny model, and the method in plain Transformers, a request at a time."""

import json
import random

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import DynamicCache

from memplane.benchmarks.model_files import tokenizer_of
from memplane.engine.on_demand.head import load_head
from memplane.engine.on_demand.ngram_matches import find_matches
from memplane.engine.on_demand.training.run import Sizes, train

WINDOW = 24
SIZES = Sizes(WINDOW, width=16, tokens=12 * 4 * WINDOW)
TEXT = " ".join(random.Random(0).choices(["red", "fox", "under", "seven", "stones", "sleeps", "and", "wakes"], k=3000))


def train_head(model, out, progress=lambda line: None, text=None):
    """By default on random tokens, as the tests' prompts are, so that its threshold parts their steps too."""
    text = text or tokenizer_of(str(model)).decode(random.Random(0).choices(range(100, 40000), k=3000))
    return train(str(model), text, out, SIZES, 0.5, progress)


def save_first_format(trained, out):
    """Random weights, under the names and the metadata that version 0.1.0 wrote."""
    metadata, generator = load_head(trained)[1], torch.Generator().manual_seed(0)
    size, width = metadata.hidden_size, metadata.width
    linear = {"reduce": (width, 9 * width), "combine": (width, 4 * width), "output": (1, width)}
    linear |= {f"inputs.{n}.1": (width, size) for n in range(3)}
    linear |= {f"blocks.{n}.up": (4 * width, width) for n in range(2)}
    linear |= {f"blocks.{n}.down": (width, 2 * width) for n in range(2)}
    norms = {f"inputs.{n}.0": size for n in range(3)} | {f"blocks.{n}": width for n in ("0.norm", "1.norm", "2")}
    tensors = {f"{name}.weight": torch.randn(shape, generator=generator) / 4 for name, shape in linear.items()}
    tensors |= {f"{name}.bias": torch.zeros(shape[0]) for name, shape in linear.items()}
    tensors |= {f"{name}.weight": torch.ones(count) for name, count in norms.items()}
    written = metadata.model_dump() | {"version": 1, "threshold": 0.0}
    save_file(tensors, out, {"memplane.recall_head": json.dumps(written)})
    return out


def step(model, cache, token, is_local, recalled=()):
    """Adds the token's KV to the cache, and returns its final hidden state."""
    places = torch.arange(cache.get_seq_length() + 1)
    seen = (places < 4) | (places > places[-1] - WINDOW) | (not is_local)
    seen[list(recalled)] = True
    inputs = {"attention_mask": seen[None, None, None], "position_ids": places[None, -1:], "past_key_values": cache}
    return model.base_model(torch.tensor([[token]]), **inputs).last_hidden_state[0, 0]


@torch.no_grad()
def decode_on_demand(model, head, threshold, prompt, given):
    """Follows the `given` tokens. Returns the log-probabilities before each, and how many steps were local."""
    cache, num_local = DynamicCache(), 0
    decides_late = isinstance(head.inputs[2][0], torch.nn.RMSNorm)
    states = [model.base_model(torch.tensor([prompt]), past_key_values=cache).last_hidden_state[0, -1]]
    for count, token in enumerate(given[:-1], 1):
        is_far = cache.get_seq_length() + 1 > 4 + WINDOW
        matches = find_matches(np.array(prompt + given[:count]), WINDOW, 4)
        state = step(model, cache, token, is_local=True, recalled=() if decides_late else matches.recalled)
        clue = state if decides_late else torch.tensor(matches.features)
        if is_far and head(states[-1], model.get_input_embeddings().weight[token], clue) > threshold:
            cache.crop(-1)
            state = step(model, cache, token, is_local=False)
        else:
            num_local += is_far
        states.append(state)
    return model.lm_head(torch.stack(states)).log_softmax(-1), num_local
