"""Sends recorded conversations one request at a time, as MLPerf Edge Agentic does."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx

from memplane.benchmarks.client import DEADLINE_S
from memplane.benchmarks.memplane_up import memplane_up
from memplane.benchmarks.overhead.random_model import ON_CPU
from memplane.benchmarks.replay.workload import Session, Step
from memplane.benchmarks.timing import Timed, time_chat
from memplane.engine.config import ModelConfig


class Served:
    def __init__(self, http: httpx.Client, url: str) -> None:
        self._http, self._url = http, url

    def cluster(self) -> dict[str, Any]:
        return self._http.get(f"{self._url}/v1/cluster").raise_for_status().json()

    def dram(self) -> dict[str, Any]:
        (shard,) = self.cluster()["shards"]
        return shard["tiers"][0]

    def chat(self, step: Step, **fields: Any) -> Timed:
        return time_chat(self._http, self._url, {"messages": step.prompt.messages(), "temperature": 0, **fields})

    def complete(self, tokens: Sequence[int]) -> dict[str, Any]:
        """Returns the reply's `memplane` field."""
        reply = self._http.post(f"{self._url}/v1/completions", json={"prompt": tokens, "max_tokens": 1})
        return reply.raise_for_status().json()["memplane"]


@contextmanager
def serving(models: Sequence[ModelConfig], pool: dict[str, object]) -> Iterator[Served]:
    sections = {"models": [model.model_dump(mode="json") for model in models], "pool": pool}
    with (
        memplane_up(models[0], sections, variables=ON_CPU) as server,
        httpx.Client(timeout=DEADLINE_S, trust_env=False) as http,
    ):
        yield Served(http, server.url)


def replay_across_replicas(served: Served, sessions: Sequence[Session]) -> float:
    """Each turn goes to another replica than the one before. Returns the share of prompt tokens that were reused."""
    replicas = itertools.cycle(replica["id"] for replica in served.cluster()["replicas"])
    num_reused = num_sent = 0
    for step in (step for session in sessions for step in session.steps):
        fields = {"max_tokens": step.output_tokens, "ignore_eos": True, "memplane": {"replica": next(replicas)}}
        last = served.chat(step, **fields).last_chunk
        num_reused += sum(last["memplane"]["reused"].values())
        num_sent += last["usage"]["prompt_tokens"]
    return num_reused / num_sent
