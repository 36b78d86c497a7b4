"""Capsules in a real database, without a cluster."""

import time
import zlib

import numpy as np
import sqlalchemy as sql

from memplane.agents.ledger.quoting import QuotingWorkflows
from memplane.memory import documents, erasure, rows
from memplane.memory.capsule import Author, Correction, ErasureRequest, NewCapsule, NewDocument
from memplane.memory.recall.index import Index
from memplane.memory.store import Store
from memplane.storage.database import connect, open_database

CURATOR = Author("acme", "ops")


class WordEmbedder:
    """A stand-in for the embedding model. It hashes words, and so shows nothing about meaning."""

    name = "words"

    def embed(self, texts):
        vectors = np.full((len(texts), 32), 1e-3, np.float32)
        for vector, text in zip(vectors, texts, strict=True):
            for word in text.lower().split():
                vector[zlib.crc32(word.encode()) % 32] += 1
        return list(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


class Notes:
    """A real store, with short ways to call it."""

    def __init__(self, target, embedder=None):
        self.store = Store(open_database(target), embedder or WordEmbedder(), QuotingWorkflows())
        self.index = Index(self.store.engine, self.store.embedder.name)

    def add(self, text, *sources, author=CURATOR, **fields):
        return self.store.add(author, NewCapsule(text=text, depends_on=list(sources), **fields)).id

    def get(self, capsule_id):
        return rows.as_capsule(self.store.get(CURATOR, capsule_id, None), time.time())

    def statuses(self, *ids):
        return [self.get(each).status for each in ids]

    def correct(self, capsule_id, text, author=CURATOR, **fields):
        seen = self.store.get(author, capsule_id, fields.get("subject"))
        return self.store.correct(author, seen, Correction(text=text, **fields)).receipt

    def document(self, text, name="a.md", **fields):
        return documents.add_document(self.store, CURATOR, NewDocument(name=name, text=text, **fields)).receipt

    def passages(self, document):
        with self.store.engine.connect() as db:
            return [row for row in rows.passages(db, "acme", document) if row.status == "valid"]

    def erase(self, **request):
        erased = erasure.erase(self.store, CURATOR, ErasureRequest(**request)).erased
        erasure.compact(self.store.engine)
        return erased

    def search(self, query, subject="", tenant="acme", limit=10):
        vector = self.store.embedder.embed([query])[0]
        return [each.row.id for each in self.index.search(tenant, subject, query, vector, limit)]


def files_with(folder, marker):
    found = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in found if marker.encode() in path.read_bytes()]


def rows_of(target):
    """Every row of the database, by table."""
    engine = connect(target)
    with engine.connect() as db:
        tables = sql.inspect(db).get_table_names()
        found = {name: [row._asdict() for row in db.exec_driver_sql(f"SELECT * FROM {name}")] for name in tables}
    engine.dispose()
    return found
