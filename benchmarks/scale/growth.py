"""The time and memory that memplane's own bookkeeping takes, as sessions and their contexts grow."""

import gc
import random
import time
import tracemalloc
import uuid
from collections.abc import Callable
from typing import NamedTuple

from memplane.cluster.routing.router import Prompt, Router
from memplane.cluster.serving.metrics import SeenChunks
from memplane.cluster.serving.model_call import ModelCall
from memplane.cluster.serving.request_fields import Options
from memplane.cluster.serving.seen_prompts import SeenPrompts
from memplane.engine.channel.messages import Generation, Heartbeat, ReplicaInfo
from memplane.engine.reuse import CacheShape, Miss, MissCause
from memplane.kvpool.config import PoolConfig
from memplane.kvpool.events.journal import Journal
from memplane.kvpool.events.view import PrefixIndex
from memplane.kvpool.messages import LeaseId, StoreRequest
from memplane.kvpool.policy.base import FinishedRequest
from memplane.kvpool.process import Process
from memplane.kvpool.server import ShardServer
from memplane.kvpool.tiers.disk_files import aligned_buffer
from memplane.kvpool.tiers.slab import MIN_SLOT_BYTES

NUM_TURNS = 8
CHUNK_TOKENS = 64
NUM_REPLICAS = 8
POOL_SHARE = 0.75  # Of all the chunks, so that the last turns evict.
REPLICA_INFO = ReplicaInfo(
    "node",
    CacheShape(root="00", chunk_tokens=CHUNK_TOKENS, chunk_bytes=1 << 20, capacity_tokens=1 << 18),
    {},
    256,
    0.01,
)


class Cost(NamedTuple):
    time_s: float
    peak_bytes: int


def cost(num_sessions: int, context: int) -> Cost:
    """The least time of three runs, and the memory of a fourth, which tracing slows."""
    contexts = [random.Random(seed).choices(range(100_000), k=context) for seed in range(num_sessions)]
    time_s = min(_run(contexts, time.thread_time) for _ in range(3))
    tracemalloc.start()
    try:
        return Cost(time_s, int(_run(contexts, _peak_bytes)))
    finally:
        tracemalloc.stop()


def _peak_bytes() -> float:
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.reset_peak()
    return peak


def _run(contexts: list[list[int]], meter: Callable[[], float]) -> float:
    """Every turn passes through keys, router, shard, journal, and the explanation of its miss. No KV is copied."""
    num_bytes = int(POOL_SHARE * MIN_SLOT_BYTES * sum(len(each) // CHUNK_TOKENS for each in contexts))
    live = ShardServer(PoolConfig(), [aligned_buffer(num_bytes)])
    live.close()  # Its thread. This one does the maintaining.
    shard = live.shard
    view = PrefixIndex()
    lease_id = LeaseId(Process.current(), 0)
    journal = Journal("", [shard.dram])
    router = Router(view, {})
    prompts = SeenPrompts()
    chunks = SeenChunks()
    for name in range(NUM_REPLICAS):
        router.update(str(name), Heartbeat(REPLICA_INFO, 10_000), 0)
    gc.collect()
    meter()
    before = meter()
    for turn in range(1, NUM_TURNS + 1):
        for tokens in contexts:
            prompt = {"prompt_token_ids": tokens[: len(tokens) * turn // NUM_TURNS], "cache_salt": ""}
            generation = Generation(prompt, None)
            keys = generation.chunk_keys(REPLICA_INFO)
            now_s = time.time()
            route = router.assign(Prompt(len(generation.tokens), lambda info, keys=keys: keys), now_s)  # type: ignore[misc]
            held = shard.lookup(keys, now_s=now_s).num_chunks
            shard.reserve(
                lease_id, StoreRequest("", keys[held - 1] if held else None, keys[held:], MIN_SLOT_BYTES), now_s=now_s
            )
            shard.finish_write(lease_id, publish=True)
            shard.end_turn("", FinishedRequest(keys, len(keys), CHUNK_TOKENS, 1), now_s=now_s)
            miss = Miss(cause=MissCause.NOT_CACHED, at_token=held * CHUNK_TOKENS)
            prompts.explain(
                generation, miss, CHUNK_TOKENS, ModelCall(uuid.uuid4().hex, "", Options(), may_be_refused=True)
            )
            chunks.add(keys)
            router.end(route, now_s)
            view.apply(REPLICA_INFO.node, journal.since(*view.position(REPLICA_INFO.node)))
        shard.maintain(lambda process: True, now_s=time.time() + 60)
    return meter() - before
