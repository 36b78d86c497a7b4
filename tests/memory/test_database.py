import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from notes import Notes, rows_of

from memplane.agents.audit import verify
from memplane.agents.ledger.reader import LedgerReader
from memplane.agents.workflow import Owner
from memplane.memory.access import Viewer
from memplane.storage.database import OUTAGES, DatabaseError, open_database, outage_error
from memplane.storage.workflow_tables import metadata

RELEASED = Path(__file__).with_name("released")


@pytest.fixture(params=["sqlite", "postgresql"])
def released(request, tmp_path):
    dump = (RELEASED / f"{request.param}.sql").read_text()
    if request.param == "sqlite":
        with closing(sqlite3.connect(tmp_path / "released.db")) as db:
            db.executescript(dump)
        return tmp_path / "released.db"
    url = request.getfixturevalue("postgres").new_database()
    with psycopg.connect(url) as db:
        db.execute(dump)
    return url


def test_a_released_database_opens_whole_and_can_be_read_and_written(released):
    before = rows_of(released)
    notes = Notes(released)
    for table, rows in rows_of(released).items():
        kept = [{name: row[name] for name in old} for row, old in zip(rows, before.get(table, []), strict=True)]
        assert kept == before.get(table, []) or table == "alembic_version"
    with notes.store.engine.connect() as db:
        assert compare_metadata(MigrationContext.configure(db), metadata) == []

    reader = LedgerReader(notes.store.engine)
    workflow = reader.workflow(Owner("acme", "wf_1"))
    assert (workflow.status, workflow.actions[0].arguments) == ("queued", {"amount": 5})
    assert verify(reader.audit(Viewer("acme"), 10, 0).data).head.number == 2
    assert notes.get("policy").text == "Refunds take nine days."
    assert notes.get(notes.add("So tell Ann.", "policy")).depends_on == ["policy"]
    notes.store.engine.dispose()


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_the_migrations_build_exactly_the_declared_tables(tmp_path, request, kind):
    path = tmp_path / "odd %s?name.db" if kind == "sqlite" else request.getfixturevalue("postgres").new_database()
    open_database(path).dispose()
    with open_database(path).connect() as db:
        assert compare_metadata(MigrationContext.configure(db), metadata) == []


def test_a_newer_database_is_refused(tmp_path):
    with open_database(tmp_path / "db").begin() as db:
        db.exec_driver_sql("UPDATE alembic_version SET version_num = 'future'")
    with pytest.raises(DatabaseError, match="newer memplane"):
        open_database(tmp_path / "db")


def test_a_damaged_database_is_refused_and_left_as_it_is(tmp_path):
    (tmp_path / "db").write_text("not a database " * 100)
    with pytest.raises(DatabaseError, match="cannot be opened"):
        open_database(tmp_path / "db")
    assert (tmp_path / "db").read_text() == "not a database " * 100


def test_a_full_disk_is_named(tmp_path):
    with open_database(tmp_path / "db").connect() as db, pytest.raises(OUTAGES) as caught:
        db.exec_driver_sql("PRAGMA max_page_count = 1")
        db.exec_driver_sql("CREATE TABLE large AS SELECT zeroblob(1000000)")
    assert "disk is full" in outage_error(caught.value).message
