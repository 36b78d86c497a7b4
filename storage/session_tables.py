"""The SQL tables of sessions. A change here needs a migration."""

from typing import Any

import sqlalchemy as sql

from memplane.storage.workflow_tables import Text, metadata


def _session() -> sql.Column[Any]:
    return sql.Column("session_id", Text, primary_key=True)


sessions = sql.Table(
    "sessions",
    metadata,
    sql.Column("number", sql.Integer, primary_key=True),
    sql.Column("id", Text, nullable=False),
    sql.Column("tenant", Text, nullable=False),
    sql.Column("subject", Text, nullable=False),
    sql.Column("tag", Text, nullable=False),  # Names its blocks in the engines.
    sql.Column("ancestors", sql.JSON, nullable=False),  # Its parent is the last.
    sql.Column("family", Text, nullable=False),
    sql.Column("idempotency_key", Text),
    sql.Column("request_digest", Text),
    sql.Column("created_at", sql.Double, nullable=False),
    sql.Column("updated_at", sql.Double, nullable=False),
    sql.Column("revision", sql.Integer, nullable=False),
    sql.Column("holder", Text),  # The turn that has it, until `held_until`.
    sql.Column("held_until", sql.Double, nullable=False),
    sql.Column("num_messages", sql.Integer, nullable=False),
    sql.Column("num_chars", sql.Integer, nullable=False),
    sql.Column("model", Text, nullable=False),
    sql.Column("policies", sql.JSON, nullable=False),
    sql.Column("settings", sql.JSON, nullable=False),
    sql.Column("basis", sql.LargeBinary, nullable=False),  # A CachedPrompt, as JSON.
    sql.Column("expires_at", sql.Double),
    sql.Index("sessions_by_expiry", "expires_at"),
    sql.Index("sessions_by_id", "id", unique=True),
    sql.Index("sessions_by_key", "idempotency_key", "tenant", unique=True),
    sql.Index("sessions_by_tenant", "tenant", "number"),
    sql.Index("sessions_by_subject", "subject", "tenant", "number"),
    sql.Index("sessions_by_model", "model", "tenant", "number"),
    sql.Index("sessions_by_family", "family"),
)

messages = sql.Table(
    "session_messages",
    metadata,
    _session(),
    sql.Column("number", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("body", sql.JSON, nullable=False),
    sql.Column("capsules", sql.JSON, nullable=False),
    sql.Column("origin", Text, nullable=False),
)

directives = sql.Table(
    "session_directives",
    metadata,
    _session(),
    sql.Column("number", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("entry", sql.JSON, nullable=False),
)

reads = sql.Table(
    "session_reads",
    metadata,
    _session(),
    sql.Column("id", Text, primary_key=True),
    sql.Column("version", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("tenant", Text, nullable=False),
    sql.Column("first_reply", sql.Integer, nullable=False),
    sql.Column("end_reply", sql.Integer, nullable=False),
    sql.Column("is_own", sql.Boolean, nullable=False),
    sql.Index("session_reads_by_capsule", "id", "tenant"),
)

branches = sql.Table(
    "session_branches",
    metadata,
    _session(),
    sql.Column("digest", Text, primary_key=True),
    sql.Column("chunk_keys", sql.LargeBinary, nullable=False),  # As `Purge.branches` takes them.
)

# Of the Responses API. `number` is that of the reply among its session's messages.
responses = sql.Table(
    "responses",
    metadata,
    sql.Column("id", Text, primary_key=True),
    sql.Column("session_id", Text, nullable=False),
    sql.Column("number", sql.Integer, nullable=False),
    sql.Column("history_digest", Text),  # Finds it for a caller who sends all those messages again.
    sql.Column("body", sql.JSON, nullable=False),  # Without its output.
    sql.Index("responses_by_session", "session_id", "number"),
    sql.Index("responses_by_history", "history_digest"),
)

output_items = sql.Table(
    "response_items",
    metadata,
    _session(),
    sql.Column("number", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("position", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("id", Text, nullable=False),
    sql.Column("item", sql.JSON, nullable=False),
    sql.Index("response_items_by_id", "id"),
)
