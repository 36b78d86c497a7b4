"""The connector inside a real engine, stepped by hand so that each fault strikes at a chosen moment."""

import itertools
import random
import threading
import time

import pytest
from live_cluster import new_tokens
from tiny_models import BLOCK_BYTES, CHUNK_TOKENS
from waiting import until

from memplane.engine.connector.options import ConnectorOptions
from memplane.engine.reuse import REPORT_HEADER, Report
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.index.keys import KeyChain
from memplane.kvpool.mover import Mover
from memplane.kvpool.server import ShardServer
from memplane.kvpool.standalone import StandaloneShard
from memplane.wire.client import BlockingClient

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
        transfer = ConnectorOptions(use_cache=cache == "on", **options).as_extra_args()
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
        usage = self.shard.server.describe()
        return (self.blocks.get_num_free_blocks(), usage["leases"], usage["pending_writes"]) == (NUM_BLOCKS - 1, 0, 0)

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
def started(cpu_environment, tiny_model, tmp_path_factory):
    from vllm import EngineArgs, LLMEngine

    from memplane.engine.connector.pool_connector import transfer_config

    cpu_environment.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    shard = StandaloneShard(PoolConfig(dram=32 << 20), tmp_path_factory.mktemp("shard"))
    arguments = EngineArgs(
        model=str(tiny_model),
        dtype="float32",
        max_model_len=512,
        max_num_seqs=8,
        max_num_batched_tokens=160,
        kv_cache_memory_bytes=NUM_BLOCKS * BLOCK_BYTES,
        kv_transfer_config=transfer_config(shard.local),
    )
    llm = LLMEngine.from_engine_args(arguments)
    yield Engine(llm, shard)
    llm.engine_core.shutdown()
    shard.close()


@pytest.fixture
def engine(started):
    def is_pooling():
        prompt = new_tokens(CHUNK_TOKENS + 1)
        started.run(prompt)
        started.forget()
        return started.run(prompt)[1]

    until(is_pooling)  # An earlier test may have broken the link.
    return started


@pytest.fixture
def calls(engine, monkeypatch):
    """The names of the shard's methods, as they are called."""
    names = []

    def spy(name):
        method = getattr(engine.shard.server, name)
        monkeypatch.setattr(engine.shard.server, name, lambda *arguments: names.append(name) or method(*arguments))

    for name in ("lookup", "lease", "release", "reserve", "finish_write"):
        spy(name)
    return names


@pytest.fixture
def patient(monkeypatch):
    """However busy this machine is, a step waits for its lookups and its copies."""
    monkeypatch.setattr("memplane.engine.connector.scheduler.WAIT_FOR_LOOKUPS_S", 60)
    monkeypatch.setattr("memplane.engine.connector.worker.WAIT_FOR_SHARD_S", 60)


@pytest.fixture
def may_store(monkeypatch):
    """Stores wait for this event, which is set at first."""
    event = threading.Event()
    event.set()
    store = Mover.store
    monkeypatch.setattr(Mover, "store", lambda *arguments: event.wait(60) and store(*arguments))
    yield event
    event.set()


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
    monkeypatch.setattr(engine.shard.server, "end_turns", turns.extend)
    engine.run(new_tokens(100), max_tokens=40, prompt_id="mine")
    (turn,) = until(lambda: [turn for request, turn in turns if request == "mine"])
    assert (len(turn.keys), turn.num_prompt_chunks, turn.output_tokens) == (2, 1, 40)


def test_with_the_cache_off_nothing_is_left_anywhere(engine, calls):
    engine.forget()
    engine.run(new_tokens(200), cache="off")
    assert not calls
    assert not any(block.block_hash for block in engine.blocks.blocks)


@pytest.mark.parametrize(("fault", "num_loaded"), [("stops", 0), ("restarts", 0), ("loses a chunk", 128), (None, 192)])
def test_a_fault_between_lookup_and_load_costs_only_time(engine, fault, num_loaded, monkeypatch):
    prompt = new_tokens(200)
    expected, _ = engine.run(prompt)
    engine.forget()
    shard = engine.shard
    lookup = shard.server.lookup
    call = BlockingClient.call
    attempts = []

    def lookup_that_goes_stale(keys):
        found = lookup(keys)
        return found._replace(slots=[slot._replace(generation=-1) for slot in found.slots])

    def call_with_a_faulty_lease(client, method, *arguments):
        if method is not ShardServer.lease:
            return call(client, method, *arguments)
        lease_id, keys, _ = arguments
        attempts.append(keys)
        if fault == "stops":
            shard.stop()
        if fault == "restarts":
            shard.restart()
        if fault == "loses a chunk":
            dram = shard.server.shard.dram
            with shard.server._lock:
                dram.remove(dram.chunks[keys[-1]])
        return call(client, method, lease_id, keys)

    monkeypatch.setattr(shard.server, "lookup", lookup_that_goes_stale)
    monkeypatch.setattr(BlockingClient, "call", call_with_a_faulty_lease)
    assert engine.run(prompt) == (expected, num_loaded)
    assert len(attempts) == 1
    if fault == "stops":
        shard.restart()


@pytest.mark.parametrize(("tokens_per_s", "num_reused"), [(10, 192), (1000, 64)])
def test_chunks_that_would_load_slower_than_they_compute_are_computed(engine, monkeypatch, tokens_per_s, num_reused):
    prompt = new_tokens(200)
    expected, _ = engine.run(prompt)
    engine.forget()
    lookup = engine.shard.server.lookup

    def mostly_on_a_slow_disk(keys):
        found = lookup(keys)
        return found._replace(slots=found.slots[:1], disk_chunk_s=1.0)

    monkeypatch.setattr(engine.shard.server, "lookup", mostly_on_a_slow_disk)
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
            dram = engine.shard.server.shard.dram
            with engine.shard.server._lock:
                dram.remove(next(chunk for chunk in dram.chunks.values() if chunk.address == stolen[0]))
            data[stolen[0] :][: 2 * BLOCK_BYTES] = 255  # NaN.
        load(copier, data, offsets, *rest)

    monkeypatch.setattr(HostBlockCopier, "load", load_while_a_slot_is_given_away)
    assert engine.run(prompt) == (expected, CHUNK_TOKENS)
    for _ in range(3):  # Nor does the garbage reach whoever has those blocks next.
        other = new_tokens(450)
        assert engine.run(other)[0] == engine.run(other, cache="off")[0]


@pytest.mark.parametrize("num_cancels", [150, pytest.param(1000, marks=pytest.mark.slow)])
def test_cancels_at_every_stage_leave_no_block_lease_or_slot(engine, num_cancels, monkeypatch):
    from vllm.distributed.kv_transfer import get_kv_transfer_group
    from vllm.v1.request import RequestStatus

    from memplane.engine.connector import scheduler as connector_scheduler

    worker = get_kv_transfer_group()._worker
    rng, stages = random.Random(0), set()
    prompts = [new_tokens(length) for length in (70, 130, 200, 260)]
    expected = [engine.run(prompt)[0] for prompt in prompts]
    for _ in range(num_cancels):
        prompt = rng.choice(prompts) if rng.random() < 0.9 else new_tokens(170)
        # As on a GPU, or beside a slow shard, half of the requests go on while their copies or lookups run.
        monkeypatch.setattr(worker, "_on_cpu", rng.random() < 0.5)
        monkeypatch.setattr(connector_scheduler, "WAIT_FOR_LOOKUPS_S", rng.choice([0, 0.005]))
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


def test_a_hit_in_the_engine_alone_needs_no_lookup_and_no_lease(engine, calls):
    prompt = new_tokens(200)
    engine.run(prompt)
    calls.clear()
    assert {engine.run(prompt, max_tokens=1)[1] for _ in range(20)} == {192}
    assert set(calls) == {"reserve"}


def test_a_request_that_fills_no_chunk_makes_no_call_and_adds_no_step(engine, calls):
    engine.add(new_tokens(20), max_tokens=10)
    for _ in range(10 + 1):  # vLLM tells its workers of a request's end in a step of its own.
        engine.step()
    assert not engine.scheduler.has_requests()
    assert not calls


def test_the_stores_of_one_step_share_one_exchange(engine, calls, patient):
    prompts = [new_tokens(70), new_tokens(70)]
    for prompt in prompts:
        engine.add(prompt, max_tokens=1)
    engine.settle()
    assert calls == ["lookup", "lookup", "reserve", "finish_write"]
    engine.forget()
    assert [engine.run(prompt)[1] for prompt in prompts] == [64, 64]


def test_a_hit_in_dram_gives_its_token_in_the_second_step(engine, patient):
    prompt = new_tokens(200)
    expected, _ = engine.run(prompt, max_tokens=1)
    engine.forget()
    request_id = engine.add(prompt, max_tokens=1)
    engine.step()
    engine.step()
    assert engine.result(request_id) == (expected, 192)
    engine.settle()


@pytest.mark.parametrize("is_pooled", [True, False])
def test_a_prompt_that_joins_a_running_request_has_its_token_after_one_pass(engine, patient, is_pooled):
    prompt, other = new_tokens(130), new_tokens(10)
    expected = [
        engine.run(prompt, max_tokens=1, cache="on" if is_pooled else "off")[0],
        engine.run(other, max_tokens=9)[0],
    ]
    engine.forget()
    running = engine.add(other, max_tokens=9)
    engine.step()
    joining = engine.add(prompt, max_tokens=1)
    engine.step()
    engine.step()
    assert joining in engine.finished and engine.scheduler.running[0].num_output_tokens == 2
    engine.settle()
    assert [engine.result(joining), engine.result(running)] == [(expected[0], 128 * is_pooled), (expected[1], 0)]


def test_the_keys_that_come_with_a_request_are_not_hashed_again_and_its_reply_follows_them(engine):
    prompt = new_tokens(100)
    other = new_tokens(100)
    chain = KeyChain(bytes.fromhex(engine.scheduler.connector._shape.root), CHUNK_TOKENS, salt="shared")
    chain.extend(other)
    reply, _ = engine.run(prompt, max_tokens=40, keys=b"".join(chain.keys))
    chain.extend(other[:CHUNK_TOKENS] + prompt[CHUNK_TOKENS:] + reply)
    assert engine.shard.server.held(chain.keys) == {"dram": 2}


def test_the_report_rides_on_the_first_output_alone(engine, monkeypatch):
    headers = []
    process = engine.llm.output_processor.process_outputs

    def note_and_process(outputs, *arguments, **options):
        headers.extend(output.trace_headers for output in outputs)
        return process(outputs, *arguments, **options)

    monkeypatch.setattr(engine.llm.output_processor, "process_outputs", note_and_process)
    engine.run(new_tokens(200), max_tokens=4, prompt_id="mine")
    assert Report.model_validate_json(headers[0][REPORT_HEADER]).prompt_id == "mine"
    assert headers[1:] == [None] * 3


def test_under_a_backlog_stores_are_dropped_and_hold_no_block(engine, may_store, monkeypatch):
    monkeypatch.setattr("memplane.engine.connector.scheduler.MAX_STORING_STEPS", 2)
    prompts = [new_tokens(70) for _ in range(5)]
    expected = [engine.run(prompt, cache="off")[0] for prompt in prompts]
    may_store.clear()
    for prompt, tokens in zip(prompts, expected, strict=True):
        request_id = engine.add(prompt)
        engine.step_until(lambda request_id=request_id: request_id in engine.finished)
        assert engine.result(request_id) == (tokens, 0)
    assert engine.blocks.get_num_free_blocks() == NUM_BLOCKS - 1 - 2 * 2
    may_store.set()
    engine.settle()
    engine.forget()
    assert [engine.run(prompt) for prompt in prompts] == list(zip(expected, [64, 64, 0, 0, 0], strict=True))


def test_the_scheduler_waits_for_a_store_only_if_its_end_would_free_blocks(engine, may_store):
    connector = engine.scheduler.connector
    may_store.clear()
    request_id = engine.add(new_tokens(70))
    engine.step_until(connector.has_pending_push_work)
    assert not connector.has_pending_block_frees()
    engine.step_until(lambda: request_id in engine.finished)
    assert connector.has_pending_block_frees()
    may_store.set()
    engine.settle()


def test_a_request_preempted_during_its_own_store_publishes_only_sound_chunks(engine, may_store, monkeypatch):
    # Left to itself, the scheduler would wait for the store.
    monkeypatch.setattr(engine.scheduler.connector, "has_pending_block_frees", lambda: False)
    prompts = [new_tokens(130) for _ in range(3)]
    expected = [engine.run(prompt, max_tokens=170, cache="off")[0] for prompt in prompts]
    may_store.clear()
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


def test_a_few_short_prompts_pass_a_long_one_that_has_no_room_and_then_the_rest_wait(engine, monkeypatch):
    monkeypatch.setattr("memplane.engine.connector.backfill.MAX_PASSED_BY", 2)
    size = engine.blocks.hash_block_size
    first = engine.add(new_tokens(12 * size), max_tokens=size - 1, cache="off")
    engine.step_until(lambda: engine.scheduler.requests and engine.scheduler.running)
    long = engine.add(new_tokens(14 * size), max_tokens=1, cache="off")
    *passing, late = (engine.add(new_tokens(4), max_tokens=1, cache="off") for _ in range(3))
    engine.settle()
    order = [each for each in engine.finished if each in (first, long, late, *passing)]
    assert order[:3] == [*passing, first]
    assert set(order[3:]) == {long, late}
