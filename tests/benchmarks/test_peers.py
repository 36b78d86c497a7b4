import random

import httpx
import pytest
from tiny_models import BLOCK_BYTES

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.peers.ratios import ratios
from memplane.benchmarks.peers.rounds import in_round
from memplane.benchmarks.peers.setups import Setups, offloading_config
from memplane.benchmarks.peers.traffic import Row
from memplane.benchmarks.plain_vllm import plain_vllm
from memplane.benchmarks.replay.from_text import Opening
from memplane.benchmarks.replay.sender import Outcome
from memplane.benchmarks.replay.workload import Session, Step
from memplane.engine.config import ModelConfig


def row(*rounds_s, hit_s=None):
    """Each round is one request, which takes that long."""
    timed = [[Outcome("session", 0, sent_s=0, first_token_s=each, total_s=each)] for each in rounds_s]
    return Row(timed_rounds=timed, hit_figures={"hit_ttft_s": hit_s} if hit_s else {})


def test_a_ratio_is_against_the_best_peer_over_the_rounds_that_both_ran():
    rows = {
        "memplane": row(1, 3, hit_s=1),
        "two_nodes": row(4, 4),
        "lmcache": row(6, 6, hit_s=4),
        "lmcache_default": row(hit_s=2),
        "round_robin": row(20),
        "affinity": row(10),
    }
    assert ratios(rows) == pytest.approx(
        {
            "throughput_over_lmcache": 3,
            "throughput_over_best_vllm": 10,
            "two_nodes_over_one": 0.5,
            "ttft_over_lmcache": 0.5,
            "ttft_over_lmcache_default": 0.5,
            "replay_ttft_over_lmcache": 1 / 3,
            "ttft_over_best_vllm": 0.1,
        }
    )
    assert ratios({"lmcache": rows["lmcache"]}) == {}


def test_rounds_share_the_lead_in_and_nothing_after_it():
    messages = [{"role": "user", "content": text} for text in "abcd"]
    lead_in, *steps = (Step(end, Opening(messages, end), 0, 0, 1) for end in (2, 3, 4))
    session = Session("session", steps, lead_in=lead_in)

    def prompts(number):
        return [[each["content"] for each in step.prompt.messages()] for step in in_round(session, number).steps]

    assert prompts(1) == [["a", "b", "1 c"], ["a", "b", "1 c", "d"]]
    assert prompts(2)[0] == ["a", "b", "2 c"]
    assert prompts(0) == [["a", "b", "c"], ["a", "b", "c", "d"]]


def test_only_runs_the_named_setups_and_refuses_an_unknown_name(tmp_path):
    setups = Setups(None, tmp_path)
    assert [setup.name for setup in setups.choose("lmcache, memplane")] == ["memplane", "lmcache"]
    with pytest.raises(BenchmarkError, match=r"'offload'.*offloading"):
        setups.choose("memplane,offload")


@pytest.mark.slow
def test_vllms_offloading_connector_gives_hits_with_the_tokens_of_a_recompute(tiny_model, cpu_environment):
    """The engine's cache holds one prompt, so each hit comes from the connector, into blocks that another has used."""
    args = {"dtype": "float32", "max_model_len": 576, "kv_cache_memory_bytes": 20 * BLOCK_BYTES}
    model = ModelConfig(name=str(tiny_model), alias=["tiny"], engine_args=args)
    options = {"kv_transfer_config": offloading_config(100 * BLOCK_BYTES, on_gpu=False)}
    prompts = [random.Random(seed).choices(range(100, 40_000), k=16 * 32 + 5) for seed in range(3)]

    def complete(url, prompt):
        body = {"prompt": prompt, "max_tokens": 16, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        reply = httpx.post(f"{url}/v1/completions", json=body, timeout=60, trust_env=False).raise_for_status().json()
        return reply["choices"][0]["token_ids"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with plain_vllm(model, 1, options=options) as (url,):
        cold = [complete(url, prompt) for prompt in prompts]
        again = [complete(url, prompt) for prompt in prompts]
    assert [num_cached for _, num_cached in cold] == [0, 0, 0]
    assert again == [(tokens, 16 * 32) for tokens, _ in cold]
