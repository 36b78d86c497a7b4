"""Moves and handovers over the real channel, between stand-in engines that count upwards."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from memplane.benchmarks.scale.growth import REPLICA_INFO
from memplane.cluster.config.schema import Config
from memplane.cluster.routing.shard_watch import ShardWatch
from memplane.cluster.serving.model_call import CURRENT_CALL, ModelCall
from memplane.cluster.serving.request_fields import Options
from memplane.engine.channel.messages import Generation
from memplane.engine.channel.server import ReplicaServer
from memplane.engine.reuse import Miss, MissCause, Report, Reused
from memplane.wire.errors import ApiError
from memplane.wire.members import Member, Members
from memplane.wire.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cpu_environment")]  # They import vLLM.
SECRET = b"secret"
CONFIG = Config.model_validate({"models": [{"name": "a/b"}], "pool": {"dram": "1GiB"}})


class CountingEngine:
    prefill_rate = SimpleNamespace(per_s=10_000.0, is_known=lambda now_s: True)
    until_unfrozen = abort = AsyncMock()

    def __init__(self, most_tokens):
        self._most_tokens = most_tokens

    async def add(self, prompt_id, generation, listener):
        """It gives at most so many tokens, and then waits."""
        from vllm.v1.engine import EngineCoreOutput, FinishReason
        from vllm.v1.metrics.stats import PrefillStats

        num_cached = len(generation.tokens) - 1 if generation.options.is_handed_over else 0
        miss = Miss(cause=MissCause.NOT_CACHED, at_token=num_cached)
        reports = [Report(prompt_id=prompt_id, reused=Reused(dram=num_cached), exact=True, miss=miss, scheduled_s=0)]
        end = generation.sampling_params.max_tokens
        for token in range(len(generation.options.reply), end)[: self._most_tokens]:
            output = EngineCoreOutput(
                prompt_id, [token], finish_reason=FinishReason.LENGTH if token == end - 1 else None
            )
            output.prefill_stats = PrefillStats(num_cached_tokens=num_cached) if reports else None
            listener.on_step([output], reports, SimpleNamespace(timestamp=0.0, weight_version=None))
            reports = []


@asynccontextmanager
async def model_of(*names, most_tokens=None):
    """Replicas have the same weights if their names have the same part before a dot, or no dot."""
    from vllm.v1.engine.output_processor import OutputProcessor

    from memplane.cluster.serving.replica_set import ReplicaSet

    members = Members(SECRET)
    servers = {}
    for name in names:
        cache = REPLICA_INFO.cache.model_copy(update={"weights": name.rpartition(".")[0]})
        info = replace(REPLICA_INFO, cache=cache)
        replica = ReplicaServer(name, CONFIG.models[0], CountingEngine(most_tokens), info, None)
        servers[name] = await Server(SECRET, replica.accept).listen("127.0.0.1")
    members.update({name: Member("", each.address, only_prefills=name == "prefill") for name, each in servers.items()})
    shards = ShardWatch(None)
    shards.follow = Mock()
    model = ReplicaSet("counting", members, CONFIG, shards, OutputProcessor(None, collect_stats=False), AsyncMock())
    async with asyncio.timeout(60):
        while len(model.router.answering() + model.prefillers.router.answering()) < len(names):
            await asyncio.sleep(0.005)
        CURRENT_CALL.set(ModelCall("id", "tenant", Options(), True))
        yield model
    for server in servers.values():
        server.close()


def generate(model, prompt_tokens, max_tokens):
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    params = SamplingParams(max_tokens=max_tokens, output_kind=RequestOutputKind.DELTA)
    prompt = {"type": "token", "prompt_token_ids": list(range(prompt_tokens))}
    return aclosing(model.generate(Generation(prompt, params)))


def drain_busy_replica(model):
    (attempt,) = model._attempts
    model.members.update({name: each for name, each in model.members.running.items() if name != attempt.replica})


def moves():
    return [(move.cause, move.at_token) for move in CURRENT_CALL.get().moves]


def test_a_reader_that_lags_while_its_replica_is_drained_gets_each_token_once():
    async def run():
        async with model_of("first", "second", most_tokens=4) as model, generate(model, 8, 7) as outputs:
            tokens = list((await anext(outputs)).outputs[0].token_ids)
            while next(iter(model._attempts))._job.stream.num_tokens < 4:
                await asyncio.sleep(0.005)
            drain_busy_replica(model)
            tokens += [token async for output in outputs for token in output.outputs[0].token_ids]
        assert tokens == list(range(7)) and moves() == [("drained", 4)]

    asyncio.run(run())


def test_only_the_same_weights_finish_the_reply_of_a_replica_that_died():
    def kill_busy_replica(model):
        (attempt,) = model._attempts
        model.members.update({name: each for name, each in model.members.running.items() if name != attempt.replica})
        attempt._channel.interrupt(attempt._run, ConnectionError())

    async def run():
        async with model_of("old.1", "new.1", "old.2", most_tokens=1) as model, generate(model, 8, 3) as outputs:
            model.router.avoid("new.1")
            await anext(outputs)
            new = model.router.replicas["new.1"]
            model.router.update(new.id, new.heartbeat, new.heartbeat_s)
            kill_busy_replica(model)
            await anext(outputs)
            assert CURRENT_CALL.get().served[0].replica.startswith("old")
            kill_busy_replica(model)
            with pytest.raises(ApiError, match="other weights"):
                await anext(outputs)
            assert not model._attempts and not new.num_running

    asyncio.run(run())


def test_a_drain_that_begins_before_a_routed_prompt_is_sent_moves_it_too():
    async def run():
        async def place(generation, info, keys):
            if not moves():
                drain_busy_replica(model)
            return generation

        async with model_of("first", "second") as model, generate(model, 8, 1) as outputs:
            CURRENT_CALL.get().place = place
            assert (await anext(outputs)).finished
        assert moves() == [("drained", 0)]

    asyncio.run(run())


def test_what_was_handed_over_is_not_counted_as_cached():
    async def run():
        async with model_of("prefill", "decode") as model, generate(model, 1024, 1) as outputs:
            output = await anext(outputs)
        assert CURRENT_CALL.get().prefill_replica == "prefill" and output.num_cached_tokens == 0

    asyncio.run(run())


def test_a_frozen_engine_stays_silent_after_its_requests_have_moved_until_it_answers(monkeypatch):
    from memplane.engine.channel.engine import Engine

    monkeypatch.setattr("memplane.engine.channel.engine.STALL_S", 0.001)

    async def run():
        thawed = asyncio.Event()
        engine = object.__new__(Engine)
        engine._llm = SimpleNamespace(engine_core=SimpleNamespace(get_supported_tasks_async=thawed.wait))
        vars(engine).update(_running={"prompt_id": None}, _processes=[], _probe=None, _last_step_s=0.0)
        heartbeat = asyncio.create_task(engine.until_unfrozen())
        while not engine._probe:
            await asyncio.sleep(0.001)
        engine._running.clear()
        assert not (await asyncio.wait([heartbeat], timeout=0.05))[0]
        thawed.set()
        await heartbeat

    asyncio.run(asyncio.wait_for(run(), 60))
