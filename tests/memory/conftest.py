import pytest
from notes import Notes


@pytest.fixture(params=["sqlite", "postgresql"])
def notes(request, tmp_path):
    is_file = request.param == "sqlite"
    notes = Notes(tmp_path / "db" if is_file else request.getfixturevalue("postgres").new_database())
    yield notes
    notes.store.engine.dispose()
