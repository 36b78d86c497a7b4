"""Opens the SQL database at the newest migration."""

from pathlib import Path
from typing import Any

import sqlalchemy as sql
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.dialects import postgresql, sqlite

LOCK_WAIT_S = 60
FROZEN_CLIENT_S = 10
OUTAGES = (sql.exc.OperationalError, sql.exc.InterfaceError, sql.exc.InternalError)
OUTAGE_PAUSE_S = 1.0
_MIGRATION_LOCK = 0x6D656D70


class DatabaseError(Exception):
    """The database cannot be used. The message gives the cause and the fix."""


def connect(target: Path | str) -> sql.Engine:
    """An engine for a SQLite file or a PostgreSQL URL."""
    if isinstance(target, str):
        url = sql.make_url(target).set(drivername="postgresql+psycopg")
        # Without this limit, a frozen worker would hold its locks for ever.
        options = f"{url.query.get('options', '')} -c idle_in_transaction_session_timeout={FROZEN_CLIENT_S}s"
        settings = {"connect_timeout": 10, "options": options}
        return sql.create_engine(url, connect_args=settings, pool_pre_ping=True, hide_parameters=True)
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    target.touch(mode=0o600)
    url = sql.URL.create("sqlite", database=str(target))
    engine = sql.create_engine(url, connect_args={"timeout": LOCK_WAIT_S}, hide_parameters=True)

    @sql.event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        # A claim must be on disk before its call is sent, hence FULL.
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON")

    return engine


def open_database(target: Path | str) -> sql.Engine:
    """Connect, creating and migrating the tables as needed."""
    engine, is_file = connect(target), isinstance(target, Path)
    name = target if is_file else f"The database {engine.url.database}"
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    try:
        with engine.begin() as connection:
            # One migrator at a time. SQLite's driver would otherwise also commit each table alone.
            connection.exec_driver_sql(
                "BEGIN IMMEDIATE" if is_file else f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"
            )
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except CommandError as error:
        raise DatabaseError(f"{name} was written by a newer memplane ({error}). Upgrade memplane.") from None
    except sql.exc.DBAPIError as error:
        cause = str(error.orig).partition("\n")[0]
        fix = "Restore it, or move it away" if is_file else "Start PostgreSQL and create it, or correct `database`"
        raise DatabaseError(f"{name} cannot be opened: {cause}. {fix}.") from None
    return engine


def upsert(db: sql.Connection, table: sql.Table, row: dict[str, Any], *, replace: bool = True) -> None:
    """Insert the row. If its primary key is taken, replace that row or leave it."""
    insert = (sqlite if db.dialect.name == "sqlite" else postgresql).insert(table).values(row)
    key = list(table.primary_key)
    db.execute(
        insert.on_conflict_do_update(index_elements=key, set_=row) if replace else insert.on_conflict_do_nothing()
    )
