"""Connections to PostgreSQL, straight or through a pooler such as PgBouncer.

A pooler may give each transaction another of the server's sessions. So nothing may be kept in one: no setting, no
prepared statement and no lock.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sql

FROZEN_CLIENT_S = 10  # Without this limit, a frozen worker would hold its locks for ever.
TURN_S = 300
RETRY_S = 0.1
_IDLE_LIMIT = "idle_in_transaction_session_timeout"
_IS_POOLED = "memplane_is_pooled"


def create_engine(target: str, connections: int) -> sql.Engine:
    engine = sql.create_engine(
        sql.make_url(target).set(drivername="postgresql+psycopg"),
        connect_args={"connect_timeout": 10},
        hide_parameters=True,
        pool_size=connections,
        max_overflow=0,
        pool_pre_ping=True,
    )
    sql.event.listen(engine, "connect", _on_connect)
    sql.event.listen(engine, "begin", _on_begin)
    return engine


@contextmanager
def taking_turns(target: str, lock: int) -> Iterator[None]:
    """One process at a time is inside. It takes a connection of its own.

    The others poll: CREATE INDEX CONCURRENTLY in there would wait for a statement that waited for the lock.
    """
    engine = create_engine(target, 1)
    try:
        with engine.connect() as db:
            deadline_s = time.monotonic() + TURN_S
            while not db.exec_driver_sql(f"SELECT pg_try_advisory_xact_lock({lock})").scalar():
                if time.monotonic() > deadline_s:
                    raise TimeoutError(f"Another process has been migrating the database for {TURN_S} s. Stop it.")
                db.rollback()
                time.sleep(RETRY_S)
            db.exec_driver_sql(f"SET LOCAL {_IDLE_LIMIT} = '{TURN_S}s'")
            yield
    finally:
        engine.dispose()


def _on_connect(connection: Any, record: Any) -> None:
    """A pooler greets its client with a process id of its own making."""
    (server_pid,) = connection.execute("SELECT pg_backend_pid()").fetchone()
    record.info[_IS_POOLED] = server_pid != connection.info.backend_pid
    if record.info[_IS_POOLED]:
        connection.prepare_threshold = None
    else:
        connection.execute(f"SET {_IDLE_LIMIT} = '{FROZEN_CLIENT_S}s'")
    connection.commit()


def _on_begin(db: sql.Connection) -> None:
    if db.info[_IS_POOLED] and db.get_execution_options().get("isolation_level") != "AUTOCOMMIT":
        db.exec_driver_sql(f"SET LOCAL {_IDLE_LIMIT} = '{FROZEN_CLIENT_S}s'")
