"""PLACEMEM's three conditions, before and after a correction: text only, reuse without invalidation, and full."""

import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

from memplane.benchmarks.client import ANSWER_TOKENS, Answer, Client, until
from memplane.benchmarks.memory.workloads import WORKLOADS, Workload

MEMORY_TOKENS = 1500
NUM_NOTES = 9
_LABEL_TOKENS = 20  # For each capsule: its tag, its quotes, and the end of its last sentence.
_OPENINGS = ["Hello.", "One more thing.", "A quick question."]


class Findings:
    def __init__(self) -> None:
        self.ttfts_s: dict[str, list[float]] = defaultdict(list)
        self.accurate: dict[str, list[bool]] = defaultdict(list)
        self.stale: dict[str, list[bool]] = defaultdict(list)
        self.rebuilds_s: list[float] = []
        self.prompt_tokens: list[int] = []

    def figures(self) -> dict[str, float]:
        ttft_s = {name: statistics.median(times_s) for name, times_s in self.ttfts_s.items()}
        return {
            "text_over_full": ttft_s["text"] / ttft_s["full"],
            "full_over_blind_reuse": ttft_s["full"] / ttft_s["blind"],
            "recalled_over_blind_reuse": ttft_s["recalled"] / ttft_s["blind"],
            **{f"{name}_ttft_s": time_s for name, time_s in ttft_s.items()},
            "rebuild_s": statistics.median(self.rebuilds_s),
            **{f"{name}_accuracy": statistics.mean(found) for name, found in self.accurate.items()},
        }


def measure(client: Client, rounds: int, progress: Callable[[str], None]) -> Findings:
    findings = Findings()
    for workload in WORKLOADS:
        progress(f"The three conditions: {workload.name}")
        _Trial(client, workload, findings).run(rounds)
    return findings


class _Trial:
    """Its memory is notes, with the model's summary of the fact in their middle."""

    def __init__(self, client: Client, workload: Workload, findings: Findings) -> None:
        self._client = client
        self._workload = workload
        self._findings = findings
        self._own = {"subject": workload.name}
        rng = random.Random(workload.name)
        self._fact = client.call("/v1/capsules", self._own | {"text": workload.stating(1)})["id"]
        size = (MEMORY_TOKENS - client.count(workload.stating(1))) // NUM_NOTES - _LABEL_TOKENS
        bodies: list[dict[str, object]] = [{"text": workload.note(rng, size, client.count)} for _ in range(NUM_NOTES)]
        bodies.insert(NUM_NOTES // 2, {"depends_on": [self._fact]})
        self._capsules = [client.call("/v1/capsules", self._own | body) for body in bodies]
        self._ids = [capsule["id"] for capsule in self._capsules]
        self._summary = self._ids[NUM_NOTES // 2]

    def run(self, rounds: int) -> None:
        client = self._client
        workload = self._workload
        findings = self._findings
        first = client.memory_text(**self._own, capsules=self._ids)
        pasted = first.replace("Memory.", "Notes.", 1)  # As many tokens, and no KV in common.
        asks: dict[str, Callable[[str, int], Answer]] = {
            "blind": lambda question, most: client.ask(question, pasted, most),
            "full": lambda question, most: client.ask(question, "", most, **self._own, capsules=self._ids),
        }
        findings.prompt_tokens.append(client.count(first))
        self._time(asks, rounds)

        began_s = time.monotonic()
        self._correct(2)
        findings.rebuilds_s.append(time.monotonic() - began_s)
        findings.ttfts_s["first_after_correction"].append(asks["full"](workload.question, 1).first_token_s)
        summary = self._capsules[NUM_NOTES // 2]["text"]
        current = pasted.replace(json.dumps(summary, ensure_ascii=False), json.dumps(workload.stating(2)))
        asks["text"] = lambda question, most: client.ask(question, current, most, cache="off")
        for name, ask in asks.items():
            for opening in _OPENINGS:
                answer = ask(f"{opening} {workload.question}", ANSWER_TOKENS)
                findings.accurate[name].append(workload.identifier(2) in answer.text)
                findings.stale[name].append(workload.identifier(1) in answer.text)
                if name == "text":
                    findings.ttfts_s[name].append(answer.first_token_s)

        self._correct(3)
        time.sleep(2 + 2 * findings.ttfts_s["text"][-1])  # Time enough to warm it.
        findings.ttfts_s["first_after_warming"].append(asks["full"](workload.question, 1).first_token_s)

    def _time(self, asks: dict[str, Callable[[str, int], Answer]], rounds: int) -> None:
        """In turns, so that drift in the machine's speed favours none. Each question is new from its first token."""
        recall = {"recall": {"limit": 1}, "capsules": self._ids}  # Only the fact itself is left to be recalled.
        asks = asks | {"recalled": lambda question, most: self._client.ask(question, "", most, **self._own, **recall)}
        rng = random.Random(0)
        for number in range(rounds + 1):
            for name in rng.sample(list(asks), len(asks)):
                time.sleep(0.1)
                answer = asks[name](f"{rng.randrange(100, 1000)}. {self._workload.question}", 1)
                if number:
                    self._findings.ttfts_s[name].append(answer.first_token_s)

    def _correct(self, version: int) -> None:
        self._client.call(f"/v1/capsules/{self._fact}/correct", {"text": self._workload.stating(version)})
        until(lambda: self._client.call(f"/v1/capsules/{self._summary}")["status"] == "valid", "a summary's rebuild")
