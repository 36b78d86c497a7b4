"""Visits to one topic after another, with most KV on disk: as capsules, and as pasted text, which has no prefetch."""

import random
import time
from collections.abc import Callable

from memplane.benchmarks.client import Answer, Client
from memplane.benchmarks.memory.workloads import WORKLOADS

NUM_TOPICS = 12
NOTES_PER_TOPIC = 4
NOTE_TOKENS = 180
NUM_VISITS = 30
THINKING_S = 0.3


def measure(client: Client, progress: Callable[[str], None]) -> dict[str, float]:
    rng = random.Random(0)
    subject = "prefetch"
    replica = client.call("/v1/cluster")["replicas"][0]
    topics = [(workload, thing) for workload in WORKLOADS for thing in workload.things[: NUM_TOPICS // len(WORKLOADS)]]
    texts = [each.note(rng, NOTE_TOKENS, client.count, thing) for each, thing in topics for _ in range(NOTES_PER_TOPIC)]
    ids = [client.call("/v1/capsules", {"subject": subject, "text": text})["id"] for text in texts]
    # A visit takes a topic's notes in a new order each time.
    walk = [
        NOTES_PER_TOPIC * topic + note
        for topic in rng.choices(range(NUM_TOPICS), k=NUM_VISITS)
        for note in rng.sample(range(NOTES_PER_TOPIC), NOTES_PER_TOPIC)
    ]
    asks: dict[str, Callable[[int], Answer]] = {
        "pasted": lambda index: client.ask("Go on.", f"Memory. {texts[index]}", 1, replica=replica["id"]),
        "capsules": lambda index: client.ask(
            "Go on.", "", 1, replica=replica["id"], subject=subject, capsules=[ids[index]]
        ),
    }

    def counters() -> dict[str, int]:
        return next(each for each in client.call("/v1/cluster")["shards"] if each["node"] == replica["node"])[
            "prefetch"
        ]

    waits = {}
    computed = {}
    before = {}
    for name, ask in asks.items():
        progress(f"Prefetch: {name}")
        for count, index in enumerate(rng.sample(range(len(texts)), len(texts)), 1):
            ask(index)
            if count % NOTES_PER_TOPIC == 0:
                client.call("/v1/cluster/flush", {})
        before = counters()
        reused = []
        for index in walk:
            time.sleep(THINKING_S)
            reused.append(ask(index).reply["memplane"]["reused"])
        waits[name] = sum(each["disk"] > 0 for each in reused)
        computed[name] = sum(sum(each.values()) < NOTE_TOKENS // 2 for each in reused)
    after = counters()
    return {
        "disk_waits_over_no_prefetch": waits["capsules"] / max(waits["pasted"], 1),
        "disk_waits": waits["capsules"],
        "disk_waits_no_prefetch": waits["pasted"],
        "prefetch_recomputed": computed["capsules"],
        **{f"prefetch_{name}": after[name] - before[name] for name in ("used_chunks", "wasted_chunks")},
    }
