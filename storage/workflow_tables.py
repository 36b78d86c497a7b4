"""The SQL tables of workflows. A change here needs a migration."""

from typing import Any

import sqlalchemy as sql


class Text(sql.TypeDecorator[str]):
    """PostgreSQL's text cannot hold a NUL."""

    impl = sql.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        return value and value.replace("\0", "\ufffd")


metadata = sql.MetaData()

workflows = sql.Table(
    "workflows",
    metadata,
    sql.Column("number", sql.Integer, primary_key=True),
    sql.Column("id", Text, nullable=False),
    sql.Column("tenant", Text, nullable=False),
    sql.Column("key_name", Text),
    sql.Column("idempotency_key", Text),
    sql.Column("submission_digest", Text, nullable=False),
    sql.Column("template", Text, nullable=False),
    sql.Column("task", Text, nullable=False),
    sql.Column("parameters", sql.JSON, nullable=False),
    sql.Column("subject", Text),
    sql.Column("token", Text, nullable=False),
    sql.Column("open", sql.Boolean, nullable=False),
    sql.Column("status", Text, nullable=False),
    sql.Column("steps", sql.JSON, nullable=False),
    sql.Column("result", Text),
    sql.Column("error", Text),
    sql.Column("created_at", sql.BigInteger, nullable=False),
    sql.Column("updated_at", sql.BigInteger, nullable=False),
    sql.Column("uses_agents", sql.Boolean, nullable=False, server_default=sql.false()),
    sql.Column("expires_at", sql.BigInteger),  # Cleared when it ends.
    sql.Column("num_runs", sql.Integer, nullable=False, server_default="0"),
    sql.Column("woken_at", sql.BigInteger),  # Set until DBOS has the latest run.
    sql.Column("kv", sql.JSON),  # By model: where the pool holds its transcript.
    sql.Column("memory", sql.JSON),  # The capsules that its agents have before them, and how often that has changed.
    sql.Column("is_erased", sql.Boolean, nullable=False, server_default=sql.false()),
    sql.UniqueConstraint("id", name="workflows_id"),
    sql.UniqueConstraint("tenant", "idempotency_key", name="workflows_idempotency_key"),
    sql.Index("workflows_by_tenant", "tenant", "number"),
    sql.Index("workflows_by_status", "status", "tenant"),
    sql.Index("workflows_by_expiry", "expires_at"),
    sql.Index("workflows_by_waking", "woken_at"),
    sql.Index("workflows_by_subject", "subject"),
    sql.Index("workflows_by_template", "template", "tenant", "number"),
)

actions = sql.Table(
    "actions",
    metadata,
    sql.Column("number", sql.Integer, primary_key=True),
    sql.Column("id", Text, nullable=False),
    sql.Column("workflow_id", Text, sql.ForeignKey("workflows.id"), nullable=False),
    sql.Column("idempotency_key", Text),
    sql.Column("tool", Text, nullable=False),
    sql.Column("arguments", sql.JSON, nullable=False),
    sql.Column("status", Text, nullable=False),
    sql.Column("claimed_at", sql.BigInteger),  # Committed before the call is sent, and never cleared.
    sql.Column("reason", Text),
    sql.Column("result", sql.JSON),
    sql.Column("decided_by", Text),
    sql.Column("place", Text),  # In the agents' work, or in the submission's list.
    sql.Column("untrusted", sql.Boolean, nullable=False, server_default=sql.true()),
    sql.Column("proposed_by", Text),
    sql.Column("expires_at", sql.BigInteger),  # Set while it awaits approval.
    sql.Column("approved_by", Text),
    sql.Column("resolved_by", Text),
    sql.Column("counted_digest", Text),  # The call as it was when it first counted against the limits.
    sql.Column("spent", sql.JSON),  # By budget.
    sql.Column("sender", Text),  # The worker that is sending it at this moment.
    sql.Column("num_sends", sql.Integer, nullable=False, server_default="0"),
    sql.Column("based_on", sql.JSON, nullable=False, server_default="[]"),
    sql.UniqueConstraint("id", name="actions_id"),
    sql.UniqueConstraint("workflow_id", "idempotency_key", name="actions_idempotency_key"),
    sql.Index("actions_by_place", "workflow_id", "place", unique=True),
    sql.Index("actions_by_status", "workflow_id", "status", "number"),
    sql.Index("actions_across_workflows", "status", "number"),
    sql.Index("actions_by_expiry", "expires_at"),
    sql.Index("actions_by_sender", "sender"),
)

events = sql.Table(
    "workflow_events",
    metadata,
    sql.Column("workflow_id", Text, sql.ForeignKey("workflows.id"), primary_key=True),
    sql.Column("number", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("type", Text, nullable=False),
    sql.Column("data", sql.JSON, nullable=False),
)

budgets = sql.Table(
    "budgets",
    metadata,
    sql.Column("key", Text, primary_key=True),
    sql.Column("spent", Text, nullable=False),  # A decimal, which SQLite could not sum exactly.
)

audit_heads = sql.Table(
    "audit_heads",
    metadata,
    sql.Column("tenant", Text, primary_key=True),
    sql.Column("number", sql.BigInteger, nullable=False),
    sql.Column("hash", Text, nullable=False),
)

audit_entries = sql.Table(
    "audit_entries",
    metadata,
    sql.Column("tenant", Text, primary_key=True),
    sql.Column("number", sql.BigInteger, primary_key=True, autoincrement=False),
    sql.Column("version", sql.Integer, nullable=False),
    sql.Column("at_ms", sql.BigInteger, nullable=False),
    sql.Column("kind", Text, nullable=False),
    sql.Column("event", Text, nullable=False),
    sql.Column("workflow_id", Text, nullable=False),
    sql.Column("action_id", Text),
    sql.Column("actor", Text),
    sql.Column("digest", Text, nullable=False),
    sql.Column("hash", Text, nullable=False),
    sql.Column("salt", Text),
    sql.Column("payload", sql.JSON(none_as_null=True)),
    sql.Index("audit_by_workflow", "workflow_id"),
)

workers = sql.Table(
    "workers",
    metadata,
    sql.Column("id", Text, primary_key=True),
    sql.Column("node", Text, nullable=False),
    sql.Column("pid", sql.Integer, nullable=False),
    sql.Column("beats", sql.BigInteger),  # None once it has left, or been taken for dead.
)

tool_pins = sql.Table(
    "tool_pins",
    metadata,
    sql.Column("tool", Text, primary_key=True),
    sql.Column("description", sql.JSON, nullable=False),
    sql.Column("schema", sql.JSON, nullable=False),
)
