"""Tiny models with random weights, each on a real engine, checked against Transformers."""

import pytest
import torch

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.3,  # Large enough for attention to be far from uniform.
}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 40, "attn_logit_softcapping": 2.0}


@pytest.mark.parametrize(
    ("model_type", "settings", "engine_options"),
    [
        pytest.param("gemma2", GEMMA, {}, id="sliding window and soft cap"),
        pytest.param("granitemoe", {"num_local_experts": 4, "num_experts_per_tok": 2}, {}, id="mixture of experts"),
        pytest.param("qwen2", {}, {"tensor_parallel_size": 2}, id="two ranks"),
    ],
)
def test_logprobs_equal_those_of_transformers(model_type, settings, engine_options, start_engine, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM
    from vllm import SamplingParams

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    model.save_pretrained(tmp_path)
    prompt = torch.randint(256, (150,)).tolist()

    with start_engine(
        tmp_path, skip_tokenizer_init=True, max_num_batched_tokens=56, max_num_seqs=4, **engine_options
    ) as llm:
        greedy = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=0)
        reply = llm.generate({"prompt_token_ids": prompt}, greedy, use_tqdm=False)[0].outputs[0]

    produced = list(reply.token_ids)
    expected = model(torch.tensor([prompt + produced[:-1]])).logits[0, -20:].log_softmax(-1).max(-1)
    assert produced == expected.indices.tolist()
    reported = [row[token].logprob for token, row in zip(produced, reply.logprobs, strict=True)]
    assert reported == pytest.approx(expected.values.tolist(), abs=5e-4)
