"""Finds valid capsules by their words and their meaning together. An index only proposes; SQL has the last word.

Relevance is 0.7 meaning and 0.3 words. Meaning is the cosine, scaled so that unrelated texts get 0. Words are BM25,
scaled so that a capsule with each of the query's words gets about 1. Copies differ only in spacing, a first capital or
a last full stop, and a trusted one stands for the rest.
"""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import sqlalchemy as sql

from memplane.memory import rows
from memplane.memory.recall import pgvector
from memplane.memory.recall.embedder import signature
from memplane.memory.recall.partition import IndexPartition, Scores
from memplane.memory.recall.terms import asked_terms, identifiers, terms_of
from memplane.memory.recall.windows import embedded_texts, entries
from memplane.storage.capsule_tables import Embedding, capsules
from memplane.storage.database import Row, batches, read_counter

MEANING_SHARE = 0.7
MAX_PARTITIONS = 4096
SPARE_CANDIDATES = 25
MAX_COPIES = 100
_INDEXED = capsules.c.kind.not_in(rows.NOT_RECALLED)
_IN_PARTITION = (capsules.c.subject == sql.bindparam("subject")) & (capsules.c.tenant == sql.bindparam("tenant"))
_WHOLE = capsules.select().where(
    capsules.c.tenant == sql.bindparam("tenant"), capsules.c.id.in_(sql.bindparam("ids", expanding=True))
)


class Query(NamedTuple):
    """One window of what is asked."""

    text: str
    vector: Embedding
    background: float = 0.0
    """Its cosine to texts that have nothing to do with it."""


class Found(NamedTuple):
    row: Row
    relevance: float
    is_named: bool = False
    """It has an identifier of the query's; or it has a word of it, and no embedding yet to judge it by."""
    copies: Sequence[str] = ()
    """The ids of the others that it stands for."""


class _Proposal(NamedTuple):
    serial: int
    words: Scores
    """For each window of the query, and each entry of the capsule as it was at that serial."""
    copies: list[str]


def content_of(text: str) -> str:
    """It is the same for copies."""
    words = " ".join(text.split()).rstrip(".!\u3002")
    return words[:1].lower() + words[1:]  # Elsewhere, case can tell mW from MW.


class Index:
    """Its calls block, and may come on any thread."""

    def __init__(self, engine: sql.Engine, model_name: str, meaning_share: float = MEANING_SHARE) -> None:
        self._engine = engine
        self._embedder = signature(model_name)
        self._meaning_share = meaning_share
        self._preparing = threading.Lock()
        self._locks: dict[str, threading.Lock] = {}  # By tenant, since loading a large partition takes seconds.
        self._partitions: OrderedDict[tuple[str, str], IndexPartition] = OrderedDict()
        self.uses_pgvector: bool | None = None

    def search(self, tenant: str, subject: str, query: str, vector: Embedding, limit: int) -> list[Found]:
        return self.rank(tenant, subject, [Query(query, vector)], limit)

    def rank(self, tenant: str, subject: str, queries: Sequence[Query], limit: int) -> list[Found]:
        """The shared capsules and the subject's, by their best match to any of these. Copies count once."""
        subjects = {"", subject}
        with self._preparing:
            if self.uses_pgvector is None:
                self.uses_pgvector = pgvector.prepare(self._engine, len(queries[0].vector))
        proposals = self._propose(tenant, subjects, queries, limit + SPARE_CANDIDATES)
        with self._engine.connect() as db:
            found = [row for ids in batches(proposals) for row in db.execute(_WHOLE, {"tenant": tenant, "ids": ids})]
        now_s = time.time()
        distinct: dict[str, Found] = {}
        for row in sorted(found, key=lambda row: (row.trust != "trusted", row.number)):
            if row.subject in subjects and rows.status_of(row, now_s) == "valid":
                proposal = proposals[row.id]
                content = content_of(row.text)
                first = distinct.get(content) or self._judge(row, proposal, queries)
                copies = dict.fromkeys(each for each in (*first.copies, *proposal.copies) if each != first.row.id)
                distinct[content] = first._replace(copies=list(copies)[:MAX_COPIES])
        return sorted(distinct.values(), key=lambda each: (-each.relevance, each.row.number))[:limit]

    def embedding(self, tenant: str, capsule_id: str) -> Embedding | None:
        """Of its first entry."""
        with self._engine.connect() as db:
            row = db.execute(_WHOLE, {"tenant": tenant, "ids": [capsule_id]}).first()
        if row is None or row.embedder != self._embedder:
            return None
        return row.embedding.reshape(len(embedded_texts(row.text, row.kind)), -1)[0]

    def _propose(
        self, tenant: str, subjects: Collection[str], queries: Sequence[Query], limit: int
    ) -> dict[str, _Proposal]:
        now_s = time.time()
        nearest: set[str] = set()
        if self.uses_pgvector:
            with self._engine.connect() as db:
                for query in queries:
                    nearest.update(pgvector.nearest(db, tenant, subjects, self._embedder, query.vector, limit, now_s))
        proposals = {}
        with self._locks.setdefault(tenant, threading.Lock()):
            with self._engine.connect() as db:
                partitions = [self._partition(db, tenant, each, len(queries[0].vector)) for each in subjects]
            weights = [_weigh(asked_terms(query.text), partitions) for query in queries]
            usual_length = sum(each.num_terms for each in partitions) / max(
                sum(each.num_slots for each in partitions), 1
            )
            for partition in (each for each in partitions if each.slots):
                words = np.stack([partition.bm25(each, usual_length) for each in weights])
                cosines = np.stack([partition.cosines(query.vector) for query in queries])
                best = partition.best(self._mixed(words, cosines, queries).max(0), limit, now_s)
                for capsule_id in (*best, *(each for each in nearest if each in partition.slots)):
                    proposals[capsule_id] = _Proposal(
                        partition.serial,
                        words[:, partition.slots[capsule_id]],
                        partition.copies(capsule_id, MAX_COPIES + 1),
                    )
        return proposals

    def _judge(self, row: Row, proposal: _Proposal, queries: Sequence[Query]) -> Found:
        has_word = row.serial <= proposal.serial and bool(proposal.words.any())
        asked = {term for query in queries for term in identifiers(query.text)} if has_word else set()
        is_named = has_word and (row.embedder != self._embedder or bool(asked and asked & identifiers(row.text)))
        return Found(row, self._relevance(row, proposal, queries), is_named)

    def _relevance(self, row: Row, proposal: _Proposal, queries: Sequence[Query]) -> float:
        cosines = np.full((len(queries), 1), np.nan, np.float32)
        if row.embedder == self._embedder:
            vectors = np.stack([query.vector for query in queries])
            cosines = vectors @ row.embedding.reshape(-1, vectors.shape[1]).T
        if row.kind == "passage" and cosines.shape[1] > 1:  # Half as a whole, and half by its best window.
            cosines = (cosines[:, :1] + cosines[:, 1:].max(1, keepdims=True)) / 2
        words = proposal.words if row.serial <= proposal.serial else np.zeros_like(cosines)
        return float(self._mixed(words, cosines, queries).max())

    def _mixed(self, words: Scores, cosines: Scores, queries: Sequence[Query]) -> Scores:
        """Words stand in for an embedding that has yet to be made."""
        backgrounds = np.array([[query.background] for query in queries], np.float32)
        meanings = np.where(np.isnan(cosines), words, (cosines - backgrounds) / (1 - backgrounds))
        return (self._meaning_share * meanings + (1 - self._meaning_share) * words).astype(np.float32)

    def _partition(self, db: sql.Connection, tenant: str, subject: str, size: int) -> IndexPartition:
        """Up to date with every revision so far."""
        partition = self._partitions.pop((tenant, subject), None)
        which = {"tenant": tenant, "subject": subject}
        if partition is None or 2 * partition.num_dropped > partition.num_slots + 1000:
            partition = IndexPartition()
        serial = read_counter(db, f"revisions/{tenant}")
        num_erasures = read_counter(db, f"erasures/{tenant}")
        if num_erasures != partition.num_erasures and partition.slots:
            for erased in partition.slots.keys() - db.scalars(sql.select(capsules.c.id).where(_IN_PARTITION), which):
                partition.drop(erased)
        if serial != partition.serial:
            names = "id", "kind", "status", "trust", "valid_from", "expires_at", "text", "entities", "embedder"
            embedding = pgvector.unindexed(size) if self.uses_pgvector else capsules.c.embedding
            changes = sql.select(*capsules.c[names], embedding.label("embedding"))
            for row in db.execute(changes.where(_IN_PARTITION, _INDEXED, capsules.c.serial > partition.serial), which):
                partition.drop(row.id)
                if row.status == "valid" and row.embedder is not None:
                    self._put(partition, row, size)
        partition.serial = serial
        partition.num_erasures = num_erasures
        self._partitions[tenant, subject] = partition
        if len(self._partitions) > MAX_PARTITIONS:
            self._partitions.popitem(last=False)
        return partition

    def _put(self, partition: IndexPartition, row: Row, size: int) -> None:
        terms = [terms_of(entry) for entry in entries(row.text, row.kind)]
        terms[0] |= terms_of(" ".join(entity for entity in row.entities if entity not in row.text))
        opens_s = -math.inf if row.valid_from is None else row.valid_from
        closes_s = math.inf if row.expires_at is None else row.expires_at
        has_vectors = row.embedder == self._embedder and row.embedding is not None
        vectors = row.embedding.reshape(-1, size)[: len(terms)] if has_vectors else None
        partition.add(row.id, hash(content_of(row.text)), row.trust, terms, vectors, (opens_s, closes_s))


def _weigh(terms: Mapping[str, float], partitions: Sequence[IndexPartition]) -> Mapping[str, float]:
    """By BM25's inverse frequency, as shares of 1.

    A term that no capsule has counts as the rarest can, or a match on "the" alone would look like a whole one.
    """
    total = max(sum(partition.num_slots for partition in partitions), 1)
    counts = {term: max(sum(partition.count(term) for partition in partitions), 1) for term in terms}
    rarity = {term: terms[term] * math.log(1 + (total - count + 0.5) / (count + 0.5)) for term, count in counts.items()}
    whole = sum(rarity.values())
    return {term: each / whole for term, each in rarity.items()}
