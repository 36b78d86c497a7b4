"""Recall and correction in a store of 100,000 capsules."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from memplane.agents.ledger.quoting import QuotingWorkflows
from memplane.benchmarks.client import Client
from memplane.benchmarks.data import BenchmarkError
from memplane.benchmarks.memory.workloads import WORKLOADS
from memplane.cluster.config.schema import Config
from memplane.cluster.http.auth import OPEN_TENANT
from memplane.memory import prompt, purge_log, rows
from memplane.memory.purge_log import Mark, Place
from memplane.memory.recall.embedder import SentenceEncoder, signature
from memplane.memory.recall.index import Index
from memplane.memory.recall.utility import utility
from memplane.memory.revision import Draft
from memplane.memory.store import Store
from memplane.storage.database import Row, batches, connect
from memplane.storage.records import new_id

NUM_CAPSULES = 100_000
NUM_DEPENDENTS = 1000
NUM_EMBEDDED = 500
NUM_QUERIES = 50
NUM_CORRECTIONS = 3
SUBJECT = "scale"


def measure(client: Client, config: Config, progress: Callable[[str], None]) -> dict[str, float]:
    """It fills the running cluster's own database directly. Corrections go over HTTP."""
    engine = connect(config.database_target)
    filler = _Filler(Store(engine, SentenceEncoder(config.memory.embedding_model), QuotingWorkflows()))
    small_s = statistics.median(filler.time_correction(client) for _ in range(NUM_CORRECTIONS))
    progress(f"Storing {NUM_CAPSULES:,} capsules")
    for batch in batches(range(NUM_CAPSULES)):
        filler.write(len(batch))
    large_s = statistics.median(filler.time_correction(client) for _ in range(NUM_CORRECTIONS))

    queries = [filler.text() for _ in range(NUM_QUERIES + 1)]
    index = Index(engine, filler.store.embedder.name)
    recalls_s = []
    for query, vector in zip(queries, filler.store.embedder.embed(queries), strict=True):
        began_s = time.perf_counter()
        now_s = time.time()
        found = index.search(OPEN_TENANT, SUBJECT, query, vector, 12)
        best = sorted(found, key=lambda each: -utility(each.row, each.relevance, 0, [], now_s))[:4]
        with engine.connect() as db:
            prompt.render(prompt.select(db, OPEN_TENANT, SUBJECT, [each.row.id for each in best], [], now_s))
        recalls_s.append(time.perf_counter() - began_s)
    searches_s = [_timed(client, "/v1/capsules/search", {"query": each, "subject": SUBJECT})[0] for each in queries]
    engine.dispose()
    return {
        "recall_s": statistics.median(recalls_s[1:]),
        "slowest_recall_s": max(recalls_s[1:]),
        "search_over_http_s": statistics.median(searches_s[1:]),
        "index_load_s": searches_s[0],
        "correction_s": large_s,
        "correction_over_small_store": large_s / small_s,
    }


class _Filler:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._rng = random.Random(0)
        self._noise = np.random.default_rng(0)
        self._vectors = store.embedder.embed([self.text() for _ in range(NUM_EMBEDDED)])

    def text(self) -> str:
        workload = self._rng.choice(WORKLOADS)
        return " ".join(
            [workload.stating(self._rng.randrange(9000)), *(workload.sentence(self._rng) for _ in range(4))]
        )

    def write(self, count: int, sources: Sequence[Row] = ()) -> list[Row]:
        drafts = []
        for _ in range(count):
            vector = self._rng.choice(self._vectors)
            vector = vector + self._noise.normal(0, 0.02, len(vector)).astype(np.float32)
            embedded = signature(self.store.embedder.name), vector / np.linalg.norm(vector)
            drafts.append(Draft(new_id("cap"), "note", SUBJECT, self.text(), "trusted", {}, sources, embedded=embedded))
        with self.store.revise(OPEN_TENANT) as revision:
            revision.write(drafts)
            return list(rows.find(revision.db, OPEN_TENANT, [draft.id for draft in drafts]).values())

    def time_correction(self, client: Client) -> float:
        """Of a capsule with ten children, each with 99 of its own. Each has a key to be purged."""
        (root,) = self.write(1)
        children = self.write(10, [root])
        family = children + [row for child in children for row in self.write(NUM_DEPENDENTS // 10 - 1, [child])]
        marks = [Mark(rows.ref_of(row), row.tag, [self._rng.randbytes(16)], Place("", [], 0)) for row in family]
        purge_log.record(self.store.engine, OPEN_TENANT, marks)
        time_s, receipt = _timed(client, f"/v1/capsules/{root.id}/correct", {"text": self.text()})
        if len(receipt["stale"]) != NUM_DEPENDENTS or receipt["pending_nodes"]:
            raise BenchmarkError(
                f"A correction reached {len(receipt['stale'])} capsules, or not every node. Run it again."
            )
        return time_s


def _timed(client: Client, path: str, body: object) -> tuple[float, Any]:
    began_s = time.perf_counter()
    reply = client.call(path, body)
    return time.perf_counter() - began_s, reply
