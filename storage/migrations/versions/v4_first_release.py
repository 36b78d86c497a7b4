"""The tables of the first release: workflows, capsules and sessions."""

from typing import Any

import sqlalchemy as sql
from alembic import op

revision = "4"
down_revision = None


def upgrade() -> None:
    _create_workflow_tables()
    _create_capsule_tables()
    _create_session_tables()


def _create_workflow_tables() -> None:
    op.create_table(
        "workflows",
        sql.Column("number", sql.Integer, primary_key=True),
        sql.Column("id", sql.Text, nullable=False),
        sql.Column("tenant", sql.Text, nullable=False),
        sql.Column("key_name", sql.Text),
        sql.Column("idempotency_key", sql.Text),
        sql.Column("submission_digest", sql.Text, nullable=False),
        sql.Column("template", sql.Text, nullable=False),
        sql.Column("task", sql.Text, nullable=False),
        sql.Column("parameters", sql.JSON, nullable=False),
        sql.Column("subject", sql.Text),
        sql.Column("token", sql.Text, nullable=False),
        sql.Column("open", sql.Boolean, nullable=False),
        sql.Column("status", sql.Text, nullable=False),
        sql.Column("steps", sql.JSON, nullable=False),
        sql.Column("result", sql.Text),
        sql.Column("error", sql.Text),
        sql.Column("created_at", sql.BigInteger, nullable=False),
        sql.Column("updated_at", sql.BigInteger, nullable=False),
        sql.Column("uses_agents", sql.Boolean, nullable=False, server_default=sql.false()),
        sql.Column("expires_at", sql.BigInteger),
        sql.Column("num_runs", sql.Integer, nullable=False, server_default="0"),
        sql.Column("woken_at", sql.BigInteger),
        sql.Column("kv", sql.JSON),
        sql.Column("memory", sql.JSON),
        sql.Column("is_erased", sql.Boolean, nullable=False, server_default=sql.false()),
        sql.UniqueConstraint("id", name="workflows_id"),
        sql.UniqueConstraint("tenant", "idempotency_key", name="workflows_idempotency_key"),
        sql.Index("workflows_by_tenant", "tenant", "number"),
        sql.Index("workflows_by_status", "status", "tenant"),
        sql.Index("workflows_by_expiry", "expires_at"),
        sql.Index("workflows_by_waking", "woken_at"),
        sql.Index("workflows_by_subject", "subject"),
    )
    op.create_table(
        "actions",
        sql.Column("number", sql.Integer, primary_key=True),
        sql.Column("id", sql.Text, nullable=False),
        sql.Column("workflow_id", sql.Text, sql.ForeignKey("workflows.id"), nullable=False),
        sql.Column("idempotency_key", sql.Text),
        sql.Column("tool", sql.Text, nullable=False),
        sql.Column("arguments", sql.JSON, nullable=False),
        sql.Column("status", sql.Text, nullable=False),
        sql.Column("claimed_at", sql.BigInteger),
        sql.Column("reason", sql.Text),
        sql.Column("result", sql.JSON),
        sql.Column("decided_by", sql.Text),
        sql.Column("place", sql.Text),
        sql.Column("untrusted", sql.Boolean, nullable=False, server_default=sql.true()),
        sql.Column("proposed_by", sql.Text),
        sql.Column("expires_at", sql.BigInteger),
        sql.Column("approved_by", sql.Text),
        sql.Column("resolved_by", sql.Text),
        sql.Column("counted_digest", sql.Text),
        sql.Column("spent", sql.JSON),
        sql.Column("sender", sql.Text),
        sql.Column("num_sends", sql.Integer, nullable=False, server_default="0"),
        sql.Column("based_on", sql.JSON, nullable=False, server_default="[]"),
        sql.UniqueConstraint("id", name="actions_id"),
        sql.UniqueConstraint("workflow_id", "idempotency_key", name="actions_idempotency_key"),
        sql.Index("actions_by_place", "workflow_id", "place", unique=True),
        sql.Index("actions_by_status", "workflow_id", "status", "number"),
        sql.Index("actions_by_expiry", "expires_at"),
        sql.Index("actions_by_sender", "sender"),
    )
    op.create_table(
        "workflow_events",
        sql.Column("workflow_id", sql.Text, sql.ForeignKey("workflows.id"), primary_key=True),
        sql.Column("number", sql.Integer, primary_key=True, autoincrement=False),
        sql.Column("type", sql.Text, nullable=False),
        sql.Column("data", sql.JSON, nullable=False),
    )
    op.create_table(
        "budgets",
        sql.Column("key", sql.Text, primary_key=True),
        sql.Column("spent", sql.Text, nullable=False),
    )
    op.create_table(
        "audit_heads",
        sql.Column("tenant", sql.Text, primary_key=True),
        sql.Column("number", sql.BigInteger, nullable=False),
        sql.Column("hash", sql.Text, nullable=False),
    )
    op.create_table(
        "audit_entries",
        sql.Column("tenant", sql.Text, primary_key=True),
        sql.Column("number", sql.BigInteger, primary_key=True, autoincrement=False),
        sql.Column("version", sql.Integer, nullable=False),
        sql.Column("at_ms", sql.BigInteger, nullable=False),
        sql.Column("kind", sql.Text, nullable=False),
        sql.Column("event", sql.Text, nullable=False),
        sql.Column("workflow_id", sql.Text, nullable=False),
        sql.Column("action_id", sql.Text),
        sql.Column("actor", sql.Text),
        sql.Column("digest", sql.Text, nullable=False),
        sql.Column("hash", sql.Text, nullable=False),
        sql.Column("salt", sql.Text),
        sql.Column("payload", sql.JSON),
        sql.Index("audit_by_workflow", "workflow_id"),
    )
    op.create_table(
        "workers",
        sql.Column("id", sql.Text, primary_key=True),
        sql.Column("node", sql.Text, nullable=False),
        sql.Column("pid", sql.Integer, nullable=False),
        sql.Column("beats", sql.BigInteger),
    )
    op.create_table(
        "tool_pins",
        sql.Column("tool", sql.Text, primary_key=True),
        sql.Column("description", sql.JSON, nullable=False),
        sql.Column("schema", sql.JSON, nullable=False),
    )


def _create_capsule_tables() -> None:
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
        sql.Column("branches", sql.JSON, nullable=False, server_default="[]"),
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


def _create_session_tables() -> None:
    op.create_table(
        "sessions",
        sql.Column("number", sql.Integer, primary_key=True),
        sql.Column("id", sql.Text, nullable=False),
        sql.Column("tenant", sql.Text, nullable=False),
        sql.Column("subject", sql.Text, nullable=False),
        sql.Column("tag", sql.Text, nullable=False),
        sql.Column("ancestors", sql.JSON, nullable=False),
        sql.Column("family", sql.Text, nullable=False),
        sql.Column("idempotency_key", sql.Text),
        sql.Column("request_digest", sql.Text),
        sql.Column("created_at", sql.Double, nullable=False),
        sql.Column("updated_at", sql.Double, nullable=False),
        sql.Column("revision", sql.Integer, nullable=False),
        sql.Column("holder", sql.Text),
        sql.Column("held_until", sql.Double, nullable=False),
        sql.Column("num_messages", sql.Integer, nullable=False),
        sql.Column("num_chars", sql.Integer, nullable=False),
        sql.Column("model", sql.Text, nullable=False),
        sql.Column("policies", sql.JSON, nullable=False),
        sql.Column("settings", sql.JSON, nullable=False),
        sql.Column("basis", sql.LargeBinary, nullable=False),
        sql.Index("sessions_by_id", "id", unique=True),
        sql.Index("sessions_by_key", "idempotency_key", "tenant", unique=True),
        sql.Index("sessions_by_tenant", "tenant", "number"),
        sql.Index("sessions_by_subject", "subject", "tenant", "number"),
        sql.Index("sessions_by_family", "family"),
    )
    op.create_table(
        "session_messages",
        sql.Column("session_id", sql.Text, primary_key=True),
        sql.Column("number", sql.Integer, primary_key=True, autoincrement=False),
        sql.Column("body", sql.JSON, nullable=False),
        sql.Column("capsules", sql.JSON, nullable=False),
        sql.Column("origin", sql.Text, nullable=False),
    )
    op.create_table(
        "session_directives",
        sql.Column("session_id", sql.Text, primary_key=True),
        sql.Column("number", sql.Integer, primary_key=True, autoincrement=False),
        sql.Column("entry", sql.JSON, nullable=False),
    )
    op.create_table(
        "session_reads",
        sql.Column("session_id", sql.Text, primary_key=True),
        sql.Column("id", sql.Text, primary_key=True),
        sql.Column("version", sql.Integer, primary_key=True, autoincrement=False),
        sql.Column("tenant", sql.Text, nullable=False),
        sql.Column("first_reply", sql.Integer, nullable=False),
        sql.Column("end_reply", sql.Integer, nullable=False),
        sql.Column("is_own", sql.Boolean, nullable=False),
        sql.Index("session_reads_by_capsule", "id", "tenant"),
    )
    op.create_table(
        "session_branches",
        sql.Column("session_id", sql.Text, primary_key=True),
        sql.Column("digest", sql.Text, primary_key=True),
        sql.Column("chunk_keys", sql.LargeBinary, nullable=False),
    )


def _version() -> list[sql.Column[Any]]:
    names = [sql.Column(name, sql.Text, primary_key=True) for name in ("id", "tenant")]
    return [*names, sql.Column("version", sql.Integer, primary_key=True, autoincrement=False)]
