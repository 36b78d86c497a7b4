"""The loads of `bench overhead`, and what one server, or one set of equal servers, spends on each."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from memplane.benchmarks.conversations import Message
from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.overhead.client import Load, Target, run_load
from memplane.benchmarks.overhead.prompts import short_prompt
from memplane.benchmarks.overhead.protocols import PROTOCOLS
from memplane.benchmarks.overhead.resources import ENGINE_TITLE, CpuMeter
from memplane.benchmarks.server_process import ServerProcess

CLIENTS_PER_REPLICA = 32
STREAM_TOKENS = 256
PROTOCOL_TOKENS = 64
PROTOCOL_DURATION_S = 4.5
SETTLE_S = 5.0
IDLE_S = 10.0


class Phase(NamedTuple):
    name: str
    load: Load
    warm_up: Load | None = None


class Cost(NamedTuple):
    """CPU times and the rate are for each generated token. With one token to a reply, that is for each request."""

    first_token_s: float
    tokens_per_s: float
    engine_cpu_s: float
    other_cpu_s: float


def chat_phases(history: list[Message], num_replicas: int) -> list[Phase]:
    def agent_turn(number: int) -> list[Message]:
        return history + short_prompt(number)

    def many(num_requests: int, max_tokens: int, clients: int = CLIENTS_PER_REPLICA) -> Load:
        return Load(
            prompt=short_prompt,
            max_tokens=max_tokens,
            concurrency=clients * num_replicas,
            num_requests=num_requests * num_replicas,
        )

    short = Load(prompt=short_prompt, max_tokens=1, concurrency=1, num_requests=150)
    turns = Load(prompt=agent_turn, max_tokens=1, concurrency=1, num_requests=60)
    return [
        Phase("short", short, warm_up=many(64, max_tokens=16, clients=16)),
        Phase("burst", many(600, max_tokens=1)),
        Phase("stream", many(128, max_tokens=STREAM_TOKENS)),
        Phase("agent_turn", turns, warm_up=replace(turns, num_requests=2)),
    ]


def protocol_phases(num_replicas: int) -> list[Phase]:
    phases = []
    for protocol in PROTOCOLS:
        for form in ("streamed", "whole"):
            load = Load(
                prompt=short_prompt,
                max_tokens=PROTOCOL_TOKENS,
                concurrency=CLIENTS_PER_REPLICA * num_replicas,
                duration_s=PROTOCOL_DURATION_S,
                protocol=protocol,
                is_streamed=form == "streamed",
            )
            warm_up = replace(load, max_tokens=2, num_requests=load.concurrency)
            phases.append(Phase(f"{protocol.name}_{form}", load, warm_up))
    return phases


def measure_phase(servers: Sequence[ServerProcess], target: Target, phase: Phase) -> Cost:
    if phase.warm_up:
        run_load(target, phase.warm_up)
    meter = CpuMeter(servers)
    started_s = time.perf_counter()
    replies = run_load(target, phase.load)
    duration_s = time.perf_counter() - started_s
    cpu = meter.read()
    if not cpu.engine_s:
        raise BenchmarkError(f"No process of `{servers[0].name}` with {ENGINE_TITLE} in its title did any work.")
    num_tokens = sum(reply.num_tokens for reply in replies)
    return Cost(
        first_token_s=statistics.median(reply.first_token_s for reply in replies),
        tokens_per_s=num_tokens / duration_s,
        engine_cpu_s=cpu.engine_s / num_tokens,
        other_cpu_s=cpu.other_s / num_tokens,
    )


def measure_idle_cores(servers: Sequence[ServerProcess]) -> float:
    time.sleep(SETTLE_S)
    meter = CpuMeter(servers)
    time.sleep(IDLE_S)
    return sum(meter.read()) / IDLE_S
