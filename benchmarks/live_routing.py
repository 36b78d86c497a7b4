"""For `bench routing`: measures a real cluster's rates, and replays a little of a trace on it."""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.fleet_simulator import Rates
from memplane.benchmarks.traces import Request
from memplane.kvpool.index.keys import Key

BLOCK_TOKENS = 64  # What each block of the trace shrinks to.
MAX_BLOCKS = 32
MAX_TURNS = 6
NUM_REQUESTS = 60
NUM_ROUNDS = 4
ENGINE_ARGS = {"max_model_len": 2560, "num_gpu_blocks_override": 96, "block_size": 32}


def excerpt(trace: Sequence[Request]) -> list[Request]:
    """The first turns of the first short conversations that have several."""
    sessions: dict[Key, list[Request]] = defaultdict(list)
    for time_s, turn in trace:
        if 1 < len(turn.keys) <= MAX_BLOCKS:
            sessions[turn.keys[1]].append(Request(time_s, turn._replace(chunk_tokens=BLOCK_TOKENS)))
    requests = [request for turns in sessions.values() if len(turns) > 2 for request in turns[:MAX_TURNS]]
    if len(requests) < NUM_REQUESTS:
        raise BenchmarkError("The trace has too few short conversations to replay live. Give a longer one.")
    # Evenly spread, since conversations that are picked from a busy trace all begin at once.
    rng = random.Random(0)
    time_s = 0.0
    spread = []
    for request in sorted(requests[:NUM_REQUESTS], key=lambda each: each.time_s):
        time_s = time_s + rng.expovariate(1)
        spread.append(Request(time_s, request.turn))
    return spread


def measure_rates(url: str) -> Rates:
    """From prompts sent one at a time: cold, to the same replica, to one on the other node, and from DRAM."""
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
        first, second = (replica["id"] for replica in client.get("/v1/cluster").json()["replicas"])
        prompts = [_tokens([f"{n} {block}".encode() for block in range(MAX_BLOCKS)]) for n in range(NUM_ROUNDS + 1)]
        times_s: dict[str, list[float]] = defaultdict(list)
        sends = [(prompt, replica) for prompt in prompts for replica in (first, first, second)]
        # The engine's own cache holds fewer prompts than these, so the second pass finds them only in the pool.
        for prompt, replica in [*sends, *((prompt, first) for prompt in prompts)]:
            time_s, account = _time(client, prompt, replica=replica)
            times_s[
                max(account["reused"], key=account["reused"].get) if any(account["reused"].values()) else "cold"
            ].append(time_s)
    if not all(times_s[source] for source in ("cold", "engine", "dram", "remote")):
        raise BenchmarkError("Some prompts were not reused as expected. It needs two nodes that share their KV.")
    request_s = statistics.median(times_s["engine"])
    added_s = (max(statistics.median(times_s[source]) - request_s, 1e-3) for source in ("cold", "dram", "remote"))
    return Rates(request_s, *(time_s / (MAX_BLOCKS * BLOCK_TOKENS) for time_s in added_s))


def replay_live(url: str, trace: Sequence[Request], time_scale: float) -> list[float]:
    """Each request's time to its first token."""
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as client, ThreadPoolExecutor(len(trace)) as threads:
        started_s = time.monotonic()
        replies = []
        for time_s, turn in trace:
            time.sleep(max(started_s + time_s * time_scale - time.monotonic(), 0))
            replies.append(threads.submit(_time, client, _tokens(turn.keys)))
        return [reply.result()[0] for reply in replies]


def _tokens(keys: Sequence[Key]) -> list[int]:
    """With one more, since the last token is always computed."""
    return [*(token for key in keys for token in random.Random(key).choices(range(100, 30000), k=BLOCK_TOKENS)), 100]


def _time(client: httpx.Client, prompt: list[int], **options: str) -> tuple[float, dict[str, Any]]:
    started_s = time.perf_counter()
    reply = client.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1, "memplane": options})
    if reply.is_error:
        raise BenchmarkError(f"A request was refused: {reply.text}")
    return time.perf_counter() - started_s, reply.json()["memplane"]
