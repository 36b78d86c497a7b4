import pytest
from fork_server import forking_python
from shop import SERVER, Shop


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("memplane.agents.sweeper.SWEEP_S", 0.05)
    monkeypatch.setattr("memplane.agents.durable.NOTIFICATION_POLL_S", 0.01)
    monkeypatch.setattr("memplane.agents.runner.OUTAGE_PAUSE_S", 0.05)
    monkeypatch.setattr("memplane.agents.authority.gate.OUTAGE_PAUSE_S", 0.05)
    monkeypatch.setattr("memplane.agents.executor.RESEND_PAUSE_S", 0)
    monkeypatch.setattr("memplane.agents.roles.models.RETRY_PAUSES_S", (0, 0))


@pytest.fixture(scope="session")
def forked_shop_server():
    with forking_python(f"import runpy, anyio._backends._asyncio; runpy.run_path({SERVER!r})") as python:
        yield [*python, SERVER]


@pytest.fixture
async def shop(tmp_path, forked_shop_server):
    shop = Shop(tmp_path)
    shop.command = forked_shop_server
    yield shop
    await shop.stop()


@pytest.fixture
def unforked(shop):
    """For tests of the tool server's own process."""
    shop.command = ["python", SERVER]


@pytest.fixture(params=["sqlite", "postgresql"])
def either_database(request, shop):
    if request.param == "postgresql":
        shop.database = request.getfixturevalue("postgres").new_database()
