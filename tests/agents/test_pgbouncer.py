"""The ledger, DBOS and the locks, behind a real PgBouncer."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from shop import LIST, REFUND, statuses

from memplane.storage.database import OUTAGES, connect, lock_tenant, open_database
from memplane.storage.postgres import taking_turns

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.mark.parametrize("mode", ["transaction", "session"])
async def test_workflows_run_side_by_side(shop, postgres, mode):
    with postgres.pgbouncer(mode) as shop.database:
        await shop.start()
        workflows = await asyncio.gather(*(shop.run(LIST, ("refund", REFUND)) for _ in range(6)))
        await shop.stop()
    assert [statuses(workflow) for workflow in workflows] == [["executed", "executed"]] * 6


def test_a_frozen_client_loses_its_lock_and_no_setting_reaches_the_poolers_other_clients(postgres, monkeypatch):
    monkeypatch.setattr("memplane.storage.postgres.FROZEN_CLIENT_S", 0.5)
    with postgres.pgbouncer("transaction") as url:
        engine = open_database(url)
        with psycopg.connect(url) as other:
            assert other.execute("SHOW idle_in_transaction_session_timeout").fetchone() == ("0",)
        with engine.connect() as frozen:
            lock_tenant(frozen, "acme")
            with engine.begin() as db:
                db.exec_driver_sql("SET LOCAL lock_timeout = '20s'")
                lock_tenant(db, "acme")
            with pytest.raises(OUTAGES):
                frozen.commit()
        engine.dispose()


def test_migrators_take_turns_and_may_build_an_index_while_others_wait(postgres):
    inside = []

    def migrate(number):
        with taking_turns(url, 7), engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
            inside.append(number)
            time.sleep(0.1)
            db.exec_driver_sql("CREATE TABLE IF NOT EXISTS runs (id int)")
            db.exec_driver_sql(f"CREATE INDEX CONCURRENTLY runs_{number} ON runs (id)")
            inside.append(number)

    with postgres.pgbouncer("transaction") as url, ThreadPoolExecutor(3) as threads:
        engine = connect(url)
        list(threads.map(migrate, range(3)))
        engine.dispose()
    assert inside[::2] == inside[1::2] and len(inside) == 6
