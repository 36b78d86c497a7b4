"""Streams whose replica is killed, frozen or cut off while they run."""

import asyncio
import random
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import httpx
import psutil

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.fleet.streams import Reading, new_client, read
from memplane.benchmarks.memplane_up import memplane_up
from memplane.benchmarks.namespaces import NamespaceCluster, Node
from memplane.benchmarks.overhead.random_model import ON_CPU, save_random_model, served
from memplane.cluster.launch.preflight import SPARE_STORE_BYTES, free_port

STREAMS_EACH = 80
PROMPT_TOKENS = 300
STREAM_TOKENS = 300
STRIKE_AT_TOKEN = 20
POOL_BYTES = 256 << 20
RECOVERY_S = 180.0
Fault = Callable[[Node, psutil.Process], AbstractContextManager[None]]


@contextmanager
def _freeze_engine(node: Node, replica: psutil.Process) -> Iterator[None]:
    children = replica.children(recursive=True)
    for child in children:
        child.suspend()
    yield
    for child in children:
        child.resume()


@contextmanager
def _freeze_node(node: Node, replica: psutil.Process) -> Iterator[None]:
    node.send(signal.SIGSTOP)
    yield
    node.send(signal.SIGCONT)


@contextmanager
def _cut_link(node: Node, replica: psutil.Process) -> Iterator[None]:
    subprocess.run(["ip", "link", "set", node.name, "nomaster"], check=True)
    yield
    subprocess.run(["ip", "link", "set", node.name, "master", "bridge"], check=True)


@contextmanager
def _kill_replica(node: Node, replica: psutil.Process) -> Iterator[None]:
    replica.kill()
    yield


@contextmanager
def _kill_node(node: Node, replica: psutil.Process) -> Iterator[None]:
    node.kill()
    yield


FAULTS: dict[str, Fault] = {
    "frozen_engine": _freeze_engine,
    "frozen_node": _freeze_node,
    "cut_link": _cut_link,
    "killed_replica": _kill_replica,
    "killed_node": _kill_node,
}
METHOD = (
    f"A tiny Llama with random weights, on two namespace nodes with one engine each. For each of {len(FAULTS)} faults, "
    f"{STREAMS_EACH} greedy streams of {STREAM_TOKENS} tokens begin, and one node is struck once all have "
    f"{STRIKE_AT_TOKEN}. A stream has failed unless it ends well, with exactly the tokens of a run that has no fault "
    "and shares no KV with it. A fault is noticed when the ingress gives up its last stream there."
)


def measure(folder: Path, progress: Callable[[str], object]) -> dict[str, float]:
    (folder / "failover-model").mkdir()
    save_random_model(folder / "failover-model")
    nodes = NamespaceCluster(2, POOL_BYTES + SPARE_STORE_BYTES)
    nodes.variables |= ON_CPU
    port = free_port()
    sections = {"http": {"port": port}, "pool": {"dram": POOL_BYTES}}
    with nodes, memplane_up(served(folder / "failover-model", 2), sections, nodes.address, ON_CPU):
        return asyncio.run(_run(f"http://127.0.0.1:{port}", nodes, progress))


async def _run(url: str, nodes: NamespaceCluster, progress: Callable[[str], object]) -> dict[str, float]:
    rng = random.Random(0)
    figures: dict[str, float] = {}
    readings: list[Reading] = []
    num_failed = 0
    async with new_client(url) as client:
        for name, fault in FAULTS.items():
            progress(f"Running {STREAMS_EACH} streams into a {name.replace('_', ' ')}")
            replica = psutil.Process(await _until_both_serve(client))
            node = next(node for node in nodes.nodes[1:] if replica.pid in node.pids())
            prompts = [rng.choices(range(100, 30000), k=PROMPT_TOKENS) for _ in range(STREAMS_EACH)]
            streams = [Reading() for _ in prompts]
            reads = asyncio.gather(
                *map(read, [client] * len(prompts), prompts, [STREAM_TOKENS] * len(prompts), streams)
            )
            while not reads.done() and min(len(stream.tokens) for stream in streams) < STRIKE_AT_TOKEN:
                await asyncio.sleep(0.01)
            struck = time.time()
            with fault(node, replica):
                await reads
            if not (moves := [move for each in streams for move in (each.account or {}).get("moves", ())]):
                raise BenchmarkError(f"No stream moved after a {name.replace('_', ' ')}.")
            figures[f"{name}_noticed_s"] = max(move["created"] for move in moves) - struck
            expected = await asyncio.gather(*(read(client, each, STREAM_TOKENS, Reading(), "calm") for each in prompts))
            for stream, calm in zip(streams, expected, strict=True):
                num_failed += not (stream.account and calm.account and stream.tokens == calm.tokens)
            readings += streams
    moves = [move for each in readings for move in (each.account or {}).get("moves", ())]
    return {
        "streams_failed": num_failed,
        "streams": len(readings),
        "streams_moved": len(moves),
        "noticed_s": max(figures.values()),
        "longest_gap_s": max(gap_s for each in readings for gap_s in each.gaps_s),
        **figures,
    }


async def _until_both_serve(client: httpx.AsyncClient) -> int:
    """Returns the process of one replica."""
    deadline_s = time.monotonic() + RECOVERY_S
    while time.monotonic() < deadline_s:
        trials = await asyncio.gather(*(read(client, [token], 20, Reading()) for token in range(100, 108)))
        replicas = (await client.get("/v1/cluster")).json()["replicas"]
        if len(replicas) == len({each.account["replica"] for each in trials if each.account}) == 2:
            return int(replicas[0]["pid"])
        await asyncio.sleep(1)
    raise BenchmarkError(f"The second replica did not come back in {RECOVERY_S:.0f} s.")
