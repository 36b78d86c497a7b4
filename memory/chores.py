"""Which of memory's background chores have work, in one query."""

from typing import NamedTuple

import sqlalchemy as sql

from memplane.memory.recall.embedder import signature
from memplane.storage.capsule_tables import capsules, counters, erasures
from memplane.storage.session_tables import sessions

PURGE_COUNTER = "purges"
_NOW = sql.bindparam("now_s", type_=sql.Double)
_EMBEDDER = sql.bindparam("embedder_name", type_=sql.Text)
HAS_EXPIRED = (capsules.c.expires_at <= _NOW) & (capsules.c.valid_until <= _NOW)
LACKS_EMBEDDING = (capsules.c.embedder < _EMBEDDER) | (capsules.c.embedder > _EMBEDDER)  # So that it uses the index.
AWAITS_REBUILD = capsules.c.rebuild_at <= _NOW
AWAITS_ERASURE = capsules.c.erase_at <= _NOW
SESSION_HAS_EXPIRED = (sessions.c.expires_at <= _NOW) & (sessions.c.held_until <= _NOW)
_CONDITIONS = (
    HAS_EXPIRED,
    LACKS_EMBEDDING,
    AWAITS_REBUILD,
    AWAITS_ERASURE,
    SESSION_HAS_EXPIRED,
    ~erasures.c.is_compacted,
)
_DUE = sql.select(
    *(sql.exists().where(each) for each in _CONDITIONS),
    sql.func.coalesce(sql.select(counters.c.value).filter_by(name=PURGE_COUNTER).scalar_subquery(), 0),
)


class Due(NamedTuple):
    expiry: bool
    embedding: bool
    rebuild: bool
    erasure: bool
    session_expiry: bool
    compaction: bool
    latest_purge: int


def find_due(engine: sql.Engine, embedder_name: str, now_s: float) -> Due:
    with engine.connect() as db:
        return Due._make(db.execute(_DUE, {"now_s": now_s, "embedder_name": signature(embedder_name)}).one())
