"""Spreads a plan over load generators, one on each node of the Ray cluster that this process has joined."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.replay.load import Plan, generate
from memplane.benchmarks.replay.sender import Outcome


class _Generator:
    async def is_ready(self) -> bool:
        return True

    async def run(self, plan: Plan) -> AsyncIterator[Outcome]:
        async for outcome in generate(plan):
            yield outcome


def num_workers() -> int:
    """The cluster's GPUs or, with none, its nodes that have cores."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return int(sum(each.get("GPU", 0) for each in nodes)) or sum("CPU" in each for each in nodes)


def has_gpus() -> bool:
    return "GPU" in ray.cluster_resources()


def describe_nodes() -> str:
    return (
        f"{sum(node['Alive'] for node in ray.nodes())} Ray node(s) with {ray.cluster_resources().get('GPU', 0):g} GPUs"
    )


def own_address() -> str:
    return ray.util.get_node_ip_address()


async def generate_everywhere(plan: Plan) -> AsyncIterator[Outcome]:
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]][: plan.concurrency][: len(plan.sessions)]
    places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes)
    actors = [ray.remote(_Generator).options(num_cpus=0, scheduling_strategy=each).remote() for each in places]
    sessions = list(plan.sessions.items())
    ended = asyncio.Queue[Outcome | None]()

    async def follow(index: int) -> None:
        share = plan.concurrency and len(range(index, plan.concurrency, len(actors)))
        async for ref in actors[index].run.remote(Plan(plan.endpoint, dict(sessions[index :: len(actors)]), share)):
            ended.put_nowait(replace(await ref, generator=index))

    try:
        await asyncio.gather(*(actor.is_ready.remote() for actor in actors))  # So that their clocks start together.
        work = asyncio.gather(*map(follow, range(len(actors))))
        work.add_done_callback(lambda _: ended.put_nowait(None))
        while outcome := await ended.get():
            yield outcome
        await work
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise BenchmarkError(f"A load generator failed ({cause}). Check that every node has memplane.") from None
    finally:
        for actor in actors:
            ray.kill(actor)
