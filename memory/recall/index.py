"""Finds valid capsules by their words and their meaning together. An index only proposes; SQL has the last word."""

import math
import threading
import time
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import sqlalchemy as sql

from memplane.memory import rows
from memplane.memory.recall import pgvector
from memplane.memory.recall.shelf import Shelf, words_of
from memplane.storage.capsule_tables import Embedding, capsules
from memplane.storage.database import Row, read_counter

MEANING_SHARE = 0.6
MAX_QUERY_WORDS = 32
MAX_QUERY_CHARS = 20_000
MAX_SHELVES = 4096
_INDEXED = capsules.c.kind.not_in(rows.NOT_RECALLED)
_ON_SHELF = (capsules.c.subject == sql.bindparam("subject")) & (capsules.c.tenant == sql.bindparam("tenant"))
_WHOLE = capsules.select().where(
    capsules.c.tenant == sql.bindparam("tenant"), capsules.c.id.in_(sql.bindparam("ids", expanding=True))
)


class Found(NamedTuple):
    row: Row
    relevance: float


class Index:
    """Its calls block, and may come on any thread."""

    def __init__(self, engine: sql.Engine, embedder: str) -> None:
        self._engine, self._embedder = engine, embedder
        self._preparing = threading.Lock()
        self._locks: dict[str, threading.Lock] = {}  # By tenant, since loading a large shelf takes seconds.
        self._shelves: OrderedDict[tuple[str, str], Shelf] = OrderedDict()
        self.uses_pgvector: bool | None = None

    def search(self, tenant: str, subject: str, query: str, vector: Embedding, limit: int) -> list[Found]:
        """The most relevant first, among the shared capsules and the subject's."""
        subjects, now_s, ids = {"", subject}, time.time(), []
        with self._preparing:
            if self.uses_pgvector is None:
                self.uses_pgvector = pgvector.prepare(self._engine, len(vector))
        with self._locks.setdefault(tenant, threading.Lock()):
            with self._engine.connect() as db:
                shelves = [self._shelf(db, tenant, each) for each in subjects]
            weights = _weigh(words_of(query[:MAX_QUERY_CHARS]), shelves)
            for shelf in shelves:
                ids += shelf.best(
                    weights, np.float32(MEANING_SHARE) * vector, limit * (4 if self.uses_pgvector else 1), now_s
                )
        with self._engine.connect() as db:
            if self.uses_pgvector:
                ids += pgvector.nearest(db, tenant, subjects, self._embedder, vector, 4 * limit, now_s)
            candidates = db.execute(_WHOLE, {"tenant": tenant, "ids": ids}).all()
        found, now_s = [], time.time()
        for row in candidates:
            if row.subject in subjects and rows.status_of(row, now_s) == "valid":
                meaning = float(row.embedding @ vector) if row.embedder == self._embedder else 0.0
                words = words_of(row.text, row.entities).intersection(weights) if weights else ()
                found.append(Found(row, MEANING_SHARE * meaning + sum(weights[word] for word in words)))
        return sorted(found, key=lambda each: (-each.relevance, each.row.number))[:limit]

    def embedding(self, tenant: str, capsule_id: str) -> Embedding | None:
        query = sql.select(capsules.c.embedding).filter_by(tenant=tenant, id=capsule_id)
        with self._engine.connect() as db:
            return db.scalar(query.where(capsules.c.embedder + "" == self._embedder))

    def _shelf(self, db: sql.Connection, tenant: str, subject: str) -> Shelf:
        """Up to date with every revision so far."""
        shelf, which = self._shelves.pop((tenant, subject), None), {"tenant": tenant, "subject": subject}
        if shelf is None or shelf.num_slots > 2 * len(shelf.slots) + 1000:
            shelf = Shelf()
        serial, num_erasures = (read_counter(db, f"{name}/{tenant}") for name in ("revisions", "erasures"))
        if num_erasures != shelf.num_erasures and shelf.slots:
            for erased in shelf.slots.keys() - db.scalars(sql.select(capsules.c.id).where(_ON_SHELF), which):
                shelf.drop(erased)
        if serial != shelf.serial:
            columns = capsules.c["id", "status", "valid_from", "expires_at", "text", "entities", "embedder"]
            embedding = sql.null() if self.uses_pgvector else capsules.c.embedding
            changes: sql.Executable = sql.select(*columns, embedding).where(
                _ON_SHELF, _INDEXED, capsules.c.serial > shelf.serial
            )
            for capsule_id, status, opens_s, closes_s, text, entities, embedder, vector in db.execute(changes, which):
                shelf.drop(capsule_id)
                if status == "valid" and embedder is not None:
                    window = -math.inf if opens_s is None else opens_s, math.inf if closes_s is None else closes_s
                    shelf.add(
                        capsule_id, words_of(text, entities), vector if embedder == self._embedder else None, window
                    )
        shelf.serial, shelf.num_erasures = serial, num_erasures
        self._shelves[tenant, subject] = shelf
        if len(self._shelves) > MAX_SHELVES:
            self._shelves.popitem(last=False)
        return shelf


def _weigh(words: set[str], shelves: list[Shelf]) -> dict[str, float]:
    """The rarest words that any capsule has, by BM25's inverse frequency. Together they weigh what meaning does not."""
    total = sum(shelf.num_slots for shelf in shelves)
    counts = {word: sum(shelf.count(word) for shelf in shelves) for word in words}
    rarity = {word: math.log(1 + (total - count + 0.5) / (count + 0.5)) for word, count in counts.items()}
    known = sorted((word for word in words if counts[word]), key=lambda word: (counts[word], word))[:MAX_QUERY_WORDS]
    # Words that no capsule has count too, or a match on "the" alone would look like a whole one.
    whole = sum(rarity[word] for word in known) + min(len(words) - len(known), MAX_QUERY_WORDS // 4) * math.log(
        1 + total
    )
    return {word: (1 - MEANING_SHARE) * rarity[word] / whole for word in known}
