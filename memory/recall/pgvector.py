"""Nearest embeddings by pgvector's HNSW index, where PostgreSQL has that extension."""

from collections.abc import Collection

import sqlalchemy as sql

from memplane.storage.capsule_tables import Embedding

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
                f"CREATE INDEX IF NOT EXISTS capsules_by_meaning_{size} ON capsules "
                f"USING hnsw ((embedding::vector({size})) vector_ip_ops) WHERE cardinality(embedding) = {size}"
            )
    except sql.exc.DBAPIError as error:
        if getattr(error.orig, "sqlstate", None) not in ("0A000", "58P01", "42501"):  # Not installed; not allowed.
            raise
        return False
    return True


def nearest(
    db: sql.Connection,
    tenant: str,
    subjects: Collection[str],
    embedder: str,
    vector: Embedding,
    limit: int,
    now_s: float,
) -> list[str]:
    size = len(vector)
    db.exec_driver_sql("SET LOCAL hnsw.iterative_scan = relaxed_order")
    query = sql.text(
        f"SELECT id FROM capsules WHERE cardinality(embedding) = {size} AND embedder = :embedder AND tenant = :tenant "
        "AND subject = ANY(:subjects) AND coalesce(valid_from, :now) <= :now AND coalesce(expires_at, 'inf') > :now "
        f"ORDER BY embedding::vector({size}) <#> CAST(:vector AS vector({size})) LIMIT :limit"
    )
    values = {"embedder": embedder, "tenant": tenant, "subjects": list(subjects), "now": now_s, "limit": limit}
    return list(db.scalars(query, values | {"vector": str(vector.tolist())}))
