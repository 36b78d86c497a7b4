"""A family is of use only if a mistake in its cache shows in its tokens."""

import pytest
import torch

from memplane.benchmarks.models.families import save_family

pytestmark = pytest.mark.slow


def load(folder, **settings):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **settings).requires_grad_(False)


def random_tokens(count, seed):
    return torch.randint(49152, (1, count), generator=torch.Generator().manual_seed(seed))


def num_changed(model, other):
    tokens = random_tokens(300, seed=0)
    expected, found = (each(tokens, logits_to_keep=20).logits.argmax(-1) for each in (model, other))
    return (expected != found).sum()


@pytest.mark.parametrize("family", ["qwen3.5", "nemotron-h"])
@pytest.mark.parametrize("layer", [0, 1])
def test_another_prompts_state_in_one_layer_changes_tokens_60_later(family, layer, cpu_environment, tmp_path):
    model = load(save_family(family, tmp_path))
    right, spoilt, other = (model(random_tokens(200, seed), logits_to_keep=1).past_key_values for seed in (0, 0, 1))
    spoilt.layers[layer].recurrent_states = other.layers[layer].recurrent_states
    expected, found = (
        model(random_tokens(80, seed=2), past_key_values=cache, logits_to_keep=20).logits.argmax(-1)
        for cache in (right, spoilt)
    )
    assert (expected != found).sum() >= 5


@pytest.mark.parametrize(
    ("family", "setting"),
    [("gemma", "sliding_window"), ("gpt-oss", "sliding_window"), ("llama-4", "attention_chunk_size")],
)
def test_a_window_that_is_one_block_short_changes_tokens(family, setting, cpu_environment, tmp_path):
    save_family(family, tmp_path)
    assert num_changed(load(tmp_path), load(tmp_path, **{setting: 96})) >= 5


def test_missing_sinks_change_tokens(cpu_environment, tmp_path):
    without = load(save_family("gpt-oss", tmp_path))
    for layer in without.model.layers:
        layer.self_attn.sinks.fill_(-100)
    assert num_changed(load(tmp_path), without) >= 5
