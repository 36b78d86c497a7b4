"""How long a correction takes to reach the model, on a cluster of the benchmark's own."""

import statistics
import time

import httpx

from memplane.benchmarks.client import DEADLINE_S, Client
from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.model_files import tokenizer_of
from memplane.benchmarks.replay.endpoint import Endpoint

NUM_ROUNDS = 3


def measure(endpoint: Endpoint, model_name: str) -> dict[str, float]:
    """From sending it to its receipt, and to the first token of a reply that quotes the new version."""
    times_s = []
    with httpx.Client(headers=endpoint.headers, timeout=DEADLINE_S, trust_env=False) as http:
        client = Client(http, endpoint.urls[0], tokenizer_of(model_name))
        capsule = client.call("/v1/capsules", {"text": _notes(0)})["id"]
        client.ask("Which port?", max_tokens=1, capsules=[capsule])
        for number in range(1, NUM_ROUNDS + 1):
            started_s = time.perf_counter()
            version = client.call(f"/v1/capsules/{capsule}/correct", {"text": _notes(number)})["version"]
            receipt_s = time.perf_counter() - started_s
            answer = client.ask("Which port?", max_tokens=1, capsules=[capsule])
            if [each["version"] for each in answer.reply["memplane"]["capsules"]] != [version]:
                raise BenchmarkError("A reply quoted a capsule's old version. See the cluster's logs.")
            times_s.append((receipt_s, receipt_s + answer.first_token_s))
    receipt_s, held_s = map(statistics.median, zip(*times_s, strict=True))
    return {"correction_receipt_s": receipt_s, "correction_takes_hold_s": held_s}


def _notes(number: int) -> str:
    return " ".join(f"Service {name} listens on port {7000 + 100 * number + name}." for name in range(16))
