"""A worker at rest leaves the database alone, and a busy database leaves the worker's event loop alone."""

import asyncio
import sqlite3
import threading
from contextlib import closing, contextmanager

import pytest
import sqlalchemy as sql
from scripted_model import ScriptedModel
from shop import LIST_RULE, REFUND_RULE, SCRIPT

from memplane.actors.worker import WorkflowWorker
from memplane.agents import sql_threads
from memplane.agents.workflow import Approval, Call, Owner, Submission

pytestmark = pytest.mark.anyio


@contextmanager
def recorded_statements():
    """Of every engine in the process, DBOS's included, each with its thread."""
    statements = []

    def record(connection, cursor, statement, *rest):
        statements.append((threading.current_thread(), statement))

    sql.event.listen(sql.Engine, "before_cursor_execute", record)
    try:
        yield statements
    finally:
        sql.event.remove(sql.Engine, "before_cursor_execute", record)


async def test_at_rest_only_the_heartbeat_reaches_the_database(shop, monkeypatch):
    monkeypatch.setattr("memplane.agents.sweeper.IDLE_SWEEP_S", 600)
    monkeypatch.setattr("memplane.agents.dbos_pollers.RETRY_S", 600)
    await shop.start()
    assert (await shop.run(open=True)).status == "waiting"
    async with asyncio.timeout(60):
        while True:  # The run's last writes may still be on their way.
            with recorded_statements() as statements:
                await asyncio.sleep(1.2)  # Each of DBOS's pollers would have run once.
            if all(text.startswith("UPDATE workers") for _, text in statements):
                break


async def test_a_sleeping_worker_keeps_a_time_limit_that_is_set_later(shop, monkeypatch):
    monkeypatch.setattr("memplane.agents.sweeper.IDLE_SWEEP_S", 600)
    await shop.start(template={"limits": {"time_s": 1}})
    await asyncio.sleep(0.1)
    assert "time is up" in (await shop.ended(await shop.submit(open=True))).error


async def test_no_statement_runs_on_the_event_loop(shop):
    service = await shop.start(ScriptedModel(*SCRIPT), allow=[LIST_RULE, REFUND_RULE | {"approval": True}])
    worker = WorkflowWorker(service)

    async def submit(**fields):
        submission = Submission(template="refund", parameters={"customer": "ann"}, **fields)
        return Owner("acme", (await worker.submit("acme", "app", submission, str(fields))).id)

    async def reach(owner, status):
        await service.watch(owner, lambda: service.reader.row(owner).status, status.__eq__, 60)
        return await sql_threads.read(service.reader.workflow, owner)

    with recorded_statements() as statements:
        agents = await submit(task="Refund.", subject="ann")
        held = (await reach(agents, "waiting")).actions[-1]
        await worker.decide(agents, held.id, "boss", Approval(digest=held.digest))
        assert (await reach(agents, "succeeded")).result == "Refunded."
        own = await submit(open=True)
        assert (await worker.add_action(own, "app", Call(tool="shop.about"), None)).status == "denied"
        await worker.close_workflow(own)
        await worker.cancel(own)
        await worker.events(own, 0, 0)
        await worker.workers()
        await worker.close(0)
    assert [text for thread, text in statements if thread is threading.current_thread()] == []


async def test_reads_are_answered_while_a_write_waits_for_a_lock(shop):
    worker = WorkflowWorker(await shop.start())
    owner = Owner("acme", (await shop.run(open=True)).id)
    with closing(sqlite3.connect(shop.state / "memplane.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        cancelling = asyncio.create_task(worker.cancel(owner))
        assert not (await worker.events(owner, 0, 0)).ended
    assert (await cancelling).status == "cancelled"


async def test_a_cancelled_caller_waits_for_its_transaction_and_one_that_has_not_begun_never_does():
    begun = threading.Event()
    may_commit = threading.Event()
    committed = []

    def transaction(name):
        begun.set()
        may_commit.wait(60)
        committed.append(name)

    first = asyncio.create_task(sql_threads.write(transaction, "first"))
    second = asyncio.create_task(sql_threads.write(transaction, "second"))
    await asyncio.to_thread(begun.wait, 60)
    first.cancel()
    second.cancel()
    await asyncio.wait([second])
    first.cancel()
    await asyncio.sleep(0.01)
    assert not first.done()
    may_commit.set()
    await asyncio.wait([first])
    await sql_threads.write(transaction, "third")
    assert first.cancelled() and second.cancelled()
    assert committed == ["first", "third"]
