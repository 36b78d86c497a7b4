"""Tiny models with random weights, each on a real engine, checked against Transformers."""

import base64
import io

import pytest
import torch

from memplane.benchmarks.models.families import FAMILIES, save_family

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
QWEN_NEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
GRANITE_4 = {"layer_types": ["linear_attention", "full_attention"], "mamba_n_heads": 8, "mamba_d_state": 16}
NUM_NEW = 70  # Enough to decode across the edge of a block.


@pytest.mark.parametrize(
    ("model_type", "settings", "engine_options"),
    [
        pytest.param("gemma2", GEMMA, {}, id="sliding window and soft cap"),
        pytest.param("granitemoe", {"num_local_experts": 4, "num_experts_per_tok": 2}, {}, id="mixture of experts"),
        pytest.param("qwen2", {}, {"tensor_parallel_size": 2}, id="two ranks", marks=pytest.mark.soak),
        pytest.param("qwen3_next", QWEN_NEXT, {"enable_prefix_caching": False}, id="delta net without prefix caching"),
        pytest.param("granitemoehybrid", GRANITE_4, {"block_size": 16}, id="mamba with experts"),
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


def load_reference(folder, family):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    model_class = AutoModelForImageTextToText if FAMILIES[family].takes_images else AutoModelForCausalLM
    return model_class.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)


def greedy():
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=NUM_NEW, ignore_eos=True, logprobs=0)


def assert_same_logprobs(result, reference, tolerance=5e-4, **image):
    reply = result.outputs[0]
    tokens = torch.tensor([[*result.prompt_token_ids, *reply.token_ids[:-1]]])
    if image:
        image["mm_token_type_ids"] = (tokens == reference.config.image_token_id).int()
    expected = reference(tokens, logits_to_keep=NUM_NEW, **image).logits[0, -NUM_NEW:].log_softmax(-1)
    reported = [row[token].logprob for token, row in zip(reply.token_ids, reply.logprobs, strict=True)]
    assert reported == pytest.approx(expected[range(NUM_NEW), reply.token_ids].tolist(), abs=tolerance)
    assert reported == pytest.approx(expected.amax(-1).tolist(), abs=tolerance)


SMALL_STEPS = {"max_model_len": 1024, "max_num_batched_tokens": 100, "max_num_seqs": 4}


@pytest.mark.parametrize(
    ("family", "options", "num_cached"),
    [
        *(pytest.param(name, {}, 320, id=name) for name in ("gemma", "gpt-oss", "llama-4")),
        pytest.param("llama", {}, 320, id="llama", marks=pytest.mark.soak),
        pytest.param("qwen3.5", {"tensor_parallel_size": 2}, 320, id="qwen3.5 on two ranks"),
        # The first stage has no attention layer.
        pytest.param(
            "nemotron-h", {"pipeline_parallel_size": 2, "block_size": 128}, 256, id="nemotron-h on two stages"
        ),
        pytest.param("qwen3.5", {"dtype": "bfloat16"}, 320, id="qwen3.5 in bfloat16"),
    ],
)
def test_a_family_equals_transformers_in_a_batch_and_after_a_hit(family, options, num_cached, start_engine, tmp_path):
    torch.manual_seed(0)
    long, short, tail = (torch.randint(20, 49152, (size,)).tolist() for size in (330, 45, 30))

    with start_engine(save_family(family, tmp_path), **SMALL_STEPS, **options) as llm:
        results = llm.generate([long, short], greedy(), use_tqdm=False)
        results += llm.generate([long[:325] + tail], greedy(), use_tqdm=False)

    assert [result.num_cached_tokens for result in results] == [0, 0, num_cached]
    reference = load_reference(tmp_path, family)
    for result in results:
        # Rounding to bfloat16 moves these by about 0.1, and a wrong state by more than 1.
        assert_same_logprobs(result, reference, tolerance=0.3 if "dtype" in options else 5e-4)


def test_an_image_model_equals_transformers_from_a_prompt_and_from_a_chat(start_engine, tmp_path):
    from PIL import Image
    from transformers import AutoProcessor

    torch.manual_seed(0)
    # 120 tokens, so that a step ends inside the image.
    first, second = map(Image.fromarray, torch.randint(256, (2, 320, 384, 3), dtype=torch.uint8).numpy())
    second.save(png := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    prompt = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>What is this?<|im_end|>\n"
    prompt += "<|im_start|>assistant\n"

    with start_engine(save_family("qwen-vl", tmp_path), **SMALL_STEPS) as llm:
        results = llm.generate({"prompt": prompt, "multi_modal_data": {"image": first}}, greedy(), use_tqdm=False)
        results += llm.chat([{"role": "user", "content": parts}], greedy(), use_tqdm=False)

    assert results[0].outputs[0].token_ids != results[1].outputs[0].token_ids
    processor, reference = AutoProcessor.from_pretrained(tmp_path), load_reference(tmp_path, "qwen-vl")
    for result, image in zip(results, (first, second), strict=True):
        inputs = processor(text=prompt, images=image, return_tensors="pt")
        assert result.prompt_token_ids == inputs.input_ids[0].tolist()
        assert_same_logprobs(result, reference, pixel_values=inputs.pixel_values, image_grid_thw=inputs.image_grid_thw)


def test_another_kind_of_recurrent_layer_is_refused_by_name(start_engine, tmp_path, capfd):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model("lfm2", **SIZES, layer_types=["conv", "full_attention"], conv_dim=64, block_dim=64)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="initialization failed"), start_engine(tmp_path, skip_tokenizer_init=True):
        pass
    assert "the CPU platform does not support ShortConv layers" in "".join(capfd.readouterr())
