import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from memplane.storage.database import DatabaseError, open_database
from memplane.storage.workflow_tables import metadata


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
