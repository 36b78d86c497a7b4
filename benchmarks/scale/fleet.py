"""A model of 1,000 replicas and a petabyte of KV, from the measured costs of a real router, view and disk index."""

import random
import statistics
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

from memplane.benchmarks.index_scale import measure_index
from memplane.benchmarks.scale.growth import CHUNK_TOKENS, REPLICA_INFO
from memplane.cluster.routing.fleet import BUSY_HEARTBEAT_S, shared_heartbeat_s
from memplane.cluster.routing.router import Prompt, Router
from memplane.engine.channel.messages import Generation, Heartbeat
from memplane.kvpool.events.journal import MAX_KEYS_PER_TIER, RUN_CHUNKS, Change, ShardEvents
from memplane.kvpool.events.view import View
from memplane.kvpool.index.keys import KEY_BYTES
from memplane.kvpool.server import EVENTS_PERIOD_S

NUM_REPLICAS, NUM_NODES, DISK_BYTES, DRAM_BYTES_EACH = 1000, 125, 10**15, 1 << 40
CHUNK_BYTES = CHUNK_TOKENS * 144 << 10  # Qwen3-8B's.
PROMPT_TOKENS, NEW_TOKENS, MESSAGES_PER_REQUEST = 32768, 1024, 100
_KEYS_EACH, _INDEXED = 4000, 200_000


def project(folder: Path, call_s: float) -> dict[str, float]:
    """`call_s` is the CPU time that a message costs an ingress. Each replica ends one request a second."""
    view, rng = View(), random.Random(0)
    tracemalloc.start()
    for node in map(str, range(NUM_NODES)):
        view.apply(
            node, ShardEvents("", 0, None, [Change(1, [rng.randbytes(KEY_BYTES) for _ in range(_KEYS_EACH)], [])])
        )
    key_bytes = tracemalloc.get_traced_memory()[0] / (NUM_NODES * _KEYS_EACH)
    tracemalloc.stop()
    decision_s, heartbeat_s, key_s = _time_router(view)
    index = measure_index(folder, _INDEXED)

    disk_chunks, dram_chunks = DISK_BYTES / NUM_NODES / CHUNK_BYTES, DRAM_BYTES_EACH / CHUNK_BYTES
    told = [min(count / RUN_CHUNKS, MAX_KEYS_PER_TIER) for count in (disk_chunks, dram_chunks)]
    events_per_s = min(NUM_NODES / EVENTS_PERIOD_S, NUM_REPLICAS)
    # A request's keys enter both tiers and as many leave, and the end of its prefix moves.
    keys_per_s = NUM_REPLICAS * 4 * (NEW_TOKENS / CHUNK_TOKENS / RUN_CHUNKS + 1)
    heartbeats_per_s = NUM_REPLICAS / max(BUSY_HEARTBEAT_S, shared_heartbeat_s(NUM_REPLICAS))
    following = heartbeats_per_s * (call_s + heartbeat_s) + events_per_s * call_s + keys_per_s * key_s
    request_s = decision_s + MESSAGES_PER_REQUEST * call_s
    return {
        "view_keys": int(NUM_NODES * sum(told)),
        "view_gib": NUM_NODES * sum(told) * key_bytes / 2**30,
        "view_share_of_disk": told[0] * RUN_CHUNKS / disk_chunks,
        "messages_per_s": heartbeats_per_s + events_per_s,
        "following_cores": following,
        "decision_s": decision_s,
        "call_s": call_s,
        "serving_cores": NUM_REPLICAS * request_s,
        **({"ingresses_needed": NUM_REPLICAS * request_s / (1 - following)} if following < 1 else {}),
        "index_gib_each": disk_chunks * index.bytes_per_chunk / 2**30,
        "recovery_s": disk_chunks * index.recovery_s / _INDEXED,
    }


def _time_router(view: View) -> tuple[float, float, float]:
    """For a decision, hashing included; for a heartbeat; and for a key of events."""
    router, rng = Router(view, {}), random.Random(1)
    heartbeats = {
        str(n): Heartbeat(replace(REPLICA_INFO, node=str(n % NUM_NODES)), rng.gauss(1e4, 300))
        for n in range(NUM_REPLICAS)
    }
    started_s = time.thread_time()
    for name, heartbeat in [*heartbeats.items()] * 3:
        router.update(name, heartbeat, 0)
    heartbeat_s, decisions_s, keys_s = (time.thread_time() - started_s) / (3 * NUM_REPLICAS), [], []
    for node in map(str, range(NUM_NODES)):
        prompt = {"prompt_token_ids": rng.choices(range(100_000), k=PROMPT_TOKENS), "cache_salt": ""}
        told = (generation := Generation(prompt, None)).chunk_keys(REPLICA_INFO)[
            : -NEW_TOKENS // CHUNK_TOKENS : RUN_CHUNKS
        ]
        started_s = time.thread_time()
        view.apply(node, ShardEvents("", 1, 0, [Change(0, told, [])]))
        keys_s.append((time.thread_time() - started_s) / len(told))
        router.update(node, heartbeats[node], 0)
        started_s = time.thread_time()
        router.assign(Prompt(PROMPT_TOKENS, generation.chunk_keys), 0)
        decisions_s.append(time.thread_time() - started_s)
    return statistics.median(decisions_s), heartbeat_s, statistics.median(keys_s)
