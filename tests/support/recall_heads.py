"""A recall head really trained for a tiny model, and the method in plain Transformers, a request at a time."""

import random

import torch
from transformers import DynamicCache

from memplane.benchmarks.model_files import tokenizer_of
from memplane.engine.on_demand.training.run import Sizes, train

WINDOW = 24
SIZES = Sizes(WINDOW, width=16, tokens=12 * 4 * WINDOW)
TEXT = " ".join(random.Random(0).choices(["red", "fox", "under", "seven", "stones", "sleeps", "and", "wakes"], k=3000))


def train_head(model, out, progress=lambda line: None, text=None):
    """By default on random tokens, as the tests' prompts are, so that its threshold parts their steps too."""
    text = text or tokenizer_of(str(model)).decode(random.Random(0).choices(range(100, 40000), k=3000))
    return train(str(model), text, out, SIZES, 0.5, progress)


def step(model, cache, token, is_local):
    """Adds the token's KV to the cache, and returns its final hidden state."""
    places = torch.arange(cache.get_seq_length() + 1)
    seen = (places < 4) | (places > places[-1] - WINDOW) | (not is_local)
    inputs = {"attention_mask": seen[None, None, None], "position_ids": places[None, -1:], "past_key_values": cache}
    return model.base_model(torch.tensor([[token]]), **inputs).last_hidden_state[0, 0]


@torch.no_grad()
def decode_on_demand(model, head, threshold, prompt, given):
    """Follows the `given` tokens. Returns the log-probabilities before each, and how many steps were local."""
    cache, num_local = DynamicCache(), 0
    states = [model.base_model(torch.tensor([prompt]), past_key_values=cache).last_hidden_state[0, -1]]
    for token in given[:-1]:
        is_far = cache.get_seq_length() + 1 > 4 + WINDOW
        state = step(model, cache, token, is_local=True)
        if is_far and head(states[-1], model.get_input_embeddings().weight[token], state) > threshold:
            cache.crop(-1)
            state = step(model, cache, token, is_local=False)
        else:
            num_local += is_far
        states.append(state)
    return model.lm_head(torch.stack(states)).log_softmax(-1), num_local
