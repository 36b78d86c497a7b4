"""Opens the SQL database at the newest migration."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sql
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.dialects import postgresql, sqlite

from memplane.storage import postgres
from memplane.storage.capsule_tables import counters
from memplane.storage.workflow_tables import audit_heads
from memplane.wire.errors import ApiError

T = TypeVar("T")
Row = sql.Row[*tuple[Any, ...]]
VALUES_PER_QUERY = 2000
LOCK_WAIT_S = 60
OUTAGES = (sql.exc.OperationalError, sql.exc.InterfaceError, sql.exc.InternalError, sql.exc.TimeoutError)
OUTAGE_PAUSE_S = 1.0
_DISK_FULL = "53100"
_MIGRATION_LOCK = 0x6D656D70
_LOCK_TENANT = (
    audit_heads.update()
    .filter_by(tenant=sql.bindparam("name"))
    .values(number=audit_heads.c.number)
    .returning(audit_heads.c.number, audit_heads.c.hash)
)
_COUNTER = sql.select(counters.c.value).filter_by(name=sql.bindparam("name"))


class DatabaseError(Exception):
    """The database cannot be used. The message gives the cause and the fix."""


class DatabaseAway(DatabaseError):
    """PostgreSQL does not let us in, and may later."""


def outage_error(error: Exception) -> ApiError:
    """For one of OUTAGES."""
    cause = getattr(error, "orig", None)
    if getattr(cause, "sqlite_errorname", None) == "SQLITE_FULL" or getattr(cause, "sqlstate", None) == _DISK_FULL:
        return ApiError(503, "The database's disk is full. Make room there, and send the request again.")
    if getattr(cause, "sqlite_errorname", "").startswith("SQLITE_IOERR"):
        return ApiError(503, "The disk of `state_dir` cannot be written, and may be full. See to it, and try again.")
    return ApiError(503, "The database does not answer. Try again, with the same Idempotency-Key.")


def connect(target: Path | str, connections: int = 2) -> sql.Engine:
    """An engine for a SQLite file or a PostgreSQL URL. To that, it opens at most `connections`."""
    if isinstance(target, str):
        return postgres.create_engine(target, connections)
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    target.touch(mode=0o600)
    url = sql.URL.create("sqlite", database=str(target))
    engine = sql.create_engine(url, connect_args={"timeout": LOCK_WAIT_S}, hide_parameters=True)

    @sql.event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        # A claim must be on disk before its call is sent, hence FULL.
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON")
        connection.execute("PRAGMA secure_delete=ON")

    return engine


def open_database(target: Path | str, connections: int = 2) -> sql.Engine:
    """Connect, creating and migrating the tables as needed."""
    engine = connect(target, connections)
    is_file = isinstance(target, Path)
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
        kind = DatabaseAway if isinstance(error, OUTAGES) and not is_file else DatabaseError
        raise kind(f"{name} cannot be opened: {cause}. {fix}.") from None
    return engine


def upsert(db: sql.Connection, table: sql.Table, row: dict[str, Any], *, replace: bool = True) -> None:
    """Insert the row. If its primary key is taken, replace that row or leave it."""
    db.execute(_upsert_statement(db.dialect.name, table, tuple(row) if replace else ()), row)


@cache
def _upsert_statement(dialect: str, table: sql.Table, replaced: tuple[str, ...]) -> sql.Insert:
    insert = (sqlite if dialect == "sqlite" else postgresql).insert(table)
    if not replaced:
        return insert.on_conflict_do_nothing()
    new_values = {name: insert.excluded[name] for name in replaced}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=new_values)


def lock_tenant(db: sql.Connection, tenant: str, *, is_new: bool = True) -> Row | None:
    """Changes to a tenant's ledger and memory take turns, so what one reads stays true until it commits.

    Returns the head of its audit chain. Without `is_new`, a tenant that has stored nothing has none.
    """
    head = db.execute(_LOCK_TENANT, {"name": tenant}).first()
    if head is None and is_new:
        upsert(db, audit_heads, {"tenant": tenant, "number": 0, "hash": ""}, replace=False)
        head = db.execute(_LOCK_TENANT, {"name": tenant}).first()
    return head


def count_up(db: sql.Connection, name: str) -> int:
    """The counter stays locked until the commit, so its numbers become visible in order."""
    upsert(db, counters, {"name": name, "value": 0}, replace=False)
    step = counters.update().filter_by(name=name).values(value=counters.c.value + 1)
    return db.execute(step.returning(counters.c.value)).scalar_one()


def read_counter(db: sql.Connection, name: str) -> int:
    return db.scalar(_COUNTER, {"name": name}) or 0


def batches(values: Iterable[T], size: int = VALUES_PER_QUERY) -> Iterator[list[T]]:
    remaining = iter(values)
    while batch := list(islice(remaining, size)):
        yield batch
