"""Speculative decoding on the CPU platform says what the same engine says without it."""

import json
import random
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

from memplane.engine.cpu.sampling_ops import gumbel_sample_cpu
from memplane.engine.cpu.speculation.ngram import propose
from memplane.engine.cpu.speculation.step import Advance

NUM_DRAFTS = 3
BLOCK_TOKENS = 32
MAX_LEN = 192
NGRAM = {"method": "ngram", "num_speculative_tokens": NUM_DRAFTS, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
MTP = {"method": "mtp", "num_speculative_tokens": NUM_DRAFTS}
# A step of 48 tokens cuts prompts into chunks, and mixes prefill with decode.
ENGINE = {"max_model_len": MAX_LEN, "max_num_batched_tokens": 48, "max_num_seqs": 8, "disable_log_stats": False}
# Random models seldom guess right. Lookup does when there are two tokens to choose from, and a head does when it is so
# hot that the noise, which it shares with the model, decides most tokens. Logprobs still show any wrong state.
TWO_TOKENS = [700, 800]
HOT = 2.0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5], id="what followed the match"),
        pytest.param([1, 2, 3, 7, 7, 7, 2, 3, 8, 1, 2, 3], [7, 7, 7], id="the longest match"),
        pytest.param([1, 2, 7, 7, 1, 2, 8, 9, 1, 2], [8, 9, 1], id="the latest of equals"),
        pytest.param([0, 1, 2, 3, 7, 5, 1, 2, 3, 8, 0, 1, 2, 3], [8, 0, 1], id="no credit past the longest wanted"),
        pytest.param([5, 6, 5, 6], [5, 6, 5], id="round a loop"),
        pytest.param([1, 2, 3, 2], [], id="too short a match"),
        pytest.param([2, 9, 2, 2], [], id="no match round the start"),
        pytest.param([1], [], id="one token"),
    ],
)
def test_lookup_drafts(text, expected):
    assert propose(np.array(text), 3, min_match=2, max_match=3) == expected


@pytest.mark.parametrize("block_size", [4, 5, 1000])
def test_kept_and_boundary_states_end_in_their_own_blocks(block_size, cpu_environment):
    from memplane.engine.cpu.speculation.recurrent_state import moves

    for start in range(1, 12):
        for num_new in range(2, 5):
            for end in range(start + 1, start + num_new + 1):
                first = (start + num_new - 1) // block_size
                tokens_in_state = {first + j: start + j + 1 for j in range(num_new)}
                for source, target in moves(Advance(0, 0, start, end, start + num_new, [], 0), block_size):
                    tokens_in_state[target] = tokens_in_state[source]
                for column in range(start // block_size, (end - 1) // block_size + 1):
                    assert tokens_in_state[column] == min(end, (column + 1) * block_size)


@pytest.fixture(scope="module")
def models(tmp_path_factory, cpu_environment):
    from memplane.benchmarks.models.drafts import add_mtp, save_eagle
    from memplane.benchmarks.models.families import save_family

    root = tmp_path_factory.mktemp("models")
    add_mtp(save_family("qwen3.5", root / "hybrid", linear_key_head_dim=32, linear_value_head_dim=32))
    save_eagle(save_family("llama", root / "llama"), root / "eagle")
    save_family("llama", root / "small", num_hidden_layers=1, head_dim=32)
    return root


@pytest.mark.parametrize(
    ("speculation", "options", "cause"),
    [
        ({"method": "suffix"}, {}, "the method 'suffix'"),
        (NGRAM | {"method": "ngram_gpu"}, {}, "the method 'ngram_gpu'"),
        (NGRAM, {"pipeline_parallel_size": 2}, "with pipeline parallelism"),
        (NGRAM, {"data_parallel_size": 2}, "with data parallelism"),
        (NGRAM, {"enable_trace_replay": True}, "with enable_trace_replay"),
        (NGRAM | {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}, {}, "'synthetic'"),
        (MTP | {"kv_cache_dtype": "fp8"}, {}, "quantised KV cache for the draft"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(speculation, options, cause, models):
    from vllm import EngineArgs

    with pytest.raises(ValueError, match=f"CPU platform does not support speculative decoding .*{cause}"):
        EngineArgs(model=str(models / "hybrid"), speculative_config=dict(speculation), **options).create_engine_config()


def test_a_head_with_a_layer_for_each_draft_is_refused(models, tmp_path):
    from vllm import EngineArgs

    config = json.loads((models / "hybrid/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": NUM_DRAFTS}))
    with pytest.raises(ValueError, match=r"kind of draft head \(MultiModuleMTP"):
        EngineArgs(model=str(tmp_path), speculative_config=dict(MTP)).create_engine_config()


def test_vllm_still_refuses_what_else_its_runner_lacks(models):
    from vllm import EngineArgs

    arguments = EngineArgs(model=str(models / "llama"), speculative_config=dict(NGRAM), enable_prompt_embeds=True)
    with pytest.raises(ValueError, match=r"does not yet support: prompt embeddings"):
        arguments.create_engine_config()


def test_drafts_may_not_span_a_block_of_recurrent_state(cpu_environment):
    from memplane.engine.cpu.limits import refuse_drafts_longer_than_a_block

    refuse_drafts_longer_than_a_block(31, 32)
    with pytest.raises(ValueError, match="Set num_speculative_tokens below 32"):
        refuse_drafts_longer_than_a_block(32, 32)


def prompt_of(size, seed):
    return random.Random(seed).choices(range(100, 5000), k=size)


def ask(llm, requests):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": tokens} for tokens, _ in requests]
    defaults = {"max_tokens": 40, "logprobs": 2, "temperature": HOT}
    params = [SamplingParams(**(defaults | {"seed": seed} | options)) for seed, (_, options) in enumerate(requests)]
    return llm.generate(prompts, params, use_tqdm=False)


def varied_requests():
    from vllm.sampling_params import StructuredOutputsParams

    two = {"allowed_token_ids": TWO_TOKENS}
    return [
        (prompt_of(1, 0), two | {"max_tokens": 100}),
        (prompt_of(31, 1), {"max_tokens": 100}),
        (prompt_of(32, 2), two | {"temperature": 0}),
        (prompt_of(33, 3), {"temperature": 0, "logprobs": None}),
        (prompt_of(110, 4), two | {"prompt_logprobs": 0}),
        (prompt_of(MAX_LEN - 21, 5), two),
        (prompt_of(MAX_LEN - 22, 6), {}),
        (prompt_of(20, 7), two | {"max_tokens": 2}),
        (prompt_of(20, 8), two | {"frequency_penalty": 1.5, "presence_penalty": 0.5, "repetition_penalty": 1.3}),
        (prompt_of(20, 9), {"logit_bias": {700: 30, 800: 30}, "stop_token_ids": [800], "min_tokens": 13}),
        (prompt_of(20, 10), {"logit_bias": {700: 40, 800: 34}, "stop_token_ids": [800]}),
        (prompt_of(20, 11), {"top_k": 20000, "top_p": 0.95, "min_p": 0.01}),
        (prompt_of(20, 12), {"structured_outputs": StructuredOutputsParams(regex=r"((yes|no),){9}end")}),
        (prompt_of(20, 13), {"structured_outputs": StructuredOutputsParams(regex=r"[a-z ]{60}")}),
    ]


def assert_same(replies, expected):
    for number, (reply, plain) in enumerate(zip(replies, expected, strict=True)):
        said, wanted = reply.outputs[0], plain.outputs[0]
        assert (said.token_ids, said.finish_reason) == (wanted.token_ids, wanted.finish_reason), number
        rows = (said.logprobs or []) + (reply.prompt_logprobs or [None])[1:]
        wanted_rows = (wanted.logprobs or []) + (plain.prompt_logprobs or [None])[1:]
        for row, wanted_row in zip(rows, wanted_rows, strict=True):
            assert values(row) == pytest.approx(values(wanted_row), abs=5e-4), number


def values(logprobs):
    return sorted(entry.logprob for entry in logprobs.values())


def metric(llm, name):
    (found,) = (metric for metric in llm.get_metrics() if metric.name == f"vllm:{name}")
    return found


def steps_by_accepted_length(llm):
    at_least = [metric(llm, "spec_decode_num_drafts").value]
    at_least += metric(llm, "spec_decode_num_accepted_tokens_per_pos").values
    return -np.diff([*at_least, 0])


@pytest.fixture(scope="module")
def plain_replies(start_engine, models):
    @cache
    def replies(model):
        with start_engine(models / model, **ENGINE) as llm:
            return ask(llm, varied_requests())

    return replies


class Setup(NamedTuple):
    model: str
    speculation: dict
    options: dict


# So few blocks that requests are preempted.
SETUPS = {
    "hybrid mtp": Setup("hybrid", MTP, {"num_gpu_blocks_override": 52}),
    "draft_model": Setup("llama", {"method": "draft_model", "model": "small"}, {"num_gpu_blocks_override": 12}),
    "eagle": Setup("llama", {"method": "eagle", "model": "eagle"}, {"num_gpu_blocks_override": 12}),
    "hybrid ngram": Setup("hybrid", NGRAM, {"num_gpu_blocks_override": 52}),
    "hybrid mtp on two ranks, uncached": Setup(
        "hybrid", MTP, {"num_gpu_blocks_override": 21, "tensor_parallel_size": 2, "enable_prefix_caching": False}
    ),
}
# Each test lists them from the first, so that pytest starts each engine once.
CACHED = ["hybrid mtp", "draft_model", "eagle", "hybrid ngram"]


class Engine(NamedTuple):
    llm: object
    model: Path
    expected: list
    record: Path


@pytest.fixture(scope="module")
def engine(request, start_engine, models, plain_replies, cpu_environment):
    model, speculation, options = SETUPS[request.param]
    expected = plain_replies(model)
    record = models / "draft_kv.pt"
    if "model" in speculation:
        speculation = speculation | {"model": str(models / speculation["model"]), "num_speculative_tokens": NUM_DRAFTS}
    if request.param == "hybrid mtp":
        cpu_environment.syspath_prepend(Path(__file__).parent)
        connector = {
            "kv_connector": "Recorder",
            "kv_connector_module_path": "draft_kv_recorder",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"path": str(record)},
        }
        options = options | {"kv_transfer_config": connector}
    with start_engine(models / model, speculative_config=dict(speculation), **ENGINE, **options) as llm:
        yield Engine(llm, models / model, expected, record)


@pytest.mark.slow
@pytest.mark.parametrize("engine", SETUPS, indirect=True)
def test_output_is_that_without_speculation(engine):
    assert_same(ask(engine.llm, varied_requests()), engine.expected)
    assert (steps_by_accepted_length(engine.llm) > 5).all()
    assert metric(engine.llm, "num_preemptions").value > 0


@pytest.mark.slow
@pytest.mark.parametrize("engine", CACHED, indirect=True)
def test_a_reply_leaves_the_right_state_in_the_prefix_cache(engine):
    """A second turn starts from blocks that were filled with accepted drafts, wherever in a step they ended."""
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(engine.model, dtype=torch.float32).requires_grad_(False)
    for seed in range(12):
        options = {"seed": seed, "max_tokens": 20, "ignore_eos": True}
        limited = {"allowed_token_ids": TWO_TOKENS} if seed % 2 else {}
        (first,) = ask(engine.llm, [(prompt_of(50, 100 + seed), options | limited)])
        # With one token left to compute, the scheduler pads the step with placeholders.
        text = (first.prompt_token_ids + first.outputs[0].token_ids)[: 2 * BLOCK_TOKENS + 1 + seed % 3]
        (second,) = ask(engine.llm, [(text, options | {"max_tokens": 6})])

        assert second.num_cached_tokens == 2 * BLOCK_TOKENS
        said = second.outputs[0]
        expected = reference(torch.tensor([text + said.token_ids[:-1]]), logits_to_keep=6).logits[0].log_softmax(-1)
        for token, row, expected_row in zip(said.token_ids, said.logprobs, expected, strict=True):
            assert row[token].logprob == pytest.approx(expected_row[token].item(), abs=5e-4)


class ReferenceMtp:
    """Qwen's MTP layer, put together from Transformers' parts."""

    def __init__(self, folder):
        from safetensors.torch import load_file
        from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

        self.target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        weights = load_file(folder / "model.safetensors")
        weights = {name.removeprefix("mtp."): weight for name, weight in weights.items()}
        config = AutoConfig.from_pretrained(folder, num_hidden_layers=1, layer_types=["full_attention"])
        self._layer = AutoModel.from_config(config).requires_grad_(False)
        assert self._layer.load_state_dict(weights, strict=False).missing_keys == ["embed_tokens.weight"]
        self._fc = weights["fc.weight"]

    def target_hidden(self, tokens):
        return self.target.model(torch.tensor([tokens])).last_hidden_state[0]

    def __call__(self, hidden, next_tokens):
        parts = (self.target.model.embed_tokens(torch.tensor(next_tokens)), hidden)
        joined = torch.cat([torch.rms_norm(part, part.shape[-1:], eps=1e-6) for part in parts], dim=-1)
        return self._layer(inputs_embeds=joined[None] @ self._fc.T, use_cache=True)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["hybrid mtp"], indirect=True)
def test_the_connector_sees_draft_kv_for_every_kept_token(engine):
    mtp = ReferenceMtp(engine.model)
    engine.record.touch()
    for max_tokens in (1, 30):  # With one token wanted, the scheduler says skip_drafts at every step.
        (reply,) = ask(engine.llm, [(prompt_of(110, 200 + max_tokens), {"max_tokens": max_tokens})])
        tokens = reply.prompt_token_ids + reply.outputs[0].token_ids
        layer = mtp(mtp.target_hidden(tokens[:-1]), tokens[1:]).past_key_values.layers[0]
        expected = torch.cat((layer.keys, layer.values), dim=-1)[0].transpose(0, 1).flatten(1)
        slots = torch.load(engine.record).transpose(1, 2).flatten(0, 1).flatten(1).nan_to_num()
        # Keys are rotated by their position, so a match anywhere in the cache was computed for the right one.
        assert torch.cdist(expected, slots, p=float("inf")).min(dim=1).values.max() < 5e-4
    engine.record.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["hybrid mtp"], indirect=True)
def test_each_draft_builds_on_the_one_before(engine):
    """Wrong drafts change no output. They show only in how many are accepted."""
    before = steps_by_accepted_length(engine.llm)
    (reply,) = ask(engine.llm, [(prompt_of(20, 300), {"max_tokens": 150, "seed": 5, "ignore_eos": True})])
    tokens = reply.prompt_token_ids + reply.outputs[0].token_ids

    mtp = ReferenceMtp(engine.model)
    target_hidden = mtp.target_hidden(tokens)
    expected = [0] * (NUM_DRAFTS + 1)
    newest = 20
    while (room := len(tokens) - newest - 2) > 0:
        hidden = target_hidden[:newest]
        while len(hidden) - newest < min(NUM_DRAFTS, room):
            output = mtp(hidden, tokens[1 : len(hidden) + 1]).last_hidden_state[0, -1:]
            sampling = map(torch.tensor, ([0], [HOT], [5], [len(hidden)]))
            if gumbel_sample_cpu(mtp.target.lm_head(output), *sampling, True, False, False) != tokens[len(hidden) + 1]:
                break
            hidden = torch.cat((hidden, output))
        expected[len(hidden) - newest] += 1
        newest = len(hidden) + 1
    assert min(expected) > 0
    assert (steps_by_accepted_length(engine.llm) - before).tolist() == expected
