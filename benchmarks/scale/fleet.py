"""A model of 1,000 replicas and a petabyte of KV, from the measured costs of its parts."""

import random
import statistics
import time
import tracemalloc
from array import array
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from memplane.benchmarks.index_scale import measure_index
from memplane.benchmarks.scale.growth import REPLICA_INFO
from memplane.benchmarks.scale.setting import (
    DISK_CHUNKS,
    KEYS_PER_REQUEST,
    MESSAGES_PER_REQUEST,
    NEW_TOKENS,
    NUM_NODES,
    NUM_REPLICAS,
    PROMPT_TOKENS,
    STEP_S,
    SYSTEM_TOKENS,
    TOLD_KEYS,
)
from memplane.cluster.routing.fleet import BUSY_HEARTBEAT_S, shared_heartbeat_s
from memplane.cluster.routing.router import Prompt, Router
from memplane.cluster.routing.shard_watch import events_period_s
from memplane.engine.channel.messages import Generation, Heartbeat
from memplane.engine.protocols.packed_tokens import PackedTokens
from memplane.kvpool.events.journal import RUN_CHUNKS, Change, ShardEvents
from memplane.kvpool.events.view import PrefixIndex
from memplane.kvpool.index.keys import KEY_BYTES

_KEYS_EACH = 4000
_INDEXED = 200_000


class RouterCosts(NamedTuple):
    decision_s: float
    """For a conversation's next turn, from its tokens as the token cache gives them. Hashing is included."""
    unseen_decision_s: float
    """For a prompt of which only the system message has been hashed before."""
    heartbeat_s: float
    key_s: float
    """For a key of events."""


def ingresses_needed(request_s: float, following_cores: float, name: str = "ingresses_needed") -> dict[str, float]:
    """Each has one core. If following the fleet fills that, no number is enough."""
    return {name: NUM_REPLICAS * request_s / (1 - following_cores)} if following_cores < 1 else {}


def project(folder: Path, call_s: float, serving_s: float) -> dict[str, float]:
    """`call_s` is the CPU time of a message. `serving_s` is that of a request, but for its decision, in any fleet."""
    view = PrefixIndex()
    rng = random.Random(0)
    tracemalloc.start()
    for node in map(str, range(NUM_NODES)):
        keys = [rng.randbytes(KEY_BYTES) for _ in range(_KEYS_EACH)]
        view.apply(node, ShardEvents("", 0, None, [Change(1, keys, [])]))
    key_bytes = tracemalloc.get_traced_memory()[0] / (NUM_NODES * _KEYS_EACH)
    tracemalloc.stop()
    costs = _time_router(view)
    index = measure_index(folder, _INDEXED)

    view_keys = NUM_NODES * sum(TOLD_KEYS)
    events_per_s = min(NUM_NODES / events_period_s(NUM_NODES), NUM_REPLICAS)
    keys_per_s = NUM_REPLICAS * 2 * len(TOLD_KEYS) * KEYS_PER_REQUEST
    heartbeats_per_s = NUM_REPLICAS / shared_heartbeat_s(NUM_REPLICAS)
    heartbeat_s = call_s + costs.heartbeat_s
    following = heartbeats_per_s * heartbeat_s + events_per_s * call_s + keys_per_s * costs.key_s
    watching_s = MESSAGES_PER_REQUEST * STEP_S / BUSY_HEARTBEAT_S * heartbeat_s  # Its replica, while it runs.
    request_s = serving_s + costs.decision_s + watching_s
    return {
        "view_keys": view_keys,
        "view_gib": view_keys * key_bytes / 2**30,
        "view_share_of_disk": TOLD_KEYS[1] * RUN_CHUNKS / DISK_CHUNKS,
        "messages_per_s": heartbeats_per_s + events_per_s,
        "following_cores": following,
        "decision_s": costs.decision_s,
        "unseen_decision_s": costs.unseen_decision_s,
        "call_s": call_s,
        "request_s": request_s,
        "serving_cores": NUM_REPLICAS * request_s,
        **ingresses_needed(request_s, following),
        "index_gib_each": DISK_CHUNKS * index.bytes_per_chunk / 2**30,
        "recovery_s": DISK_CHUNKS * index.recovery_s / _INDEXED,
    }


def _time_router(view: PrefixIndex) -> RouterCosts:
    """There is a conversation on each node. All take one turn, and then all take the next."""
    router = Router(view, {}, seed=0)
    rng = random.Random(1)
    heartbeats = {
        str(n): Heartbeat(replace(REPLICA_INFO, node=str(n % NUM_NODES)), rng.gauss(1e4, 300), others_running=n % 3)
        for n in range(NUM_REPLICAS)
    }
    started_s = time.thread_time()
    for name, heartbeat in [*heartbeats.items()] * 3:
        router.update(name, heartbeat, 0)
    heartbeat_s = (time.thread_time() - started_s) / (3 * NUM_REPLICAS)

    def decide(tokens: "array[int]") -> tuple[float, Generation]:
        generation = Generation({"prompt_token_ids": PackedTokens(tokens), "cache_salt": ""}, None)
        started_s = time.thread_time()
        router.assign(Prompt(len(tokens), generation.chunk_keys), 0)
        return time.thread_time() - started_s, generation

    system = rng.choices(range(100_000), k=SYSTEM_TOKENS)
    own_tokens = PROMPT_TOKENS - SYSTEM_TOKENS
    prompts = [array("I", system + rng.choices(range(100_000), k=own_tokens)) for _ in range(NUM_NODES)]
    unseen_s = []
    keys_s = []
    for node, tokens in enumerate(prompts):
        decision_s, generation = decide(tokens[:-NEW_TOKENS])
        unseen_s.append(decision_s)
        told = generation.chunk_keys(REPLICA_INFO)[::RUN_CHUNKS]
        started_s = time.thread_time()
        view.apply(str(node), ShardEvents("", 1, 0, [Change(0, told, [])]))
        keys_s.append((time.thread_time() - started_s) / len(told))
    next_s = [decide(tokens)[0] for tokens in prompts]
    return RouterCosts(statistics.median(next_s), statistics.median(unseen_s), heartbeat_s, statistics.median(keys_s))
