"""Runs that resume, approvals, budgets, the audit log, workers and pinned tools."""

import sqlalchemy as sql
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    _add_columns()
    _add_tables()
    # Revision 1 kept too little of a workflow under way to resume it. Those that wait for a caller live on.
    op.execute(
        """UPDATE actions SET status = 'in_doubt', decided_by = 'ledger',
        reason = 'The worker stopped while the call was under way. Check at the tool whether it took effect.'
        WHERE status = 'pending' AND claimed_at IS NOT NULL"""
    )
    op.execute(
        """UPDATE actions SET status = 'denied', decided_by = 'ledger',
        reason = 'The workflow ended before the call was sent.' WHERE status = 'pending'"""
    )
    op.execute(
        """UPDATE workflows SET status = 'failed',
        error = 'The worker stopped before the workflow ended. Check its actions, then submit it again.'
        WHERE status IN ('queued', 'running')"""
    )
    op.execute("UPDATE workflows SET expires_at = created_at + 86400 WHERE status = 'waiting'")
    op.execute("UPDATE actions SET num_sends = 1 WHERE claimed_at IS NOT NULL")
    op.execute("INSERT INTO audit_heads SELECT DISTINCT tenant, 0, '' FROM workflows")


def _add_columns() -> None:
    op.add_column("workflows", sql.Column("uses_agents", sql.Boolean, nullable=False, server_default=sql.false()))
    op.add_column("workflows", sql.Column("expires_at", sql.BigInteger))
    op.add_column("workflows", sql.Column("num_runs", sql.Integer, nullable=False, server_default="0"))
    op.add_column("workflows", sql.Column("woken_at", sql.BigInteger))
    op.add_column("workflows", sql.Column("kv", sql.JSON))
    op.create_index("workflows_by_expiry", "workflows", ["expires_at"])
    op.create_index("workflows_by_waking", "workflows", ["woken_at"])
    op.add_column("actions", sql.Column("place", sql.Text))
    op.add_column("actions", sql.Column("untrusted", sql.Boolean, nullable=False, server_default=sql.true()))
    op.add_column("actions", sql.Column("proposed_by", sql.Text))
    op.add_column("actions", sql.Column("expires_at", sql.BigInteger))
    op.add_column("actions", sql.Column("approved_by", sql.Text))
    op.add_column("actions", sql.Column("resolved_by", sql.Text))
    op.add_column("actions", sql.Column("counted_digest", sql.Text))
    op.add_column("actions", sql.Column("spent", sql.JSON))
    op.add_column("actions", sql.Column("sender", sql.Text))
    op.add_column("actions", sql.Column("num_sends", sql.Integer, nullable=False, server_default="0"))
    op.create_index("actions_by_place", "actions", ["workflow_id", "place"], unique=True)
    op.create_index("actions_by_status", "actions", ["workflow_id", "status", "number"])
    op.create_index("actions_by_expiry", "actions", ["expires_at"])
    op.create_index("actions_by_sender", "actions", ["sender"])


def _add_tables() -> None:
    op.create_table(
        "budgets", sql.Column("key", sql.Text, primary_key=True), sql.Column("spent", sql.Text, nullable=False)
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
