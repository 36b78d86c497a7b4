"""A load generator: sends its sessions in a closed or an open loop."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import NamedTuple

import httpx

from memplane.benchmarks.replay.endpoint import SILENCE_S, Endpoint
from memplane.benchmarks.replay.sender import Outcome, send
from memplane.benchmarks.replay.workload import Session, Step

MAX_DELAY_S = 10.0
PROGRESS_PERIOD_S = 10.0


class Plan(NamedTuple):
    endpoint: Endpoint
    sessions: dict[int, Session]
    """By their place in the whole workload, which chooses their server."""
    concurrency: int | None
    """Sessions at once. With None the loop is open: each step goes at its time, whatever became of the last."""


Generate = Callable[[Plan], AsyncIterator[Outcome]]


async def generate(plan: Plan) -> AsyncIterator[Outcome]:
    endpoint = plan.endpoint
    turns = itertools.count()
    ended = asyncio.Queue[Outcome | None]()
    # No connection is kept: httpx searches them all at each request, and a server may close one as it is taken.
    transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=None, max_keepalive_connections=0))

    async def take_step(index: int, step: Step, due_s: float) -> None:
        url = endpoint.urls[(index if endpoint.is_sticky else next(turns)) % len(endpoint.urls)]
        ended.put_nowait(await send(http, endpoint, url, plan.sessions[index], step, start_s, due_s))

    async def take_sessions() -> None:
        for index, session in waiting:
            for step in session.steps:
                await asyncio.sleep(0 if step is session.steps[0] else min(step.delay_s, MAX_DELAY_S))
                await take_step(index, step, time.monotonic())

    async def take_all() -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(plan.concurrency or 0, len(plan.sessions))):
                tasks.create_task(take_sessions())
            steps = [(index, step) for index, each in plan.sessions.items() for step in each.steps]
            for index, step in () if plan.concurrency else sorted(steps, key=lambda each: each[1].at_s):
                await asyncio.sleep(start_s + step.at_s - time.monotonic())
                tasks.create_task(take_step(index, step, start_s + step.at_s))

    async with httpx.AsyncClient(transport=transport, headers=endpoint.headers, timeout=SILENCE_S) as http:
        start_s = time.monotonic()
        waiting = iter(plan.sessions.items())
        work = asyncio.create_task(take_all())
        work.add_done_callback(lambda _: ended.put_nowait(None))
        try:
            while outcome := await ended.get():
                yield outcome
            await work
        finally:
            work.cancel()


def run(plan: Plan, phase: str, progress: Callable[[str], None], source: Generate = generate) -> list[Outcome]:
    """In the order in which they were sent."""
    total = sum(len(each.steps) for each in plan.sessions.values())
    outcomes = list[Outcome]()

    def tell() -> None:
        num_failed = sum(bool(each.error) for each in outcomes)
        progress(f"{phase}: {len(outcomes)} of {total} requests" + f", {num_failed} failed" * bool(num_failed))

    async def keep_telling() -> None:
        while True:
            await asyncio.sleep(PROGRESS_PERIOD_S)
            tell()

    async def gather() -> None:
        telling = asyncio.create_task(keep_telling())
        async for outcome in source(plan):
            outcomes.append(replace(outcome, phase=phase))
        telling.cancel()

    if total:
        asyncio.run(gather())
        tell()
    return sorted(outcomes, key=lambda each: each.sent_s)


def single_tokens(endpoint: Endpoint, steps: dict[int, tuple[Session, list[Step]]], concurrency: int) -> Plan:
    """These steps with no delay, each for one token."""
    sessions = {
        index: replace(session, steps=[step._replace(delay_s=0, output_tokens=1) for step in chosen])
        for index, (session, chosen) in steps.items()
    }
    return Plan(endpoint, sessions, concurrency)


def lead_ins(plan: Plan) -> Plan:
    steps = {index: (each, [each.lead_in]) for index, each in plan.sessions.items() if each.lead_in}
    return single_tokens(plan.endpoint, steps, min(plan.concurrency or 4, 4))


def returns(plan: Plan, outcomes: list[Outcome], count: int) -> Plan:
    """The last prompts of the sessions that have been idle longest, one at a time."""
    ends_s = {each.session: each.sent_s + each.total_s for each in outcomes}
    idlest = sorted(plan.sessions.items(), key=lambda each: ends_s[each[1].name])[:count]
    return single_tokens(plan.endpoint, {index: (each, each.steps[-1:]) for index, each in idlest}, 1)
