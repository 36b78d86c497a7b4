"""Sessions, and the purges of their KV."""

import sqlalchemy as sql
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("purges", sql.Column("branches", sql.JSON, nullable=False, server_default="[]"))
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
