"""Adds the tables of stored responses, and sessions that expire."""

import sqlalchemy as sql
from alembic import op

revision = "6"
down_revision = "5"


def upgrade() -> None:
    op.add_column("sessions", sql.Column("expires_at", sql.Double))
    op.create_index("sessions_by_expiry", "sessions", ["expires_at"])
    op.create_table(
        "responses",
        sql.Column("id", sql.Text, primary_key=True),
        sql.Column("session_id", sql.Text, nullable=False),
        sql.Column("number", sql.Integer, nullable=False),
        sql.Column("history_digest", sql.Text),
        sql.Column("body", sql.JSON, nullable=False),
    )
    op.create_index("responses_by_session", "responses", ["session_id", "number"])
    op.create_index("responses_by_history", "responses", ["history_digest"])
    op.create_table(
        "response_items",
        sql.Column("session_id", sql.Text, primary_key=True),
        sql.Column("number", sql.Integer, primary_key=True, autoincrement=False),
        sql.Column("position", sql.Integer, primary_key=True, autoincrement=False),
        sql.Column("id", sql.Text, nullable=False),
        sql.Column("item", sql.JSON, nullable=False),
    )
    op.create_index("response_items_by_id", "response_items", ["id"])
