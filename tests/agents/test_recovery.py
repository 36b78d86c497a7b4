"""Workers that stop, die and freeze. No workflow is lost, and no effect lands twice."""

import asyncio
import shutil
from contextlib import closing

import psutil
import pytest
from dbos import DBOS
from doomed_worker import doomed_worker
from live_cluster import is_running
from scripted_model import ScriptedModel
from shop import AGREES, LIST, REFUND, REPORT, SCRIPT, SHIP_RULE, statuses

from memplane.agents.authority.issuer import Issuer, StateError
from memplane.agents.workflow import Call, Owner
from memplane.memory.access import Viewer
from memplane.wire.errors import ApiError

pytestmark = pytest.mark.anyio
NOTE_RULE = {"tool": "shop.note", "arguments": {"text": {}}}
ALLOW = [NOTE_RULE, SHIP_RULE, {"tool": "shop.about"}]
NOTE, SHIP = Call(tool="shop.note", arguments={"text": "a"}), Call(tool="shop.ship", arguments={"order_id": "7"})


@pytest.fixture(autouse=True)
def quick_to_bury(monkeypatch):
    monkeypatch.setattr("memplane.agents.ledger.worker_registry.DEAD_AFTER_S", 0.2)
    monkeypatch.setattr("memplane.agents.sweeper.UNSTARTED_S", 0)


def kill_worker(shop, boundary, model=None, template=None, **fields):
    with doomed_worker(shop.config(allow=ALLOW, template=template), f"SIGKILL {boundary}", model, **fields) as process:
        process.join(120)
        assert process.exitcode == -9


def the_workflow(shop):
    (workflow,) = shop.service.reader.page(Viewer("acme"), 10, None).data
    return Owner("acme", workflow.id)


@pytest.mark.parametrize(
    ("boundary", "call", "status", "num_effects"),
    [
        ("before start", NOTE, "executed", 1),
        ("before claim", NOTE, "executed", 1),
        ("after claim", NOTE, "in_doubt", 0),
        ("before settle", NOTE, "in_doubt", 1),
        ("after settle", NOTE, "executed", 1),
        ("after claim", SHIP, "executed", 1),
        ("before settle", SHIP, "executed", 1),
    ],
)
async def test_a_worker_killed_at_any_boundary_loses_no_workflow_and_repeats_no_effect(
    shop, boundary, call, status, num_effects
):
    kill_worker(shop, boundary, actions=[call, Call(tool="shop.about")])
    await shop.start(allow=ALLOW)
    assert (statuses(await shop.ended(the_workflow(shop))), len(shop.effects)) == ([status, "executed"], num_effects)


async def test_a_read_that_died_with_its_worker_is_sent_again(shop):
    kill_worker(shop, "after claim", actions=[Call(tool="shop.about")])
    await shop.start(allow=ALLOW)
    assert statuses(await shop.ended(the_workflow(shop))) == ["executed"]


@pytest.mark.usefixtures("unforked")
async def test_a_killed_worker_leaves_no_tool_running(shop):
    kill_worker(shop, "after settle", actions=[Call(tool="shop.about")])
    await shop.start(allow=ALLOW)
    pid = (await shop.ended(the_workflow(shop))).actions[0].result["pid"]
    await shop.until(lambda: not psutil.pid_exists(pid) or not is_running(psutil.Process(pid)))


@pytest.mark.usefixtures("either_database")
async def test_recovered_agents_go_on_with_their_stored_plan_and_checkpoints_hold_no_text(shop):
    plan = [{"act": ["shop.note"]}, {"text": "planted-marker"}, AGREES]
    kill_worker(shop, "before claim", ScriptedModel(*plan), task="A planted-marker.")
    await shop.start(model := ScriptedModel(REPORT), allow=ALLOW)
    workflow = await shop.ended(the_workflow(shop))
    assert (workflow.status, shop.effects, len(model.requests)) == ("succeeded", [{"note": "planted-marker"}], 1)
    with shop.service._durable._engine.connect() as db:
        tables = [f"{'dbos.' if shop.database else ''}{name}" for name in ("workflow_status", "operation_outputs")]
        checkpoints = str([db.exec_driver_sql(f"SELECT * FROM {table}").all() for table in tables])
    assert "0.act.0.draft.0" in checkpoints and "planted" not in checkpoints and "py_pickle" not in checkpoints


@pytest.mark.parametrize("meanwhile", ["cancel", "revoke", "expire", "forbid"])
@pytest.mark.slow
async def test_a_call_that_was_checked_before_a_crash_is_checked_again_after_it(shop, meanwhile):
    template = {"limits": {"time_s": 3}} if meanwhile == "expire" else None
    kill_worker(shop, "after check", template=template, actions=[NOTE])
    if meanwhile == "revoke":
        with closing(Issuer(shop.state)) as issuer:
            await issuer.rotate(revoke=True)
    if meanwhile == "expire":
        await asyncio.sleep(3.5)
    service = await shop.start(allow=ALLOW, template=template, **({"policy": ""} if meanwhile == "forbid" else {}))
    if meanwhile == "cancel":
        service.cancel(the_workflow(shop))
    assert (statuses(await shop.ended(the_workflow(shop))), shop.effects) == (["denied"], [])


@pytest.mark.parametrize(("boundary", "while_frozen"), [("before claim", "executed"), ("after claim", "in_doubt")])
@pytest.mark.slow
async def test_a_frozen_worker_is_replaced_and_has_no_second_effect_when_it_wakes(
    shop, postgres, boundary, while_frozen
):
    shop.database = postgres.new_database()
    Issuer(shop.state).close()
    elsewhere = {"state_dir": shutil.copytree(shop.state, shop.folder / "other")}
    with doomed_worker(shop.config(allow=ALLOW, top=elsewhere), f"SIGSTOP {boundary}", actions=[NOTE]) as process:
        frozen = psutil.Process(process.pid)
        await shop.until(lambda: frozen.status() == psutil.STATUS_STOPPED)
        service = await shop.start(allow=ALLOW)
        owner = the_workflow(shop)
        assert statuses(await shop.ended(owner)) == [while_frozen]
        frozen.resume()
        await shop.until(lambda: statuses(service.reader.workflow(owner)) == ["executed"])
        await asyncio.sleep(1)
    assert shop.effects == [{"note": "a"}]


@pytest.mark.slow
async def test_workflows_outlast_an_outage_of_the_database(shop, postgres):
    shop.database = postgres.new_database()
    await shop.start()
    owner = await shop.submit(("misbehave", {"how": "wait"}), LIST, task="With a NUL: \0")
    await shop.until(lambda: shop.effects)
    postgres.stop()
    (shop.folder / "go").touch()
    await asyncio.sleep(1)
    postgres.start()
    assert (statuses(await shop.ended(owner)), len(shop.effects)) == (["executed", "executed"], 1)


async def test_closing_lets_a_call_finish_and_hands_every_workflow_to_the_next_worker(shop):
    service = await shop.start(ScriptedModel(SCRIPT[0]))
    stuck, idle = await shop.submit(task="The model stops answering."), await shop.submit(open=True)
    slow = await shop.submit(("misbehave", {"how": "wait"}), ("misbehave", {"how": "later"}))
    await shop.until(lambda: shop.effects and service.reader.workflow(stuck).steps)
    following = asyncio.create_task(service.events(idle, 1000, 600))
    closing = asyncio.create_task(service.close(60))
    await asyncio.sleep(0.1)
    (shop.folder / "go").touch()
    await closing
    with pytest.raises(ApiError, match="stopping"):
        await following
    successor = await shop.start(ScriptedModel(*SCRIPT[1:]))
    assert [(await shop.ended(each)).status for each in (slow, stuck)] == ["succeeded"] * 2
    assert (await successor.add_action(idle, "app", Call(tool="shop.about"), None)).status == "executed"
    assert sorted(map(str, shop.effects)) == sorted(map(str, [{"how": "wait"}, {"how": "later"}, REFUND]))


async def test_a_cancel_stops_later_calls_and_still_records_the_one_under_way(shop):
    service = await shop.start()
    owner = await shop.submit(("misbehave", {"how": "wait"}), ("misbehave", {"how": "later"}))
    await shop.until(lambda: shop.effects)
    service.cancel(owner)
    (shop.folder / "go").touch()
    workflow = await shop.ended(owner)
    assert (workflow.status, statuses(workflow), len(shop.effects)) == ("cancelled", ["executed", "denied"], 1)


async def test_the_state_is_private_and_for_one_cluster_and_a_damaged_key_is_never_replaced(shop):
    await shop.start()
    with pytest.raises(StateError, match="Another memplane uses"):
        Issuer(shop.state)
    await shop.stop()
    key = shop.state / "signing-key.pem"
    assert {path.stat().st_mode & 0o777 for path in (key, shop.state / "memplane.db", shop.state / "dbos.db")} == {
        0o600
    }
    key.write_text("damaged")
    with pytest.raises(StateError, match=r"signing-key\.pem"):
        Issuer(shop.state)
    assert key.read_text() == "damaged"


async def test_runs_that_ended_long_ago_are_deleted_and_their_workflows_stay(either_database, shop, monkeypatch):
    service = await shop.start()
    workflow = await shop.ended(owner := await shop.submit(("about", {})))
    while not await DBOS.list_workflows_async(status="SUCCESS"):
        await asyncio.sleep(0.02)
    await service._durable.forget_old_runs()
    assert len(await DBOS.list_workflows_async()) == 1
    monkeypatch.setattr("memplane.agents.durable.KEPT_S", -1)
    await service._durable.forget_old_runs()
    assert await DBOS.list_workflows_async() == [] and service.reader.workflow(owner) == workflow
