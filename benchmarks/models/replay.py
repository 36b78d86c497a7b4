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
from memplane.engine.download import model_folder


class ClusterClient:
    def __init__(self, http: httpx.Client, url: str) -> None:
        self._http = http
        self._url = url

    def cluster(self) -> dict[str, Any]:
        return self._http.get(f"{self._url}/v1/cluster").raise_for_status().json()

    def dram(self) -> dict[str, Any]:
        (shard,) = self.cluster()["shards"]
        return shard["tiers"][0]

    def chat(self, step: Step, **fields: Any) -> Timed:
        return time_chat(self._http, self._url, {"messages": step.prompt.messages(), "temperature": 0, **fields})

    def complete(self, tokens: Sequence[int], max_tokens: int | None = 1, **options: Any) -> dict[str, int]:
        """Returns how many tokens it reused, by tier."""
        body = {"prompt": tokens, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "memplane": options}
        return self._http.post(f"{self._url}/v1/completions", json=body).raise_for_status().json()["memplane"]["reused"]


@contextmanager
def serving(models: Sequence[ModelConfig], pool: dict[str, object]) -> Iterator[ClusterClient]:
    sections = {"models": [model.model_dump(mode="json") for model in models], "pool": pool}
    with (
        memplane_up(models[0], sections, variables=ON_CPU) as server,
        httpx.Client(timeout=DEADLINE_S, trust_env=False) as http,
    ):
        yield ClusterClient(http, server.url)


def replay_across_replicas(client: ClusterClient, sessions: Sequence[Session], template_of: str) -> float:
    """Each turn goes to another replica than the one before. Returns the share of prompt tokens that were reused.

    Prompts go as the tokens of that model's chat template, since vLLM would render a chat otherwise for gpt-oss.
    """
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_folder(template_of))
    replicas = itertools.cycle(replica["id"] for replica in client.cluster()["replicas"])
    num_reused = num_sent = 0
    for step in (step for session in sessions for step in session.steps):
        tokens = tokenizer.apply_chat_template(step.prompt.messages(), add_generation_prompt=True)["input_ids"]
        num_reused += sum(client.complete(tokens, step.output_tokens, replica=next(replicas)).values())
        num_sent += len(tokens)
    return num_reused / num_sent
