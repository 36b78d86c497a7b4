"""Capsules, purges and erasures, and what workflows have read."""

from typing import Any

import sqlalchemy as sql
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.add_column("workflows", sql.Column("memory", sql.JSON))
    op.add_column("workflows", sql.Column("is_erased", sql.Boolean, nullable=False, server_default=sql.false()))
    op.create_index("workflows_by_subject", "workflows", ["subject"])
    op.add_column("actions", sql.Column("based_on", sql.JSON, nullable=False, server_default="[]"))
    op.create_table(
        "capsules",
        sql.Column("number", sql.Integer, primary_key=True),
        sql.Column("tenant", sql.Text, nullable=False),
        sql.Column("id", sql.Text, nullable=False),
        sql.Column("subject", sql.Text, nullable=False),
        sql.Column("kind", sql.Text, nullable=False),
        sql.Column("version", sql.Integer, nullable=False),
        sql.Column("tag", sql.Text, nullable=False),
        sql.Column("status", sql.Text, nullable=False),
        sql.Column("trust", sql.Text, nullable=False),
        sql.Column("valid_from", sql.Double),
        sql.Column("valid_until", sql.Double),
        sql.Column("expires_at", sql.Double),
        sql.Column("rebuild_at", sql.Double),
        sql.Column("created_at", sql.Double, nullable=False),
        sql.Column("updated_at", sql.Double, nullable=False),
        sql.Column("serial", sql.BigInteger, nullable=False),
        sql.Column("position", sql.Integer),
        sql.Column("idempotency_key", sql.Text),
        sql.Column("request_digest", sql.Text),
        sql.Column("embedder", sql.Text),
        sql.Column("based_on", sql.JSON, nullable=False),
        sql.Column("entities", sql.JSON, nullable=False),
        sql.Column("provenance", sql.JSON, nullable=False),
        sql.Column("text", sql.Text, nullable=False),
        sql.Column("embedding", sql.LargeBinary().with_variant(sql.ARRAY(sql.REAL), "postgresql")),
        sql.Index("capsules_by_id", "tenant", "id", unique=True),
        sql.Index("capsules_by_key", "idempotency_key", "tenant", unique=True),
        sql.Index("capsules_by_subject", "subject", "tenant", "number"),
        sql.Index("capsules_by_serial", "subject", "tenant", "serial"),
        sql.Index("capsules_by_expiry", "expires_at"),
        sql.Index("capsules_by_rebuild", "rebuild_at"),
        sql.Index("capsules_by_embedder", "embedder"),
    )
    op.create_table(
        "capsule_history",
        *_version(),
        sql.Column("capsule", sql.JSON, nullable=False),
    )
    op.create_table(
        "capsule_links",
        *_version(),
        sql.Column("source_id", sql.Text, primary_key=True),
        sql.Column("source_version", sql.Integer, nullable=False),
        sql.Index("capsule_links_by_source", "source_id", "tenant", "id", "version"),
    )
    op.create_table(
        "capsule_reads",
        *_version(),
        sql.Column("workflow_id", sql.Text, primary_key=True),
        sql.Column("action_id", sql.Text, primary_key=True),
    )
    op.create_table(
        "capsule_marks",
        *_version(),
        sql.Column("chunk_keys", sql.LargeBinary, primary_key=True),
        sql.Column("recorded_at", sql.Double, nullable=False),
    )
    op.create_table(
        "capsule_places",
        *_version(),
        sql.Column("root", sql.Text, primary_key=True),
        sql.Column("chunk_keys", sql.LargeBinary, nullable=False),
        sql.Column("first_chunk", sql.Integer, nullable=False),
    )
    op.create_table(
        "purges",
        sql.Column("number", sql.BigInteger, primary_key=True, autoincrement=False),
        sql.Column("chunk_keys", sql.LargeBinary, nullable=False),
        sql.Column("tags", sql.JSON, nullable=False),
        sql.Column("scrubs", sql.Boolean, nullable=False),
        sql.Column("since", sql.Double, nullable=False),
    )
    op.create_table(
        "pool_disks",
        sql.Column("id", sql.Text, primary_key=True),
        sql.Column("node", sql.Text, nullable=False),
        sql.Column("settled", sql.BigInteger, nullable=False),
        sql.Column("left_at", sql.Double),
    )
    op.create_table(
        "erasures",
        sql.Column("id", sql.Text, primary_key=True),
        sql.Column("tenant", sql.Text, nullable=False),
        sql.Column("idempotency_key", sql.Text),
        sql.Column("request_digest", sql.Text),
        sql.Column("purge", sql.BigInteger, nullable=False),
        sql.Column("erased", sql.JSON, nullable=False),
        sql.Column("is_compacted", sql.Boolean, nullable=False),
        sql.Index("erasures_by_key", "idempotency_key", "tenant", unique=True),
        sql.Index("erasures_by_compaction", "is_compacted"),
    )
    op.create_table(
        "counters",
        sql.Column("name", sql.Text, primary_key=True),
        sql.Column("value", sql.BigInteger, nullable=False),
    )


def _version() -> list[sql.Column[Any]]:
    names = [sql.Column(name, sql.Text, primary_key=True) for name in ("id", "tenant")]
    return [*names, sql.Column("version", sql.Integer, primary_key=True, autoincrement=False)]
