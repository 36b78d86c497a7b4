"""Corrections, with readers, writers and a restart of a node racing them. It looks into each prompt's own tokens."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from memplane.benchmarks.client import ANSWER_TOKENS, Client, chat_body, until
from memplane.benchmarks.memory.workloads import WORKLOADS, Workload

CORRECTION_PERIOD_S = 2.0
READS_PER_PHASE = 30


class _Fact:
    def __init__(self, client: Client, workload: Workload) -> None:
        self.workload = workload
        self.subject = f"race-{workload.name}"
        self.id = client.call("/v1/capsules", {"subject": self.subject, "text": workload.stating(1)})["id"]
        self.first_summary = client.call("/v1/capsules", {"depends_on": [self.id]})["text"]
        self.acknowledged = 1


class Race:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._facts = [_Fact(client, workload) for workload in WORKLOADS]
        self.subjects = [fact.subject for fact in self._facts]
        self.counts: Counter[str] = Counter()

    def run(self, restart_node: Callable[[], None]) -> None:
        def read_a_while() -> None:
            wanted = self.counts["reads"] + READS_PER_PHASE
            until(lambda: self.counts["reads"] >= wanted or any(each.done() for each in racers), "the reads")

        with ThreadPoolExecutor(5) as threads:
            roles = self._correct, self._derive, self._read, self._read, self._read_blindly
            racers = [threads.submit(self._repeat, role, first) for first, role in enumerate(roles)]
            try:
                read_a_while()
                restart_node()
                read_a_while()
            finally:
                self._stop.set()
        for racer in racers:
            racer.result()

    def _repeat(self, role: Callable[[_Fact], None], turn: int) -> None:
        while not self._stop.is_set():
            turn = turn + 1
            role(self._facts[turn % len(self._facts)])

    def _correct(self, fact: _Fact) -> None:
        text = fact.workload.stating(fact.acknowledged + 1)
        fact.acknowledged = self._client.call(f"/v1/capsules/{fact.id}/correct", {"text": text})["version"]
        self._count(corrections=1)
        time.sleep(CORRECTION_PERIOD_S)

    def _derive(self, fact: _Fact) -> None:
        """Slowly, so that a correction often comes between its read and its write."""
        seen = self._client.call(f"/v1/capsules/{fact.id}")
        time.sleep(CORRECTION_PERIOD_S)
        body = {"text": f"Confirmed: {seen['text']}", "depends_on": [{"id": fact.id, "version": seen["version"]}]}
        status = self._client.http.post(f"{self._client.url}/v1/capsules", json=body).status_code
        self._count(derived=status == 201, derivations_refused=status == 409)

    def _read(self, fact: _Fact) -> None:
        self._judge(fact, "", "", {"subject": fact.subject, "recall": {"limit": 3}})

    def _read_blindly(self, fact: _Fact) -> None:
        self._judge(fact, "blind_", fact.first_summary, {})

    def _judge(self, fact: _Fact, condition: str, pasted: str, options: dict[str, object]) -> None:
        client = self._client
        outdated = [fact.workload.identifier(version) for version in range(1, fact.acknowledged)]
        body = chat_body(fact.workload.question, pasted, ANSWER_TOKENS, options) | {"return_token_ids": True}
        if (reply := client.http.post(f"{client.url}/v1/chat/completions", json=body)).is_error:
            return self._count(failed_reads=1)
        prompt = client.tokenizer.decode(reply.json()["prompt_token_ids"])
        answer = reply.json()["choices"][0]["message"]
        found = {"stale_prompts": prompt, "stale_answers": answer["content"]}
        counts = {name: any(old in text for old in outdated) for name, text in found.items()} | {"reads": True}
        counts["informed_answers"] = f"{fact.workload.prefix}-" in answer["content"]
        self._count(**{condition + name: count for name, count in counts.items()})

    def _count(self, **counts: int) -> None:
        with self._lock:
            self.counts.update({name: int(count) for name, count in counts.items()})
