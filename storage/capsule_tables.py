"""The SQL tables of memory. A change here needs a migration."""

from typing import Any

import numpy as np
import sqlalchemy as sql
from numpy.typing import NDArray

from memplane.storage.workflow_tables import Text, metadata

Embedding = NDArray[np.float32]


class Vector(sql.TypeDecorator[Embedding]):
    """On PostgreSQL an array, which pgvector can index where it is installed."""

    impl = sql.LargeBinary
    cache_ok = True

    def load_dialect_impl(self, dialect: sql.Dialect) -> Any:
        return dialect.type_descriptor(sql.LargeBinary() if dialect.name == "sqlite" else sql.ARRAY(sql.REAL))

    def process_bind_param(self, value: Embedding | None, dialect: sql.Dialect) -> Any:
        return None if value is None else value.astype("<f4").tobytes() if dialect.name == "sqlite" else value.tolist()

    def process_result_value(self, value: Any, dialect: sql.Dialect) -> Embedding | None:
        if value is None:
            return None
        return np.frombuffer(value, "<f4") if dialect.name == "sqlite" else np.array(value, np.float32)


def _version() -> list[sql.Column[Any]]:
    names = [sql.Column(name, Text, primary_key=True) for name in ("id", "tenant")]
    return [*names, sql.Column("version", sql.Integer, primary_key=True, autoincrement=False)]


capsules = sql.Table(
    "capsules",
    metadata,
    sql.Column("number", sql.Integer, primary_key=True),
    sql.Column("tenant", Text, nullable=False),
    sql.Column("id", Text, nullable=False),
    sql.Column("subject", Text, nullable=False),  # Empty if it is shared.
    sql.Column("kind", Text, nullable=False),
    sql.Column("version", sql.Integer, nullable=False),
    sql.Column("tag", Text, nullable=False),  # Stands before this version in prompts.
    sql.Column("status", Text, nullable=False),
    sql.Column("trust", Text, nullable=False),
    sql.Column("valid_from", sql.Double),
    sql.Column("valid_until", sql.Double),
    sql.Column("expires_at", sql.Double),  # While it is valid: the end of its own window, or of a source's.
    sql.Column("rebuild_at", sql.Double),  # While it is a stale summary.
    sql.Column("created_at", sql.Double, nullable=False),
    sql.Column("updated_at", sql.Double, nullable=False),
    sql.Column("serial", sql.BigInteger, nullable=False),  # Of the tenant's last revision that changed it.
    sql.Column("position", sql.Integer),
    sql.Column("idempotency_key", Text),
    sql.Column("request_digest", Text),
    sql.Column("embedder", Text),  # The model's name. Empty until it is embedded; null if it is never recalled.
    sql.Column("based_on", sql.JSON, nullable=False),
    sql.Column("entities", sql.JSON, nullable=False),
    sql.Column("provenance", sql.JSON, nullable=False),
    sql.Column("text", Text, nullable=False),
    sql.Column("embedding", Vector),
    sql.Column("is_unshared", sql.Boolean, nullable=False, server_default=sql.false()),
    sql.Column("erase_at", sql.Double),  # Of a transcript that no session owns.
    sql.Index("capsules_by_kind", "kind", "subject", "tenant"),
    sql.Index("capsules_by_erasure", "erase_at"),
    sql.Index("capsules_by_id", "tenant", "id", unique=True),
    sql.Index("capsules_by_key", "idempotency_key", "tenant", unique=True),
    sql.Index("capsules_by_subject", "subject", "tenant", "number"),
    sql.Index("capsules_by_status", "status", "tenant", "number"),
    sql.Index("capsules_by_serial", "subject", "tenant", "serial"),
    sql.Index("capsules_by_expiry", "expires_at"),
    sql.Index("capsules_by_rebuild", "rebuild_at"),
    sql.Index("capsules_by_embedder", "embedder"),
)

history = sql.Table(
    "capsule_history",
    metadata,
    *_version(),
    sql.Column("capsule", sql.JSON, nullable=False),
)

links = sql.Table(
    "capsule_links",
    metadata,
    *_version(),
    sql.Column("source_id", Text, primary_key=True),
    sql.Column("source_version", sql.Integer, nullable=False),
    sql.Index("capsule_links_by_source", "source_id", "tenant", "id", "version"),
)

reads = sql.Table(
    "capsule_reads",
    metadata,
    *_version(),
    sql.Column("workflow_id", Text, primary_key=True),
    sql.Column("action_id", Text, primary_key=True),  # Empty where the agents read it.
)

marks = sql.Table(
    "capsule_marks",
    metadata,
    *_version(),
    sql.Column("chunk_keys", sql.LargeBinary, primary_key=True),  # Of one chunk's parts. Empty if the pool holds none.
    sql.Column("recorded_at", sql.Double, nullable=False),
)

places = sql.Table(
    "capsule_places",
    metadata,
    *_version(),
    sql.Column("root", Text, primary_key=True),
    sql.Column("chunk_keys", sql.LargeBinary, nullable=False),  # Of its latest new prompt, as far as its end.
    sql.Column("first_chunk", sql.Integer, nullable=False),
)

purges = sql.Table(
    "purges",
    metadata,
    sql.Column("number", sql.BigInteger, primary_key=True, autoincrement=False),
    sql.Column("chunk_keys", sql.LargeBinary, nullable=False),
    sql.Column("tags", sql.JSON, nullable=False),
    sql.Column("scrubs", sql.Boolean, nullable=False),
    sql.Column("since", sql.Double, nullable=False),  # None of its KV is older.
    sql.Column("branches", sql.JSON, nullable=False),  # The keys of each, in hexadecimal.
    sql.Column("logged_at", sql.Double, nullable=False, server_default="0"),
)

pool_disks = sql.Table(
    "pool_disks",
    metadata,
    sql.Column("id", Text, primary_key=True),
    sql.Column("node", Text, nullable=False),
    sql.Column("settled", sql.BigInteger, nullable=False),  # The last purge that it is known to have taken.
    sql.Column("left_at", sql.Double),
)

erasures = sql.Table(
    "erasures",
    metadata,
    sql.Column("id", Text, primary_key=True),
    sql.Column("tenant", Text, nullable=False),
    sql.Column("idempotency_key", Text),  # Its digest. The key itself salts `request_digest`.
    sql.Column("request_digest", Text),
    sql.Column("purge", sql.BigInteger, nullable=False),
    sql.Column("erased", sql.JSON, nullable=False),
    sql.Column("is_compacted", sql.Boolean, nullable=False),
    sql.Column("redacted", sql.JSON, nullable=False, server_default="[]"),
    sql.Index("erasures_by_key", "idempotency_key", "tenant", unique=True),
    sql.Index("erasures_by_compaction", "is_compacted"),
)

counters = sql.Table(
    "counters",
    metadata,
    sql.Column("name", Text, primary_key=True),
    sql.Column("value", sql.BigInteger, nullable=False),
)
