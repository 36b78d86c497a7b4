"""Agents' conversations go on after every node that served them has been replaced."""

import random
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from memplane.benchmarks.client import until
from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.fleet.admission import save_model
from memplane.benchmarks.fleet.s3_server import s3_server
from memplane.benchmarks.memplane_up import memplane_up
from memplane.benchmarks.namespaces import HEAD_IP, NamespaceCluster
from memplane.benchmarks.overhead.random_model import ON_CPU
from memplane.cluster.launch.preflight import SPARE_STORE_BYTES

NUM_NODES = 2
NUM_AGENTS = 12
NUM_TURNS = 3
SYSTEM_TOKENS = 256
TASK_TOKENS = 800, 1500
RESULT_TOKENS = 16, 80
REPLY_TOKENS = 8
ENGINE_TOKENS = 16384
DRAM_BYTES = 256 << 20
CAPACITY = "4GiB"
_STORE = "a SeaweedFS S3 server on the head" if shutil.which("weed") else "a folder, since `weed` is not on the path"

METHOD = (
    f"{NUM_AGENTS} agents take {NUM_TURNS} turns each, on {NUM_NODES} namespace nodes with one engine each and no "
    f"disks. The model is a Llama of 20 million random weights, and the shared tier is {_STORE}. Once the nodes have "
    "nothing left to write, with no flush, all are killed, and new ones join. Each agent then takes its next turn. "
    "Reuse is the tokens reused over the contexts as they stood at the kill; the turn's own new tokens could not be. "
    "The same prompts are then sent with the cache off, to compare tokens and times."
)


class Reply(NamedTuple):
    tokens: list[int]
    reused: dict[str, int]
    took_s: float


def measure(folder: Path, progress: Callable[[str], object]) -> dict[str, float]:
    rng = random.Random(0)
    system = _words(rng, SYSTEM_TOKENS)
    contexts = [system + _words(rng, rng.randint(*TASK_TOKENS)) for _ in range(NUM_AGENTS)]
    model = save_model(folder / "shared-model", ENGINE_TOKENS)
    with ExitStack() as stack:
        nodes = NamespaceCluster(NUM_NODES, DRAM_BYTES + SPARE_STORE_BYTES)
        nodes.variables |= ON_CPU
        section = {"url": str(folder.absolute() / "shared"), "capacity": CAPACITY}
        if shutil.which("weed"):
            progress("Starting an S3 server")
            s3 = stack.enter_context(s3_server(folder / "s3", HEAD_IP))  # On the bridge, which has no route out.
            nodes.variables |= s3.variables
            section = s3.section("kv", CAPACITY)
        progress("Starting the first nodes")
        stack.enter_context(nodes)
        pool = {"dram": DRAM_BYTES, "shared": section}
        server = stack.enter_context(memplane_up(model, {"pool": pool}, nodes.address, ON_CPU))
        http = stack.enter_context(httpx.Client(base_url=server.url, timeout=120, trust_env=False))

        progress(f"Running {NUM_AGENTS} agents")
        for turn in range(NUM_TURNS):
            prompts = _next_turns(rng, contexts) if turn else contexts
            with ThreadPoolExecutor(4) as threads:
                replies = list(threads.map(lambda prompt: _complete(http, prompt), prompts))
            contexts = [prompt + reply.tokens for prompt, reply in zip(prompts, replies, strict=True)]
        began_s = time.monotonic()
        until(lambda: _count_idle_shards(http) == NUM_NODES, "the writes to the shared tier")
        lag_s = time.monotonic() - began_s

        progress("Replacing every node")
        old = _cluster(http)
        _replace_workers(nodes, http, {replica["node"] for replica in old["replicas"]})
        prompts = _next_turns(rng, contexts)
        warm = [_complete(http, prompt) for prompt in prompts]
        cold = [_complete(http, prompt, cache="off") for prompt in prompts]
    num_reused = sum(sum(reply.reused.values()) for reply in warm)
    warm_s, cold_s = (statistics.median(reply.took_s for reply in replies) for replies in (warm, cold))
    return {
        "reuse_after_replacing_all_nodes": num_reused / sum(map(len, contexts)),
        "reuse_of_whole_prompts": num_reused / sum(map(len, prompts)),
        "reuse_from_shared_tier": sum(reply.reused["shared"] for reply in warm) / sum(map(len, contexts)),
        "shared_equal_tokens_share": statistics.mean(a.tokens == b.tokens for a, b in zip(warm, cold, strict=True)),
        "recompute_over_shared": cold_s / warm_s,
        "shared_write_lag_s": lag_s,
    }


def _words(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(100, 49152), k=count)


def _next_turns(rng: random.Random, contexts: Sequence[list[int]]) -> list[list[int]]:
    return [context + _words(rng, rng.randint(*RESULT_TOKENS)) for context in contexts]


def _cluster(http: httpx.Client) -> Any:
    return http.get("/v1/cluster").raise_for_status().json()


def _count_idle_shards(http: httpx.Client) -> int:
    return sum(not shard["shared"]["pending_writes"] for shard in _cluster(http)["shards"])


def _replace_workers(nodes: NamespaceCluster, http: httpx.Client, old_nodes: set[str]) -> None:
    for node in nodes.nodes[1:]:
        node.kill()
    for _ in range(NUM_NODES):
        nodes.add_worker()

    def count_new() -> int:
        return sum(replica["node"] not in old_nodes for replica in _cluster(http)["replicas"])

    until(lambda: count_new() == NUM_NODES, "the start of new replicas")


def _complete(http: httpx.Client, prompt: list[int], cache: str = "on") -> Reply:
    body = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "temperature": 0, "ignore_eos": True}
    began_s = time.perf_counter()
    reply = http.post("/v1/completions", json=body | {"return_token_ids": True, "memplane": {"cache": cache}})
    if reply.is_error:
        raise BenchmarkError(f"A request was refused: {reply.text}")
    answer = reply.json()
    return Reply(answer["choices"][0]["token_ids"], answer["memplane"]["reused"], time.perf_counter() - began_s)
