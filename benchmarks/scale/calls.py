"""What a call to an actor costs its caller."""

import asyncio
import time

import ray

NUM_CALLS, AT_ONCE = 2000, 50


class _Echo:
    async def echo(self, value: object) -> object:
        return value


def caller_cpu_s(reply: object) -> float:
    """For each call, on the Ray cluster that this process has joined."""
    actor = ray.remote(_Echo).options(num_cpus=0).remote()

    async def call_many() -> float:
        await actor.echo.remote(reply)
        started_s = time.process_time()
        for _ in range(NUM_CALLS // AT_ONCE):
            await asyncio.gather(*(actor.echo.remote(reply) for _ in range(AT_ONCE)))
        return (time.process_time() - started_s) / NUM_CALLS

    return asyncio.run(call_many())
