"""Tiny random models in real engines, with vLLM's defaults for the GPU: its backend, CUDA graphs and steps ahead."""

import random
import statistics
from contextlib import contextmanager

import pytest
from gpu_runs import DEVICE, SHARED_MEMORY, SMALL_CACHE, check_device, in_gpu_run
from pooled_engines import PooledEngine
from waiting import until

from memplane.benchmarks.models.families import save_family
from memplane.engine.splice import Source, Stash
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.index.keys import KEY_BYTES, KeyChain
from memplane.kvpool.standalone import StandaloneShard

pytestmark = in_gpu_run
rng = random.Random(0)
HIT_TOKENS = 512
CLOSE = 0.05  # In nats. Rounding moves the likeliest token's logprob by less, and wrong KV by several times as much.


def new_tokens(count):
    return [rng.randrange(100, 49000) for _ in range(count)]


@contextmanager
def engine_of(model, codec="exact", disks=(), dtype="float32"):
    from vllm import LLM

    from memplane.engine.connector.pool_connector import transfer_config

    check_device()
    with StandaloneShard(PoolConfig(dram="48MiB", disks=disks), SHARED_MEMORY) as shard:
        llm = LLM(
            str(model),
            dtype=dtype,
            max_model_len=1024,
            max_num_batched_tokens=HIT_TOKENS,
            kv_transfer_config=transfer_config(shard.local, codec),
            **SMALL_CACHE,
        )
        try:
            yield PooledEngine(llm, shard)
        finally:
            llm.llm_engine.engine_core.shutdown()


def is_pooling(engine):
    prompt = new_tokens(HIT_TOKENS + 20)
    engine.ask(prompt, 1)
    return engine.ask(prompt, 1).num_reused


def zero_the_pool(engine):
    engine.forget()
    dram = engine.shard.server.shard.dram
    for chunk in dram.chunks.values():
        dram.view(chunk)[:] = 0


def distance(answers, expected):
    return statistics.mean(abs(a.logprobs[0] - b.logprobs[0]) for a, b in zip(answers, expected, strict=True))


@pytest.mark.parametrize("family", ["llama", "nemotron-h"], ids=["dense", "hybrid"])
def test_tokens_are_equal_cold_from_the_pool_and_from_a_disk(family, tmp_path, record_property):
    """A cold prompt's last step begins where its hit ends. Both run the same kernels, so even 16 bits must agree."""
    model = save_family(family, tmp_path / "model")
    disks = [{"path": tmp_path / "kv", "capacity": "1GiB"}]
    prompts = [new_tokens(HIT_TOKENS + extra) for extra in (9, 14, 20)]
    with engine_of(model, disks=disks, dtype="float32" if DEVICE == "cpu" else "auto") as engine:
        cold = [engine.ask(prompt, 32) for prompt in prompts]
        assert [answer.num_reused for answer in cold] == [0] * len(prompts)

        def check(source):
            answers = [engine.ask(prompt, 32) for prompt in prompts]
            record_property(f"logprob_distance_from_{source}", distance(answers, cold))
            assert [answer.num_reused for answer in answers] == [HIT_TOKENS] * len(prompts)
            assert [answer.tokens for answer in answers] == [answer.tokens for answer in cold]
            assert all(answer.equals(expected) for answer, expected in zip(answers, cold, strict=True))

        check("dram")
        engine.forget()
        assert engine.shard.server.flush() == 0
        engine.shard.restart()
        until(lambda: is_pooling(engine))
        check("disk")
        zero_the_pool(engine)
        assert engine.ask(prompts[-1], 32).tokens != cold[-1].tokens


def test_a_hit_through_the_codec_is_close(tmp_path, record_property):
    prompts = [new_tokens(HIT_TOKENS + 20) for _ in range(8)]
    with engine_of(save_family("llama", tmp_path, num_hidden_layers=2), "int8") as engine:
        cold = [engine.ask(prompt, 1) for prompt in prompts]
        hits = [engine.ask(prompt, 1) for prompt in prompts]
        zero_the_pool(engine)
        wrong = [engine.ask(prompt, 1) for prompt in prompts]
    record_property("logprob_distance", distance(hits, cold))
    record_property("logprob_distance_from_zeros", distance(wrong, cold))
    assert all(answer.num_reused > HIT_TOKENS // 2 for answer in hits)
    assert 0 < distance(hits, cold) < CLOSE < distance(wrong, cold)


def test_a_splice_turns_its_keys_to_their_new_place(tmp_path, record_property):
    """With one layer, a token's KV depends only on the token and its place. So a splice equals a cold prompt."""
    before, kept = new_tokens(77), new_tokens(203)
    prompts = [kept + new_tokens(5) for _ in range(8)]
    chain = KeyChain(bytes(KEY_BYTES), len(kept), salt="stash")
    chain.extend(kept)
    with engine_of(save_family("llama", tmp_path, num_hidden_layers=1)) as engine:
        engine.ask(before + kept + new_tokens(9), 1, stash=Stash(chain.keys, len(before), len(before + kept)))
        cold = [engine.ask(prompt, 1, cold=True) for prompt in prompts]
        spliced, unturned = (
            [engine.ask(prompt, 1, sources=[Source(chain.keys, 0, len(kept), computed_at)]) for prompt in prompts]
            for computed_at in (len(before), 0)
        )
    record_property("logprob_distance", distance(spliced, cold))
    record_property("logprob_distance_unturned", distance(unturned, cold))
    assert [answer.num_reused for answer in spliced] == [len(kept)] * len(prompts)
    assert distance(spliced, cold) < CLOSE < distance(unturned, cold)
