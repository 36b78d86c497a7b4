"""Nearest embeddings by pgvector's HNSW index, where PostgreSQL has that extension."""

from collections.abc import Collection

import sqlalchemy as sql

from memplane.storage.capsule_tables import Embedding, capsules

MAX_SCANS = 4
_INDEX_LOCK = 0x6D656D76
_LEAST_VERSION = [0, 8]  # Before it, a filter could leave a scan with too few rows.


def prepare(engine: sql.Engine, size: int) -> bool:
    """Make the index for vectors of this size. False if the extension is missing, too old, or not ours to install."""
    if engine.dialect.name != "postgresql":
        return False
    try:
        with engine.begin() as db:
            db.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_INDEX_LOCK})")
            db.exec_driver_sql("CREATE EXTENSION IF NOT EXISTS vector")
            version = db.exec_driver_sql("SELECT extversion FROM pg_extension WHERE extname = 'vector'").scalar_one()
            if list(map(int, version.split(".")[:2])) < _LEAST_VERSION or size > 2000:
                return False
            db.exec_driver_sql(
                f"CREATE INDEX IF NOT EXISTS capsules_by_first_vector_{size} ON capsules USING hnsw "
                f"((embedding[1:{size}]::vector({size})) vector_ip_ops) WHERE cardinality(embedding) >= {size}"
            )
        with engine.begin() as db:  # Apart, since it bars readers until it commits.
            db.exec_driver_sql(f"DROP INDEX IF EXISTS capsules_by_meaning_{size}")  # That of version 0.1.
    except sql.exc.DBAPIError as error:
        if getattr(error.orig, "sqlstate", None) not in ("0A000", "58P01", "42501"):  # Not installed; not allowed.
            raise
        return False
    return True


def unindexed(size: int) -> sql.ColumnElement[Embedding]:
    """A capsule's embedding if it has several entries. HNSW holds only the first."""
    has_several = (capsules.c.kind != "passage") & (sql.func.cardinality(capsules.c.embedding) > size)
    return sql.case((has_several, capsules.c.embedding))


def nearest(
    db: sql.Connection,
    tenant: str,
    subjects: Collection[str],
    embedder: str,
    vector: Embedding,
    limit: int,
    now_s: float,
) -> list[str]:
    """Where copies fill a scan, the next one passes over their texts."""
    size = len(vector)
    db.exec_driver_sql("SET LOCAL hnsw.iterative_scan = relaxed_order")
    query = sql.text(
        f"SELECT id, text FROM capsules WHERE cardinality(embedding) >= {size} AND embedder = :embedder "
        "AND tenant = :tenant AND subject = ANY(:subjects) AND text <> ALL(:seen) "
        "AND coalesce(valid_from, :now) <= :now AND coalesce(expires_at, 'inf') > :now "
        f"ORDER BY embedding[1 : {size}]::vector({size}) <#> CAST(:vector AS vector({size})) LIMIT :limit"
    )
    values = {"embedder": embedder, "tenant": tenant, "subjects": list(subjects), "now": now_s, "limit": limit}
    texts: dict[str, str] = {}
    for _ in range(MAX_SCANS):
        found = db.execute(query, values | {"vector": str(vector.tolist()), "seen": list({*texts.values()})}).all()
        texts |= {row.id: row.text for row in found}
        if len(found) < limit or 2 * len({*texts.values()}) >= limit:
            break
    return list(texts)
