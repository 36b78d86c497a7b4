"""Stand-ins for a fleet's engines and shards, all in one process. They compute nothing and hold no KV.

Each replica is the real server of the channel, on its own socket, around an engine that only counts out tokens.
"""

import asyncio
import random
import resource
import time
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection as Pipe
from types import SimpleNamespace
from typing import Any

import numpy as np
import uvloop

from memplane.actors.quick_start import long_lived_objects
from memplane.benchmarks.scale.growth import REPLICA_INFO
from memplane.benchmarks.scale.setting import KEYS_PER_REQUEST, REPLICAS_PER_NODE, STEP_S
from memplane.engine.channel.codec import token_output
from memplane.engine.channel.messages import Generation
from memplane.engine.channel.server import ReplicaServer
from memplane.engine.config import ModelConfig
from memplane.engine.reuse import Miss, MissCause, Report, Reused
from memplane.kvpool.events.journal import RUN_CHUNKS, Change, ShardEvents
from memplane.kvpool.index.keys import KEY_BYTES, Key
from memplane.kvpool.messages import ReadSpeeds
from memplane.kvpool.server import EVENTS_PERIOD_S
from memplane.wire.members import Member
from memplane.wire.methods import exposed
from memplane.wire.server import Server

_WORDS = range(1000, 20_000)  # Of the vocabulary.
_SCRAMBLE = 0x2545F4914F6CDD1D  # Odd, so that no two numbers give one product.
_PREFILL_S = 0.1  # On average.


class StandInShard:
    """Its tiers are full. It tells of the prompts that reach its node, and of made-up ones at a busy node's rate."""

    def __init__(self, number: int, told_keys: Sequence[int]) -> None:
        self._number = number
        self._told_keys = told_keys
        self._known: set[Key] = set()
        self._new: list[Key] = []
        self._began_s = time.monotonic()

    def store(self, joined: bytes) -> int:
        """Returns how many of the chunks it had."""
        keys = [joined[start : start + KEY_BYTES] for start in range(0, len(joined), KEY_BYTES)]
        num_held = next((count for count in range(len(keys), 0, -1) if keys[count - 1] in self._known), 0)
        told = {key for key in keys if key[-1] % RUN_CHUNKS == 0}.union(keys[:1], keys[-1:])
        self._new += told - self._known
        self._known |= told
        return num_held

    @exposed
    async def events(self, epoch: str | None, serial: int) -> tuple[ShardEvents, ReadSpeeds]:
        """For one caller. The serial counts the made-up keys, of which each tier holds the latest."""
        if epoch is None:
            changes = [Change(tier, self._made_up(-count, 0, tier), []) for tier, count in enumerate(self._told_keys)]
            self._began_s = time.monotonic()
            self._new = list(self._known)
            return ShardEvents("", 0, None, changes), ReadSpeeds()
        end = serial
        while end == serial:
            await asyncio.sleep(EVENTS_PERIOD_S)
            end = KEYS_PER_REQUEST * int((time.monotonic() - self._began_s) * REPLICAS_PER_NODE)
        changes = [
            Change(tier, self._made_up(serial, end, tier) + self._new, self._made_up(serial - count, end - count, tier))
            for tier, count in enumerate(self._told_keys)
        ]
        self._new = []
        return ShardEvents("", end, serial, changes), ReadSpeeds()

    def _made_up(self, start: int, end: int, tier: int) -> list[Key]:
        halves = np.full((end - start, 2), 2 * self._number + tier, np.int64)
        halves[:, 1] = np.arange(start, end) * _SCRAMBLE
        return halves.view(f"V{KEY_BYTES}").ravel().tolist()


class StandInEngine:
    """It sends one token in each step, and so in each frame."""

    prefill_rate = SimpleNamespace(per_s=10_000.0, is_known=lambda now_s: True)

    def __init__(self, shard: StandInShard) -> None:
        self._shard = shard

    async def until_unfrozen(self) -> None:
        pass

    async def abort(self, prompt_id: str) -> None:
        pass

    async def add(self, prompt_id: str, generation: Generation, listener: Any) -> None:
        await asyncio.sleep(random.uniform(0, 2 * _PREFILL_S))
        reused = Reused(dram=self._shard.store(generation.options.keys) * REPLICA_INFO.cache.chunk_tokens)
        miss = Miss(cause=MissCause.END_OF_PROMPT, at_token=len(generation.tokens))
        reports = [Report(prompt_id=prompt_id, reused=reused, exact=True, miss=miss, scheduled_s=time.monotonic())]
        for num_left in reversed(range(generation.sampling_params.max_tokens)):
            output = token_output(prompt_id, random.choice(_WORDS), is_last=not num_left)
            listener.on_step([output], reports, SimpleNamespace(timestamp=time.monotonic(), weight_version=None))
            reports = []
            await asyncio.sleep(STEP_S)
        listener.on_end(prompt_id)


def serve(pipe: Pipe, secret: bytes, model: ModelConfig, num_nodes: int, told_keys: Sequence[int]) -> None:
    """Sends the replicas and the shards' addresses down `pipe`, and runs until it is killed."""

    async def listen() -> None:
        replicas = {}
        shards = {}
        with long_lived_objects():
            for number in range(num_nodes):
                node = f"stand-in-{number}"
                shard = StandInShard(number, told_keys)
                shards[node] = (await Server(secret, lambda _, shard=shard: shard).listen("127.0.0.1")).address  # type: ignore[misc]
                for place in range(REPLICAS_PER_NODE):
                    name = f"{node}-{place}"
                    engine: Any = StandInEngine(shard)
                    replica = ReplicaServer(name, model, engine, replace(REPLICA_INFO, node=node), None)  # type: ignore[arg-type]
                    replicas[name] = Member(node, (await Server(secret, replica.accept).listen("127.0.0.1")).address)
        pipe.send((replicas, shards))
        await asyncio.Future()

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(listen())
