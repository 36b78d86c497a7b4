"""Tiny random models with windows, recurrent states and drafts, on real engines: a hit never changes a token."""

import random
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
from pooled_engines import pooled_engine
from tiny_models import save_tiny_model
from waiting import until

from memplane.benchmarks.models.drafts import add_mtp
from memplane.benchmarks.models.families import FAMILIES, save_family
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.standalone import ListedShards, StandaloneShard
from memplane.kvpool.tiers.tier import REGION_STRIDE

pytestmark = pytest.mark.slow
rng = random.Random(0)

# With heads this wide, a chunk is 64 tokens. A hybrid's block is larger, and ends in the middle of a chunk.
WIDE, LARGE_BLOCKS = {"head_dim": 512}, {"block_size": 160}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}}
CASES = {
    "gemma": ("gemma", WIDE | {"sliding_window": 100}, {}),
    "gpt-oss": ("gpt-oss", {"head_dim": 256, "sliding_window": 96}, {}),
    "qwen3.5": ("qwen3.5", WIDE, LARGE_BLOCKS),
    "nemotron-h": ("nemotron-h", WIDE, LARGE_BLOCKS),
    "llama-4 with n-grams": ("llama-4", WIDE, NGRAM),
    "windows only": ("mistral", {"sliding_window": 48}, {"max_model_len": 2048}),
    "qwen3.5 with MTP": ("qwen3.5", {"head_dim": 256}, LARGE_BLOCKS | MTP),
    "two ranks": (
        "nemotron-h",
        WIDE | {"num_attention_heads": 8, "num_key_value_heads": 8},
        {"tensor_parallel_size": 2},
    ),
    "two stages": ("qwen3.5", WIDE, LARGE_BLOCKS | {"pipeline_parallel_size": 2}),
}
LIKE_OTHERS = ("gpt-oss", "nemotron-h", "windows only", "two stages")  # Other cases have their kinds of group.
PARAMETERS = [pytest.param(name, marks=pytest.mark.soak if name in LIKE_OTHERS else ()) for name in CASES]


def new_tokens(count):
    return [rng.randrange(100, 49000) for _ in range(count)]


def save_case(name, folder):
    family, settings, _ = CASES[name]
    if family == "mistral":
        return save_tiny_model(folder, family, **settings)
    save_family(family, folder, **settings)
    return add_mtp(folder) if "MTP" in name else folder


@pytest.fixture(scope="module", params=PARAMETERS)
def pool(request, cpu_environment, tmp_path_factory):
    """Two replicas on the node `near`, which has a disk, and one on another. A variant has one on each."""
    folder, peers = tmp_path_factory.mktemp("groups"), ListedShards()
    model, options = save_case(request.param, folder / "model"), CASES[request.param][2]
    with_disk = PoolConfig(dram="512MiB", disks=[{"path": folder / "kv", "capacity": "4GiB"}])
    with ExitStack() as stack:
        near = stack.enter_context(StandaloneShard(with_disk, folder, "near", peers=peers))
        far = stack.enter_context(StandaloneShard(PoolConfig(dram="512MiB"), folder, "far", peers=peers))
        start = partial(pooled_engine, model, max_num_batched_tokens=400, **options)
        writer, remote = stack.enter_context(start(near)), stack.enter_context(start(far))
        neighbour = stack.enter_context(start(near)) if request.param in FAMILIES else writer
        size = 256 if request.param == "windows only" else 64
        yield SimpleNamespace(
            name=request.param, near=near, writer=writer, neighbour=neighbour, remote=remote, size=size, folder=folder
        )


def restart(pool):
    """Its DRAM is lost, and its disk is kept."""
    pool.writer.forget()
    assert pool.near.server.flush() == 0
    pool.near.restart()
    for engine in (pool.writer, pool.neighbour):
        until(partial(is_pooling, pool, engine))


def is_pooling(pool, engine):
    prompt = new_tokens(pool.size + 9)
    engine.ask(prompt, 1)
    return engine.ask(prompt, 1).num_reused


def boundary_lengths(size):
    """Of a chunk, a window, a block, and the tokens that open a reply."""
    return [edge + off for edge in (size, 2 * size, 100, 160, 320, 2 * size + 8) for off in (-1, 0, 1)]


def new_checkpoints(tier, before):
    """The last chunk of each, in order."""
    found = [chunk for key, chunk in tier.chunks.items() if key not in before]
    last = [chunk for chunk in found if chunk.is_in_checkpoint and not chunk.children]
    return sorted(last, key=lambda chunk: sum(not each.is_in_checkpoint for each in chunk.to_root()))


def test_tokens_are_equal_from_another_replica_another_node_and_a_disk_after_a_restart(pool):
    # Ranks are slow, and have the same edges as one worker. Every other length still meets each edge and each offset.
    lengths = boundary_lengths(pool.size)[:: 2 if pool.name == "two ranks" else 1]
    prompts = [new_tokens(length) for length in lengths]
    hits = [(len(prompt) - 1) // pool.size * pool.size for prompt in prompts]
    cold = [pool.writer.ask(prompt, cold=True) for prompt in prompts]

    def check(answers):
        assert [answer.num_reused for answer in answers] == hits
        assert all(answer.equals(expected) for answer, expected in zip(answers, cold, strict=True))

    for first in range(0, len(prompts), 6):  # In batches, and in prefill steps that end anywhere.
        answers = pool.writer.ask_all(prompts[first:][:6])
        assert all(answer.equals(expected) for answer, expected in zip(answers, cold[first:], strict=False))
    pool.writer.forget()
    check([pool.neighbour.ask(prompt) for prompt in prompts])
    check([pool.remote.ask(prompt, holders=["near"]) for prompt in prompts])
    restart(pool)
    check([pool.neighbour.ask(prompt) for prompt in prompts])


@pytest.mark.parametrize("forget", [True, False], ids=["from the pool", "partly from the engine's own cache"])
def test_each_turn_resumes_at_the_end_of_the_last_reply(pool, forget):
    prompt, size, expected_hit = new_tokens(150), pool.size, 0
    for turn, reply_tokens in enumerate([size + 43, 2 * size - 20, 7, size + 1]):
        engine = pool.neighbour if turn % 2 and forget else pool.writer
        expected = pool.remote.ask(prompt, reply_tokens, cold=True)
        answer = engine.ask(prompt, reply_tokens, forget=forget)
        assert answer.equals(expected)
        assert answer.num_reused == expected_hit if forget else answer.num_reused >= expected_hit
        if forget:
            engine.forget()
        # With drafts, a recurrent state is kept only at the prompt's end.
        expected_hit = (len(prompt) - 1 + reply_tokens * ("MTP" not in pool.name)) // size * size
        prompt = prompt + answer.tokens + new_tokens(37)


def test_a_fork_gets_a_checkpoint_once_it_has_been_seen(pool):
    shared = new_tokens(4 * pool.size + 5)
    prompts = [shared + new_tokens(2 * pool.size) for _ in range(3)]
    answers = [pool.writer.ask(prompt) for prompt in prompts]
    assert [answer.num_reused for answer in answers] == [0, 0, 4 * pool.size]
    assert answers[2].equals(pool.writer.ask(prompts[2], cold=True))


def test_a_damaged_checkpoint_shortens_the_hit_to_the_one_before(pool):
    first, before = new_tokens(2 * pool.size + 20), set(pool.near.server.shard.placement.disks[0].chunks)
    before |= set(pool.near.server.shard.dram.chunks)
    prompt = first + new_tokens(2 * pool.size)
    assert [pool.writer.ask(each).num_reused for each in (first, prompt)] == [0, 2 * pool.size]
    pool.writer.forget()
    pool.near.server.flush()
    *_, later = new_checkpoints(pool.near.server.shard.placement.disks[0], before)
    restart(pool)
    file_number, offset = divmod(later.address, REGION_STRIDE)
    with (pool.folder / "kv" / f"chunks-{file_number:04}.kv").open("r+b") as file:
        file.seek(offset + 5000)
        file.write(b"damage")

    answer = pool.neighbour.ask(prompt)
    assert answer.equals(pool.writer.ask(prompt, cold=True))
    assert answer.num_reused == 2 * pool.size
    assert pool.neighbour.ask(prompt).num_reused == 4 * pool.size


def test_these_tests_would_notice_a_state_or_a_window_of_zeros(pool):
    dram = pool.near.server.shard.dram
    prompt, before = new_tokens(3 * pool.size + 20), set(dram.chunks)
    expected = pool.writer.ask(prompt)
    pool.writer.forget()
    for chunk in (each for last in new_checkpoints(dram, before) for each in last.to_root()):
        if chunk.is_in_checkpoint:
            dram.view(chunk)[:] = 0
    answer = pool.neighbour.ask(prompt)
    assert answer.num_reused == 3 * pool.size
    assert answer.tokens != expected.tokens


def test_a_checkpoint_holds_nothing_that_its_blocks_held_before(pool):
    dram, marker = pool.near.server.shard.dram, 0x3D
    pool.writer.forget()
    pool.writer.llm.collective_rpc("fill_cache", args=(marker,))
    before = set(dram.chunks)
    pool.writer.ask(new_tokens(2 * pool.size + 20))
    pool.writer.forget()
    stored = [bytes(dram.view(dram.chunks[key])) for key in set(dram.chunks) - before]
    assert len(stored) > 2 and not any(bytes([marker]) * 16 in chunk for chunk in stored)


def test_what_may_not_be_kept_is_in_no_window_or_state_in_the_pool_or_the_engine(pool):
    prompt = new_tokens(5 * pool.size + 9)
    answer = pool.writer.ask(prompt, 170, scratch_from=2 * pool.size + 3)
    again = pool.writer.ask(prompt + answer.tokens + new_tokens(9), forget=False)
    assert again.num_reused == 2 * pool.size


def test_a_long_prompt_can_be_resumed_at_the_stride(pool):
    if pool.name not in ("gemma", "qwen3.5"):
        pytest.skip("one model of each kind is enough for a prompt this long")
    prompt = new_tokens(4400)
    pool.writer.ask(prompt, 1)
    edited = prompt[:4200] + new_tokens(50)
    answer = pool.writer.ask(edited)
    assert answer.num_reused == 4096
    assert answer.equals(pool.writer.ask(edited, cold=True))
