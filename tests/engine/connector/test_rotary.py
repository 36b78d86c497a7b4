import pytest
import torch

from memplane.kernels import rotate

YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **YARN}


@pytest.mark.parametrize(
    ("is_neox", "parameters", "is_latent"),
    [
        (True, {}, False),
        (False, {}, False),
        (True, {"partial_rotary_factor": 0.25}, False),
        (False, {"partial_rotary_factor": 0.5}, False),
        (True, {"rope_type": "linear", "factor": 4.0}, False),
        (True, LLAMA3, False),
        (True, {"rope_type": "yarn", **YARN}, False),
        (False, {"rope_type": "deepseek_yarn", **YARN}, True),
    ],
)
@pytest.mark.parametrize("shift", [-300, 0, 41])
def test_moved_keys_equal_those_that_vllm_makes_at_the_new_position(
    cpu_environment, is_neox, parameters, is_latent, shift
):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import rotary_embedding

    from memplane.engine.connector.rotary import rotary_of

    with set_current_vllm_config(VllmConfig()):
        rope = rotary_embedding.get_rope(32, 1024, is_neox, {"rope_theta": 10000.0, **parameters}, torch.float32)
    rotary_embedding._ROPE_DICT.clear()
    keys, others, slots = torch.randn(20, 1, 32), torch.randn(20, 1, 32), torch.arange(20)

    def cache_at(position):
        rotated = rope.forward_native(slots + position, keys.clone(), keys.clone())[1]
        return (
            torch.cat([others, rotated] if is_latent else [rotated, others], -1)
            .view(4, 5, 1, 1, 64)
            .permute(0, 2, 3, 1, 4)
        )

    moved, rotation = torch.zeros(4, 1, 1, 5, 64), rotary_of(rope, 64, is_latent=is_latent).rotation(shift, "cpu")
    rotate.move_tokens(cache_at(400), slots, moved, slots, rotation)
    torch.testing.assert_close(moved, cache_at(400 + shift), atol=2e-4, rtol=0)


def test_moved_keys_equal_those_of_transformers_in_every_layer_of_every_listed_architecture(cpu_environment):
    from transformers import AutoConfig, AutoModel

    from memplane.engine.connector.rotary import HALF_SPLIT_TYPES, transformers_rotary

    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 5, "pad_token_id": 0}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.1}
    sizes |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "max_position_embeddings": 1024}
    scaled = [
        ("llama", {"rope_parameters": {"rope_theta": 1e4, **more}}) for more in (LLAMA3, {"rope_type": "yarn", **YARN})
    ]
    for kind, settings in [*((kind, {}) for kind in HALF_SPLIT_TYPES), *scaled]:
        torch.manual_seed(0)
        model, slots = AutoModel.from_config(AutoConfig.for_model(kind, **sizes, **settings)).eval(), torch.arange(6)
        with torch.inference_mode():
            outputs = [model(slots[None] + 5, position_ids=slots[None] + first, use_cache=True) for first in (300, 9)]
        old, new = (
            torch.stack([torch.cat([layer.keys, layer.values], -1) for layer in each.past_key_values.layers], 1)
            for each in outputs
        )
        rotate.move_tokens(
            old, slots, moved := torch.zeros(old.shape), slots, transformers_rotary(model.config).rotation(-291, "cpu")
        )
        assert torch.allclose(moved, new, atol=1e-3) and not torch.allclose(old, new, atol=0.1), kind
