"""Workflows, their actions and their events."""

import sqlalchemy as sql
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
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
        sql.UniqueConstraint("id", name="workflows_id"),
        sql.UniqueConstraint("tenant", "idempotency_key", name="workflows_idempotency_key"),
        sql.Index("workflows_by_tenant", "tenant", "number"),
        sql.Index("workflows_by_status", "status", "tenant"),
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
        sql.UniqueConstraint("id", name="actions_id"),
        sql.UniqueConstraint("workflow_id", "idempotency_key", name="actions_idempotency_key"),
    )
    op.create_table(
        "workflow_events",
        sql.Column("workflow_id", sql.Text, sql.ForeignKey("workflows.id"), primary_key=True),
        sql.Column("number", sql.Integer, primary_key=True, autoincrement=False),
        sql.Column("type", sql.Text, nullable=False),
        sql.Column("data", sql.JSON, nullable=False),
    )
