import pytest
from shop import Shop


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("memplane.agents.service.SWEEP_S", 0.1)
    monkeypatch.setattr("memplane.agents.executor.RESEND_PAUSE_S", 0)
    monkeypatch.setattr("memplane.agents.roles.models.RETRY_PAUSES_S", (0, 0))


@pytest.fixture
async def shop(tmp_path):
    shop = Shop(tmp_path)
    yield shop
    await shop.stop()


@pytest.fixture(params=["sqlite", "postgresql"])
def either_database(request, shop):
    if request.param == "postgresql":
        shop.database = request.getfixturevalue("postgres").new_database()
