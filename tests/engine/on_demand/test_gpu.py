"""The CUDA paths, in an engine with CUDA graphs."""

from contextlib import closing

import pytest
import torch
from gpu_runs import SHARED_MEMORY, SMALL_CACHE, check_device, in_gpu_run
from kernel_cases import needs_gpu
from live_cluster import new_tokens
from recall_heads import decode_on_demand
from waiting import until

from memplane.engine.config import ModelConfig
from memplane.engine.on_demand.head import load_head
from memplane.engine.on_demand.steps import OnDemandParams
from memplane.engine.on_demand.training.gains import load_model
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.standalone import StandaloneShard

pytestmark = in_gpu_run
ARGS = {"dtype": "float32", "max_model_len": 512} | SMALL_CACHE


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    check_device()


def test_a_mixed_batch_agrees_with_transformers(tiny_model, tiny_head):
    from memplane.engine.on_demand.offline import OfflineEngine, OfflineRequest

    model, (head, metadata) = load_model(tiny_model, "cpu"), load_head(tiny_head)
    sampling = {"max_tokens": 30, "ignore_eos": True, "logprobs": 0}
    thresholds = [metadata.threshold, -torch.inf, 1e30, None]
    jobs = [
        OfflineRequest(new_tokens(90), None if each is None else OnDemandParams(each), sampling) for each in thresholds
    ]
    config = ModelConfig(name=str(tiny_model), engine_args=ARGS, on_demand_attention={"head": tiny_head})
    with closing(OfflineEngine(config)) as engine:
        assert all(cost > 0 for cost in engine.measure_costs())
        replies = engine.run(jobs)
    for job, threshold, reply in zip(jobs, thresholds, replies, strict=True):
        logprobs, _ = decode_on_demand(model, head, threshold or -torch.inf, job.prompt, reply.tokens)
        assert reply.logprobs == pytest.approx(logprobs[range(30), reply.tokens].tolist(), abs=0.05)


@pytest.mark.parametrize(
    "args",
    [
        {"spec_method": "ngram", "spec_tokens": 3},
        pytest.param({"spec_method": "suffix"}, marks=needs_gpu),
        pytest.param({"quantization": "fp8", "dtype": "bfloat16"}, marks=needs_gpu),
    ],
    ids=str,
)
def test_speculation_and_low_bit_weights_answer_from_the_pool_as_from_their_own_cache(tiny_model, args, request):
    from vllm import LLMEngine, SamplingParams

    from memplane.engine.arguments import engine_config, parse_arguments
    from memplane.engine.connector.pool_connector import transfer_config

    shard = StandaloneShard(PoolConfig(dram=48 << 20), SHARED_MEMORY)
    request.addfinalizer(shard.close)
    model = ModelConfig(name=str(tiny_model), engine_args=ARGS | args)
    config = engine_config(model, parse_arguments(model), transfer_config(shard.local))
    llm, prompt = LLMEngine.from_vllm_config(config, disable_log_stats=True), new_tokens(20) * 13

    def run():
        llm.add_request("id", {"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=30))
        (output,) = until(lambda: [each for each in llm.step() if each.finished], period_s=0)
        until(lambda: not llm.step() and not shard.server.describe()["pending_writes"], period_s=0)
        return list(output.outputs[0].token_ids), output.num_cached_tokens

    try:
        run()
        from_engine = run()
        until(lambda: not llm.step() and llm.reset_prefix_cache())
        assert run() == from_engine == (from_engine[0], 256)
    finally:
        llm.engine_core.shutdown()
