"""The connector inside a real engine, stepped by hand so that each fault strikes at a chosen moment."""

import itertools
import random
import threading
import time

import local_shard
import pytest
from live_cluster import new_tokens
from tiny_models import BLOCK_BYTES, CHUNK_TOKENS
from waiting import until

NUM_BLOCKS = 24
request_ids = map(str, itertools.count())


class Engine:
    def __init__(self, llm, shard):
        self.llm, self.shard = llm, shard
        self.scheduler = llm.engine_core.engine_core.scheduler
        self.blocks = self.scheduler.kv_cache_manager.block_pool
        self.finished = {}

    def add(self, prompt, max_tokens=6, cache="on", **options):
        from vllm import SamplingParams

        request_id = next(request_ids)
        transfer = {"kv_transfer_params": {"cache": cache, **options}}
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, extra_args=transfer)
        salt = "shared" if cache == "on" else request_id
        self.llm.add_request(request_id, {"prompt_token_ids": prompt, "cache_salt": salt}, params)
        return request_id

    def step(self):
        self.finished |= {output.request_id: output for output in self.llm.step() if output.finished}

    def step_until(self, condition):
        until(lambda: self.step() or condition(), period_s=0)

    def settle(self):
        self.step_until(lambda: not self.scheduler.has_requests() and self.is_at_baseline())

    def is_at_baseline(self):
        usage = self.shard.usage()
        return (self.blocks.get_num_free_blocks(), usage.leases, usage.pending_writes) == (NUM_BLOCKS - 1, 0, 0)

    def result(self, request_id):
        """The tokens, and how many of the prompt's were reused."""
        output = self.finished.pop(request_id)
        return list(output.outputs[0].token_ids), output.num_cached_tokens

    def run(self, prompt, **options):
        request_id = self.add(prompt, **options)
        self.settle()
        return self.result(request_id)

    def forget(self):
        assert self.blocks.reset_prefix_cache()


@pytest.fixture(scope="module")
def started(cpu_environment, tiny_model):
    from vllm import EngineArgs, LLMEngine

    from memplane.engine.connector.pool_connector import transfer_config

    cpu_environment.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    shard = local_shard.RUNNING["test"] = local_shard.LocalShard(32 << 20)
    arguments = EngineArgs(
        model=str(tiny_model),
        dtype="float32",
        max_model_len=512,
        max_num_seqs=8,
        max_num_batched_tokens=160,
        kv_cache_memory_bytes=NUM_BLOCKS * BLOCK_BYTES,
        kv_transfer_config=transfer_config("local_shard:connect", {"name": "test"}),
    )
    llm = LLMEngine.from_engine_args(arguments)
    yield Engine(llm, shard)
    llm.engine_core.shutdown()


@pytest.fixture
def engine(started):
    def is_pooling():
        prompt = new_tokens(CHUNK_TOKENS + 1)
        started.run(prompt)
        started.forget()
        return started.run(prompt)[1]

    started.shard.before, started.shard.is_down = {}, False
    until(is_pooling)  # An earlier test may have broken the link.
    return started


@pytest.mark.parametrize("length", [63, 64, 65, 95, 96, 97, 127, 128, 129, 193, 400])
def test_cold_from_the_engine_from_the_pool_and_half_from_each_give_the_same_tokens(engine, length):
    prompt = new_tokens(length)
    expected, _ = engine.run(prompt, cache="off")
    in_blocks, in_chunks = (length - 1) // 32 * 32, (length - 1) // CHUNK_TOKENS * CHUNK_TOKENS
    assert engine.run(prompt) == (expected, 0)
    assert engine.run(prompt) == (expected, in_blocks)
    engine.forget()
    assert engine.run(prompt) == (expected, in_chunks)
    engine.forget()
    engine.run(prompt[:33], max_tokens=1)  # The engine now holds half of the first chunk.
    assert engine.run(prompt) == (expected, max(32, in_chunks))


def test_wrong_bytes_in_the_pool_would_show_in_these_tests(engine):
    prompt = new_tokens(200)
    expected, _ = engine.run(prompt)
    engine.forget()
    engine.shard.buffer[1 << 16 :] = 0
    assert engine.run(prompt)[0] != expected


def test_generated_tokens_are_stored_for_the_next_turn(engine):
    prompt = new_tokens(40)
    reply, _ = engine.run(prompt, max_tokens=89)  # The last of these is never run, so 128 tokens have KV.
    turn = prompt + reply + new_tokens(5)
    engine.forget()
    assert engine.run(turn) == (engine.run(turn, cache="off")[0], 128)


def test_the_shard_hears_of_each_turn_once_it_has_ended(engine, monkeypatch):
    turns = []
    monkeypatch.setattr(engine.shard, "end_turn", lambda request, turn: turns.extend([turn] * (request == "mine")))
    engine.run(new_tokens(100), max_tokens=40, ticket="mine")
    (turn,) = until(lambda: turns)
    assert (len(turn.keys), turn.num_prompt_chunks, turn.output_tokens) == (2, 1, 40)


def test_with_the_cache_off_nothing_is_left_anywhere(engine):
    engine.forget()
    engine.shard.before["reserve"] = (stores := []).append
    engine.run(new_tokens(200), cache="off")
    assert not stores
    assert not any(block.block_hash for block in engine.blocks.blocks)


@pytest.mark.parametrize(("fault", "num_loaded"), [("stops", 0), ("restarts", 0), ("loses a chunk", 128), (None, 192)])
def test_a_fault_between_lookup_and_load_costs_only_time(engine, fault, num_loaded, monkeypatch):
    prompt = new_tokens(200)
    expected, _ = engine.run(prompt)
    engine.forget()
    shard, lookup, lease, attempts = engine.shard, engine.shard.lookup, engine.shard.lease, []

    def lookup_that_goes_stale(keys):
        found = lookup(keys)
        return found._replace(slots=[slot._replace(generation=-1) for slot in found.slots])

    def faulty_lease(ticket, keys, remote):
        attempts.append(keys)
        shard.is_down = fault == "stops"
        if fault == "restarts":
            shard.restart()
        return lease(ticket, keys[:-1] if fault else keys)

    monkeypatch.setattr(shard, "lookup", lookup_that_goes_stale)
    monkeypatch.setattr(shard, "lease", faulty_lease)
    assert engine.run(prompt) == (expected, num_loaded)
    assert len(attempts) == 1


@pytest.mark.parametrize(("tokens_per_s", "num_reused"), [(10, 192), (1000, 64)])
def test_chunks_that_would_load_slower_than_they_compute_are_computed(engine, monkeypatch, tokens_per_s, num_reused):
    prompt = new_tokens(200)
    expected, _ = engine.run(prompt)
    engine.forget()
    lookup = engine.shard.lookup

    def mostly_on_a_slow_disk(keys):
        found = lookup(keys)
        return found._replace(slots=found.slots[:1], disk_chunk_s=1.0)

    monkeypatch.setattr(engine.shard, "lookup", mostly_on_a_slow_disk)
    assert engine.run(prompt, tokens_per_s=tokens_per_s) == (expected, num_reused)


def test_a_slot_given_away_during_a_load_is_noticed(engine, monkeypatch):
    from memplane.kernels.block_copy import HostBlockCopier

    prompt = new_tokens(200)
    expected, _ = engine.run(prompt)
    engine.forget()
    load, stolen = HostBlockCopier.load, []

    def load_while_a_slot_is_given_away(copier, data, offsets, *rest):
        if not stolen:
            stolen.append(offsets[2])  # The second chunk's.
            dram = engine.shard.live.shard.dram
            with engine.shard.live._lock:
                dram.remove(next(chunk for chunk in dram.chunks.values() if chunk.address == stolen[0]))
            data[stolen[0] :][: 2 * BLOCK_BYTES] = 255  # NaN.
        load(copier, data, offsets, *rest)

    monkeypatch.setattr(HostBlockCopier, "load", load_while_a_slot_is_given_away)
    assert engine.run(prompt) == (expected, CHUNK_TOKENS)
    for _ in range(3):  # Nor does the garbage reach whoever has those blocks next.
        other = new_tokens(450)
        assert engine.run(other)[0] == engine.run(other, cache="off")[0]


def test_a_thousand_cancels_at_every_stage_leave_no_block_lease_or_slot(engine):
    from vllm.v1.request import RequestStatus

    rng, stages = random.Random(0), set()
    prompts = [new_tokens(length) for length in (70, 130, 200, 260)]
    expected = [engine.run(prompt)[0] for prompt in prompts]
    for _ in range(1000):
        prompt = rng.choice(prompts) if rng.random() < 0.9 else new_tokens(170)
        if rng.random() < 0.5:
            engine.blocks.evict_blocks(set(range(1, NUM_BLOCKS)))
        request_id = engine.add(prompt, max_tokens=50)
        for _ in range(rng.randrange(8)):
            engine.step()
            time.sleep(rng.choice([0, 0.003]))  # Sometimes the background threads get their turn.
        stages |= {request.status for request in engine.scheduler.requests.values()}
        engine.llm.abort_request([request_id])
    engine.settle()
    assert stages >= {RequestStatus.WAITING, RequestStatus.WAITING_FOR_REMOTE_KVS, RequestStatus.RUNNING}
    assert not engine.scheduler.connector._scheduler._requests
    engine.forget()
    assert [engine.run(prompt)[0] for prompt in prompts] == expected


def test_hits_in_the_engine_alone_take_no_lease(engine):
    prompt = new_tokens(200)
    engine.run(prompt)
    leases = []
    engine.shard.before["lease"] = lambda: leases.append(1)
    assert {engine.run(prompt, max_tokens=1)[1] for _ in range(50)} == {192}
    assert not leases


def test_a_request_preempted_during_its_own_store_publishes_only_sound_chunks(engine, monkeypatch):
    # Left to itself, the scheduler would wait for the store.
    monkeypatch.setattr(engine.scheduler.connector, "has_pending_block_frees", lambda: False)
    prompts = [new_tokens(130) for _ in range(3)]
    expected = [engine.run(prompt, max_tokens=170, cache="off")[0] for prompt in prompts]
    may_store = threading.Event()
    engine.shard.before["reserve"] = lambda: may_store.wait(60)
    request_ids = [engine.add(prompt, max_tokens=170) for prompt in prompts]
    engine.step_until(lambda: any(request.num_preemptions for request in engine.scheduler.requests.values()))
    for _ in range(10):  # Long enough for another request to take its blocks, were they free.
        engine.step()
    may_store.set()
    engine.settle()
    assert [engine.result(request_id)[0] for request_id in request_ids] == expected
    engine.forget()
    for prompt, tokens in zip(prompts, expected, strict=True):
        assert engine.run(prompt + tokens[:150], max_tokens=20) == (tokens[150:], 256)
