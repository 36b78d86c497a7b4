"""On-demand attention in a real engine, against plain vLLM and against the method in plain Transformers."""

import random
import re
from contextlib import closing

import pytest
import torch
from recall_heads import WINDOW, decode_on_demand, save_first_format
from tiny_models import BLOCK_BYTES, save_tiny_model

from memplane.engine.config import ModelConfig
from memplane.engine.download import ModelError
from memplane.engine.on_demand.head import load_head
from memplane.engine.on_demand.steps import OnDemandParams, StepCosts, Steps
from memplane.engine.on_demand.training.gains import load_model

pytestmark = pytest.mark.slow
ARGS = {"dtype": "float32", "max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 96}
ARGS |= {"kv_cache_memory_bytes": 24 * BLOCK_BYTES, "enable_trace_replay": True}
GREEDY = {"max_tokens": 40, "ignore_eos": True, "logprobs": 0}
SAMPLED = GREEDY | {"temperature": 0.9, "top_p": 0.95, "seed": 3, "frequency_penalty": 0.7, "repetition_penalty": 1.3}


def prompt_of(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(100, 40000), k=length)


def model_config(folder, on_demand, **args):
    return ModelConfig(name=str(folder), engine_args=ARGS | args, on_demand_attention=on_demand)


def job(prompt, on_demand=None, sampling=GREEDY):
    from memplane.engine.on_demand.offline import OfflineRequest

    return OfflineRequest(prompt, on_demand, sampling)


@pytest.fixture(scope="module")
def start(cpu_environment, tiny_model):
    from memplane.engine.on_demand.offline import OfflineEngine

    cpu_environment.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    return lambda on_demand: closing(OfflineEngine(model_config(tiny_model, on_demand)))


@pytest.fixture(scope="module")
def plain_replies(start):
    with start(None) as engine:
        return engine.run([job(prompt_of(70), sampling=sampling) for sampling in (GREEDY, SAMPLED)])


@pytest.fixture(scope="module", params=["format 2", "format 1"])
def head_file(request, tiny_head, tmp_path_factory):
    return tiny_head if "2" in request.param else save_first_format(tiny_head, tmp_path_factory.mktemp("old") / "head")


@pytest.fixture(scope="module")
def engine(start, plain_replies, head_file):
    with start({"head": head_file}) as engine:
        yield engine


@pytest.fixture(scope="module")
def check(tiny_model, head_file):
    model, (head, metadata) = load_model(tiny_model, "cpu"), load_head(head_file)

    def check(job, reply):
        threshold = (
            -torch.inf
            if not job.on_demand
            else metadata.threshold
            if job.on_demand.threshold is None
            else job.on_demand[0]
        )
        logprobs, num_local = decode_on_demand(model, head, threshold, job.prompt, reply.tokens)
        assert reply.logprobs == pytest.approx(logprobs[range(len(logprobs)), reply.tokens].tolist(), abs=1e-3)
        if job.sampling.keys() == GREEDY.keys():
            assert reply.tokens == logprobs.argmax(-1).tolist()
        assert reply.steps == (job.on_demand and Steps(full=len(reply.tokens) - 1 - num_local, local=num_local))

    return check


def test_always_full_equals_plain_vllm_token_for_token_greedy_and_sampled(engine, plain_replies):
    replies = engine.run(
        [job(prompt_of(70), OnDemandParams(threshold=-1e30), sampling) for sampling in (GREEDY, SAMPLED)]
    )
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in plain_replies]
    assert [reply.steps for reply in replies] == [Steps(full=39)] * 2


def test_each_request_decides_for_itself_as_in_transformers_batched_and_alone(engine, check):
    jobs = [
        job(prompt_of(70), OnDemandParams()),
        job(prompt_of(5), OnDemandParams()),  # It outgrows the window on the way.
        job(prompt_of(64)),
        job(prompt_of(33), OnDemandParams(), SAMPLED),
        job(prompt_of(10) * 5, OnDemandParams(threshold=1e30), GREEDY | {"trace_decode_token_ids": prompt_of(10) * 4}),
        job(prompt_of(130), OnDemandParams()),  # Prefilled in parts, beside the others' steps.
    ]
    replies = engine.run(jobs)
    for each, reply in zip(jobs, replies, strict=True):
        check(each, reply)
        assert engine.run([each])[0].tokens == reply.tokens
    assert all(reply.steps.full and reply.steps.local for reply in (replies[0], replies[3], replies[5]))
    assert replies[0].tokens != engine.run([job(prompt_of(70))])[0].tokens


def test_the_prompts_kv_is_shared_and_no_later_request_finds_the_replys(engine, check):
    (first,) = engine.run(
        [job(prompt := prompt_of(70, 1), OnDemandParams(threshold=1e30), GREEDY | {"max_tokens": 60})]
    )
    (second,) = engine.run([following := job(prompt + first.tokens)])
    assert second.num_reused == 64
    check(following, second)


def test_a_grammar_sees_each_token_once(engine):
    from vllm.sampling_params import StructuredOutputsParams

    pattern = "(left,|right,){6}end"
    sampling = {"max_tokens": 50, "structured_outputs": StructuredOutputsParams(regex=pattern)}
    (reply,) = engine.run([job(prompt_of(60), OnDemandParams(forced_share=0.5), sampling)])
    assert re.fullmatch(pattern, reply.text) and reply.steps.full and reply.steps.local


def test_preempted_requests_end_whole_and_leave_nothing(engine):
    scheduler = engine.llm.engine_core.engine_core.scheduler
    jobs = [job(prompt_of(90, seed), OnDemandParams(forced_share=1), GREEDY | {"max_tokens": 20}) for seed in range(8)]
    with pytest.MonkeyPatch.context() as patch:
        preempt, preempted = scheduler._preempt_request, []
        patch.setattr(scheduler, "_preempt_request", lambda *a, **k: preempted.append(1) or preempt(*a, **k))
        replies = engine.run(jobs)
    assert preempted and not scheduler._decoding
    for index in (0, 7):
        assert replies[index].tokens == engine.run([jobs[index]._replace(on_demand=None)])[0].tokens
    assert {reply.steps for reply in replies} == {Steps(full=19)}


def test_a_score_that_is_not_finite_gives_a_full_step(engine, monkeypatch):
    head = engine.llm.engine_core.engine_core.model_executor.driver_worker.worker._head
    for score in (torch.nan, -torch.inf):
        monkeypatch.setattr(head, "forward", lambda states, *_, score=score: torch.full((len(states),), score))
        assert engine.run([job(prompt_of(70), OnDemandParams(threshold=1e30))])[0].steps == Steps(full=39)


def test_a_forced_schedule_gives_its_share(engine):
    sampling = GREEDY | {"max_tokens": 41}
    assert engine.run([job(prompt_of(70), OnDemandParams(forced_share=0.125), sampling)])[0].steps == Steps(
        full=5, local=35
    )


def test_it_runs_in_full_where_the_costs_say_that_it_cannot_win(engine):
    assert all(cost > 0 for cost in engine.measure_costs())
    cheap, dear = (
        engine.run([job(prompt_of(200), OnDemandParams(1e30, StepCosts(token_s, 0)))])[0] for token_s in (1e-12, 1)
    )
    assert cheap.steps == Steps(full=39) and dear.steps.local >= 38


@pytest.mark.parametrize(
    ("on_demand", "args", "message"),
    [
        ({"window": 2048}, {}, f"trained for a window of {WINDOW}"),
        ({"head": "/missing.safetensors"}, {}, "cannot be read"),
        ({"head": __file__}, {}, "is not a recall head"),
        ({}, {"spec_method": "ngram", "spec_tokens": 3}, "does not work with speculative decoding"),
        ({}, {"async_scheduling": True}, "does not work with async_scheduling"),
        ({}, {"hf_overrides": {"sliding_window": 64}}, "sliding-window"),
    ],
)
def test_what_does_not_fit_is_refused_at_start(cpu_environment, tiny_model, tiny_head, on_demand, args, message):
    from memplane.engine.arguments import engine_config, parse_arguments

    model = model_config(tiny_model, {"head": tiny_head} | on_demand, **args)
    with pytest.raises(ModelError, match=message):
        engine_config(model, parse_arguments(model), None)


def test_a_head_of_other_weights_is_refused(cpu_environment, tiny_head, tmp_path):
    from memplane.engine.arguments import engine_config, parse_arguments

    model = model_config(save_tiny_model(tmp_path, seed=1), {"head": tiny_head})
    with pytest.raises(ModelError, match="trained for other weights"):
        engine_config(model, parse_arguments(model), None)


def test_vllms_cuda_backends_and_runner_have_what_we_read_and_wrap(cpu_environment):
    import dataclasses
    import inspect

    from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionMetadata
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionMetadata
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from memplane.engine.on_demand.cuda_worker import CudaWorker

    for metadata in (FlashAttentionMetadata, TritonAttentionMetadata):
        names = {field.name for field in dataclasses.fields(metadata)}
        assert names >= {"max_query_len", "query_start_loc", "seq_lens", "block_table"}
    assert not any(each.forward_includes_kv_cache_update for each in (FlashAttentionBackend, TritonAttentionBackend))
    for ours, theirs in (("_set_gates", "prepare_attn"), ("_sample_and_remember", "sample")):
        signatures = inspect.signature(getattr(CudaWorker, ours)), inspect.signature(getattr(GPUModelRunner, theirs))
        assert len(signatures[0].parameters) == len(signatures[1].parameters)
