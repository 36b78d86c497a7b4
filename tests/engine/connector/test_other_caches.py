"""Images, a draft with weights of its own, a codec, a full cache and the keys of a release, each on a real engine."""

import random

import pytest
from pooled_engines import pooled_engine
from tiny_models import SMALL

from memplane.benchmarks.models.drafts import save_eagle
from memplane.benchmarks.models.families import save_family
from memplane.engine.download import model_folder
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.standalone import StandaloneShard

pytestmark = pytest.mark.slow
rng = random.Random(0)


def new_tokens(count):
    return [rng.randrange(100, 49000) for _ in range(count)]


@pytest.fixture
def shard(cpu_environment, tmp_path):
    with StandaloneShard(PoolConfig(dram="256MiB"), tmp_path) as shard:
        yield shard


def test_an_image_is_reused_and_another_in_its_place_is_not(shard, tmp_path):
    from PIL import Image

    def prompt(seed, size):
        image = Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))
        text = "Look. " * 40 + "<|vision_start|><|image_pad|><|vision_end|>" + " What is it?" * 30
        return {"prompt": text, "multi_modal_data": {"image": image}}

    with pooled_engine(save_family("qwen-vl", tmp_path / "model"), shard) as engine:
        first = engine.ask(prompt(1, (384, 256)))
        # The others have as many tokens: the same shape, and one turned on its side, which moves every position.
        for seed, size, is_known in [(1, (384, 256), True), (2, (384, 256), False), (1, (256, 384), False)]:
            answer = engine.ask(prompt(seed, size))
            assert answer.equals(engine.ask(prompt(seed, size), cold=True))
            assert answer.equals(first) == is_known
            assert answer.num_reused >= 192 if is_known else answer.num_reused == 64


def test_a_drafts_keys_cover_its_weights_and_the_token_after_each_chunk(shard, tmp_path):
    from safetensors.torch import load_file, save_file

    model = save_family("llama", tmp_path / "model")
    head = save_eagle(model, tmp_path / "head")
    drafts = {"method": "eagle", "model": str(head), "num_speculative_tokens": 2}
    prompt = new_tokens(140)
    with pooled_engine(model, shard, speculative_config=drafts) as engine:
        expected, answer = engine.ask(prompt), engine.ask(prompt)
        assert (answer.num_reused, answer.equals(expected)) == (128, True)
        assert engine.ask(prompt[:129] + new_tokens(9)).num_reused == 128
        assert engine.ask(prompt[:128] + new_tokens(9)).num_reused == 64
    weights = load_file(head / "model.safetensors")
    save_file(weights | {"fc.weight": -weights["fc.weight"]}, head / "model.safetensors", {"format": "pt"})
    with pooled_engine(model, shard, speculative_config=drafts) as engine:
        assert engine.ask(prompt).num_reused == 0


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_a_separate_drafts_kv_is_pooled_with_the_models(shard, tmp_path, family):
    draft = save_family("llama", tmp_path / "draft", num_hidden_layers=1, num_key_value_heads=2)
    drafts = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 2}
    prompt = new_tokens(600)
    with pooled_engine(save_family(family, tmp_path / "model"), shard, speculative_config=drafts) as engine:
        expected, answer = engine.ask(prompt, 30), engine.ask(prompt, 30)
        assert answer.num_reused >= 512
        assert answer.equals(expected)


def test_a_hybrid_stays_exact_under_a_codec_and_when_its_cache_is_so_full_that_it_preempts(shard, tmp_path):
    model = save_family("qwen3.5", tmp_path / "model", head_dim=512)
    options = {"block_size": 96, "max_model_len": 512, "num_gpu_blocks_override": 22}
    prompts = [new_tokens(length) for length in (70, 130, 150, 200)]
    with pooled_engine(model, shard, "int8", disable_log_stats=False, **options) as engine:
        cold = [engine.ask(prompt, 200, cold=True) for prompt in prompts]
        for _ in range(2):
            assert all(map(lambda answer, expected: answer.equals(expected), engine.ask_all(prompts, 200), cold))
        assert next(each.value for each in engine.llm.get_metrics() if each.name == "vllm:num_preemptions")
        engine.ask(prompts[3], 1)
        answer = engine.ask(prompts[3], 200)
        assert (answer.num_reused, answer.equals(cold[3])) == (192, True)


def test_a_dense_model_has_the_keys_that_version_0_1_0_wrote_to_disks(shard):
    released = bytes.fromhex(
        "76806950692291290c025ea8fbb7a583"
    )  # Of this prompt's second chunk. Another vLLM changes it.
    with pooled_engine(model_folder(SMALL), shard) as engine:
        engine.ask(list(range(500, 565)))
        engine.forget()
        assert shard.server.held([released]) == {"dram": 1}
