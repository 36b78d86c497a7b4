"""One real engine on the CPU platform, checked against Transformers."""

import json
from collections import Counter

import psutil
import pytest
import torch

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
MAX_LEN = 160


@pytest.fixture(scope="module")
def children_before():
    return set(psutil.Process().children(recursive=True))


@pytest.fixture(scope="module")
def llm(start_engine, cpu_environment, children_before):
    cpu_environment.setenv("VLLM_KV_CACHE_LAYOUT", "BLHNC")
    # A step of 48 tokens cuts prompts off block edges, and mixes prefill with decode.
    with start_engine(MODEL, max_model_len=MAX_LEN, max_num_batched_tokens=48, max_num_seqs=48) as engine:
        yield engine


@pytest.fixture(scope="module")
def reference(cpu_environment):
    """Return a function from tokens to Transformers' log-probabilities of the token after each."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def ask(llm, prompts=PROMPT, **options):
    from vllm import SamplingParams

    return llm.generate(prompts, SamplingParams(**({"temperature": 0, "max_tokens": 4} | options)), use_tqdm=False)


def tokens_of(llm, prompt=PROMPT, **options):
    return list(ask(llm, prompt, **options)[0].outputs[0].token_ids)


def test_greedy_tokens_equal_those_of_transformers_cold_and_after_a_hit(llm, reference):
    text = " ".join(f"Shelf {number} holds {number * 7} jars of plum jam." for number in range(12))
    tokens = llm.get_tokenizer().encode(text)
    prompts = [{"prompt_token_ids": tokens[skip:][:size]} for skip, size in enumerate([1, 32, 33, 110])]
    cold, warm = (ask(llm, prompts, max_tokens=8, ignore_eos=True) for _ in range(2))

    assert [reply.num_cached_tokens for reply in warm] == [0, 0, 32, 96]
    for first, second in zip(cold, warm, strict=True):
        produced = list(first.outputs[0].token_ids)
        assert produced == reference(first.prompt_token_ids + produced[:-1])[-8:].argmax(-1).tolist()
        assert produced == list(second.outputs[0].token_ids)


def test_logprobs_have_float32_precision(llm, reference):
    reply = ask(llm, "Rivers flow to the sea. " * 10, logprobs=3, prompt_logprobs=1, max_tokens=2)[0]
    expected = reference([*reply.prompt_token_ids, reply.outputs[0].token_ids[0]])
    reported = reply.prompt_logprobs[1:] + reply.outputs[0].logprobs

    assert len(reported[-1]) == 3
    assert all(token in row for token, row in zip(reply.prompt_token_ids[1:], reported, strict=False))
    for row, expected_row in zip(reported, expected, strict=True):
        for token, entry in row.items():
            assert entry.logprob == pytest.approx(expected_row[token].item(), abs=5e-4)  # bfloat16 is off by 0.1.


def test_a_seed_fixes_the_sample_whatever_else_is_in_the_batch(llm):
    alone = tokens_of(llm, temperature=1.5, seed=-7)
    assert list(ask(llm, ["Other text", PROMPT], temperature=1.5, seed=-7)[1].outputs[0].token_ids) == alone
    assert tokens_of(llm, temperature=1.5, seed=8) != alone


@pytest.mark.parametrize("limit", [{"top_k": 2}, {"top_p": 0.3}, {"min_p": 0.3}])
def test_top_k_top_p_and_min_p_bound_what_is_sampled(llm, reference, limit):
    reply = ask(llm, "My favourite", temperature=1.0, seed=1, n=24, max_tokens=1, **limit)[0]
    chances, order = reference(reply.prompt_token_ids)[-1].exp().sort(descending=True)
    keep = torch.arange(len(order)) < limit.get("top_k", len(order))
    keep &= (chances.cumsum(0) - chances < limit.get("top_p", 2)) & (chances >= limit.get("min_p", 0) * chances[0])

    drawn = Counter(choice.token_ids[0] for choice in reply.outputs)
    assert drawn.total() == 24 and len(drawn) > 1
    assert set(drawn) <= set(order[keep].tolist())


@pytest.mark.parametrize("penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 2}])
def test_penalties_break_a_loop(llm, penalty):
    prompt = "red blue red blue red blue"
    assert len(set(tokens_of(llm, prompt, max_tokens=6, **penalty))) > len(set(tokens_of(llm, prompt, max_tokens=6)))


def test_tokens_can_be_forced_and_forbidden(llm):
    paris = tokens_of(llm, max_tokens=1)[0]
    assert llm.get_tokenizer().decode(paris) == " Paris"
    assert tokens_of(llm, logit_bias={1234: 100}) == [1234] * 4
    assert paris not in tokens_of(llm, logit_bias={paris: -100})
    assert paris not in tokens_of(llm, bad_words=["Paris"])
    assert set(tokens_of(llm, allowed_token_ids=[700, 800])) <= {700, 800}


def test_min_tokens_delays_the_stop_by_exactly_that_many(llm):
    end = llm.get_tokenizer().eos_token_id
    assert tokens_of(llm, logit_bias={end: 100}) == [end]
    assert tokens_of(llm, logit_bias={end: 100}, min_tokens=3, max_tokens=9).index(end) == 3


def test_output_follows_a_json_schema(llm):
    from vllm.sampling_params import StructuredOutputsParams

    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    reply = ask(llm, max_tokens=30, structured_outputs=StructuredOutputsParams(json=schema))[0]
    assert json.loads(reply.outputs[0].text) in ({"a": 1}, {"a": 2})


def test_a_request_may_fill_the_whole_context(llm):
    assert len(tokens_of(llm, {"prompt_token_ids": [500] * (MAX_LEN - 2)}, max_tokens=9, prompt_logprobs=0)) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": dict.fromkeys(range(1025), 1.0)},
        {"allowed_token_ids": list(range(1025))},
        {"stop_token_ids": list(range(100, 228)), "min_tokens": 1},
    ],
)
def test_a_list_too_long_for_the_sampler_is_refused_and_the_engine_lives(llm, options):
    from vllm.exceptions import VLLMValidationError

    with pytest.raises(VLLMValidationError, match="Send at most"):
        ask(llm, **options)
    assert len(tokens_of(llm, max_tokens=1)) == 1


def test_the_engine_listens_on_loopback_only_and_is_not_pinned(llm, children_before):
    children = set(psutil.Process().children(recursive=True)) - children_before
    sockets = [socket for child in children for socket in child.net_connections() if socket.status == "LISTEN"]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
    assert all(child.cpu_affinity() == psutil.Process().cpu_affinity() for child in children)
