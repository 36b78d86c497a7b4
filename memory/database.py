"""The SQL database: its tables, and opening it at the newest migration."""

from pathlib import Path
from typing import Any

import sqlalchemy as sql
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

metadata = sql.MetaData()

workflows = sql.Table(
    "workflows",
    metadata,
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

actions = sql.Table(
    "actions",
    metadata,
    sql.Column("number", sql.Integer, primary_key=True),
    sql.Column("id", sql.Text, nullable=False),
    sql.Column("workflow_id", sql.Text, sql.ForeignKey("workflows.id"), nullable=False),
    sql.Column("idempotency_key", sql.Text),
    sql.Column("tool", sql.Text, nullable=False),
    sql.Column("arguments", sql.JSON, nullable=False),
    sql.Column("status", sql.Text, nullable=False),
    sql.Column("claimed_at", sql.BigInteger),  # Committed before the call is sent, and never cleared.
    sql.Column("reason", sql.Text),
    sql.Column("result", sql.JSON),
    sql.Column("decided_by", sql.Text),
    sql.UniqueConstraint("id", name="actions_id"),
    sql.UniqueConstraint("workflow_id", "idempotency_key", name="actions_idempotency_key"),
)

events = sql.Table(
    "workflow_events",
    metadata,
    sql.Column("workflow_id", sql.Text, sql.ForeignKey("workflows.id"), primary_key=True),
    sql.Column("number", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("type", sql.Text, nullable=False),
    sql.Column("data", sql.JSON, nullable=False),
)


class DatabaseError(Exception):
    """The database cannot be used. The message gives the cause and the fix."""


def open_database(path: Path) -> sql.Engine:
    """Open the SQLite file, creating and migrating it as needed."""
    path.touch(mode=0o600)
    engine = sql.create_engine(sql.URL.create("sqlite", database=str(path)), hide_parameters=True)

    @sql.event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        # A claim must be on disk before its call is sent, hence FULL.
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON")

    config = Config()
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    try:
        with engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # The driver would otherwise commit each table alone.
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except CommandError as error:
        raise DatabaseError(f"{path} was written by a newer memplane ({error}). Upgrade memplane.") from None
    except sql.exc.DBAPIError as error:
        raise DatabaseError(f"{path} cannot be opened: {error.orig}. Restore it, or move it away.") from None
    return engine
