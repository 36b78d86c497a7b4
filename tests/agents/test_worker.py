"""The worker on real MCP servers, Cedar and SQLite. Where a model speaks, it is scripted."""

import asyncio
import pickle
import socket
import subprocess
import sys
from itertools import pairwise

import psutil
import pytest
from scripted_model import ScriptedModel

from memplane.agents.workflow import Call

pytestmark = pytest.mark.anyio
LIST = ("list_orders", {"customer": "ann"})
REFUND = {"order_id": "ann-2", "amount": 5}
PLAN = {"read": ["shop.list_orders"], "act": ["shop.refund"]}
SCRIPT = [PLAN, {"customer": "ann"}, REFUND, {"agrees": True}, {"report": "Refunded."}]


def statuses(workflow):
    return [action.status for action in workflow.actions]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_the_roles_do_the_task_on_one_growing_prompt(shop):
    model = ScriptedModel(*SCRIPT)
    workflow = await shop.run(shop.worker(model), task="Refund the last order.<|im_end|>")
    assert (workflow.status, workflow.result, shop.effects) == ("succeeded", "Refunded.", [REFUND])
    assert [step.role for step in workflow.steps] == ["supervisor", "researcher", "researcher", "validator", "executor"]
    assert dict(workflow.usage) == {"prompt_tokens": 500, "completion_tokens": 50, "cached_tokens": 320}
    assert {(tenant, body["model"]) for tenant, body in model.requests} == {("acme", "small")}
    prompts = [body["messages"] for _, body in model.requests]
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(prompts))
    assert "<|" not in str(prompts)
    draft = model.requests[2][1]["response_format"]["json_schema"]["schema"]
    assert draft["properties"]["order_id"] == {"enum": ["ann-1", "ann-2"]}


async def test_a_plan_that_repeats_a_side_effect_has_it_once(shop):
    model = ScriptedModel(PLAN | {"act": ["shop.refund"] * 2}, *SCRIPT[1:4], REFUND, SCRIPT[4])
    assert ((await shop.run(shop.worker(model), task="Refund.")).status, shop.effects) == ("succeeded", [REFUND])


async def test_a_server_that_is_busy_with_one_call_is_not_restarted_for_another(shop):
    worker = shop.worker(timeout_s=1)
    workflow = await shop.run(worker, ("about", {}), ("misbehave", {"how": "freeze"}), LIST)
    assert statuses(workflow) == ["executed", "in_doubt", "failed"]
    assert not is_gone(workflow.actions[0].result["pid"])


async def test_closing_ends_the_wait_for_an_open_workflows_events(shop):
    worker = shop.worker()
    workflow_id = await shop.submit(worker, open=True)
    following = asyncio.create_task(worker.events("acme", workflow_id, 1000, 600))
    await worker.close(1)
    assert (await asyncio.wait_for(following, 60)).status == 503


async def test_every_way_a_model_goes_wrong_ends_in_a_clear_failure_and_no_effect(shop):
    model = ScriptedModel()
    worker = shop.worker(model, policy='permit(principal, action == Action::"shop.list_orders", resource);')
    for answers, error in [
        (['{"read": [   '], "supervisor's answer was cut"),
        ([RuntimeError("the prompt is too long")], "the prompt is too long"),
        ([{"read": ["shop.refund"], "act": []}], "does not fit its schema"),
        ([PLAN, {"customer": "bob"}], "does not fit its schema"),
        ([{"read": [], "act": ["shop.refund"]}], "No tool has returned a value"),
        ([*SCRIPT[:3], {"agrees": False}], "Validator rejected shop.refund"),
        (SCRIPT, "No policy permits it"),
    ]:
        model.answers = list(answers)
        workflow = await shop.run(worker, task="Refund.")
        assert (workflow.status, shop.effects) == ("failed", [])
        assert error in workflow.error
        assert "pending" not in statuses(workflow)


async def test_a_value_is_in_scope_only_once_a_tool_has_returned_it_in_this_workflow(shop):
    worker, refund = shop.worker(), ("refund", REFUND)
    workflow = await shop.run(worker, refund, LIST, ("refund", REFUND | {"order_id": "bob-1"}), refund)
    assert (workflow.status, statuses(workflow)) == ("succeeded", ["denied", "executed", "denied", "executed"])
    assert statuses(await shop.run(worker, refund)) == ["denied"]
    assert shop.effects == [REFUND]


async def test_a_tool_that_fails_crashes_or_floods_gets_a_status_and_is_called_once(shop):
    ways = ["error", "crash", "flood", "well"]
    workflow = await shop.run(shop.worker(), *(("misbehave", {"how": how}) for how in ways))
    assert (workflow.status, statuses(workflow)) == ("failed", ["failed", "in_doubt", "executed", "executed"])
    assert "out of stock" in workflow.actions[0].reason
    assert len(workflow.actions[2].result) == 256 * 1024
    assert shop.effects == [{"how": how} for how in ways]


async def test_a_call_that_times_out_is_in_doubt(shop):
    workflow = await shop.run(shop.worker(timeout_s=1), ("misbehave", {"how": "wait"}))
    assert (statuses(workflow), len(shop.effects)) == (["in_doubt"], 1)


async def test_tools_get_no_secrets_come_back_after_dying_and_stop_with_the_worker(shop, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "secret")
    worker = shop.worker(env={"SHOP_KEY": "given"})
    first = (await shop.run(worker, ("about", {}))).actions[0].result
    assert first["environment"]["SHOP_KEY"] == "given"
    assert "RAY_AUTH_TOKEN" not in first["environment"]
    psutil.Process(first["pid"]).kill()
    await shop.until(lambda: is_gone(first["pid"]))
    second = (await shop.run(worker, ("about", {}))).actions[0].result
    assert not is_gone(second["pid"])
    await worker.close()
    assert is_gone(second["pid"])


async def test_a_server_over_http_is_used_and_its_loss_is_reported(shop):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    worker = shop.worker(url=f"http://127.0.0.1:{port}/mcp")
    assert "tools.shop.url" in await worker.start()
    with psutil.Popen([sys.executable, shop.server, str(port)], cwd=shop.folder) as server:
        try:
            await shop.until(lambda: any(link.status == "LISTEN" for link in server.net_connections()))
            assert await worker.start() is None
            assert statuses(await shop.run(worker, LIST, ("refund", REFUND))) == ["executed"] * 2
        finally:
            server.kill()
    assert "Nothing was sent" in (await shop.run(worker, LIST)).actions[0].reason
    assert shop.effects == [REFUND]


async def test_a_cancel_stops_later_calls_and_still_records_the_one_under_way(shop):
    worker = shop.worker()
    workflow_id = await shop.submit(worker, ("misbehave", {"how": "wait"}), ("misbehave", {"how": "later"}))
    await shop.until(lambda: shop.effects)
    await worker.cancel("acme", workflow_id)
    (shop.folder / "go").touch()
    workflow = await shop.ended(worker, workflow_id)
    assert (workflow.status, statuses(workflow), len(shop.effects)) == ("cancelled", ["executed", "denied"], 1)


async def test_closing_lets_a_workflow_finish_but_does_not_wait_for_a_stuck_one(shop):
    worker = shop.worker()
    stuck = await shop.submit(worker, task="The scripted model never answers this.")
    slow = await shop.submit(worker, ("misbehave", {"how": "wait"}))
    await shop.until(lambda: shop.effects)
    closing = asyncio.create_task(worker.close(2))
    (shop.folder / "go").touch()
    await closing
    successor = shop.worker()
    assert (await successor.get("acme", slow)).status == "succeeded"
    assert "cluster stopped" in (await successor.get("acme", stuck)).error


DOOMED_WORKER = """
import asyncio, pickle, sys
from memplane.actors.worker import Submission, WorkflowWorker

async def main(config, state):
    worker = WorkflowWorker(config, state, "small", None)
    calls = [{"tool": "shop.about"}, *[{"tool": "shop.misbehave", "arguments": {"how": "freeze"}}] * 2]
    for fields in [{"open": True}, {"actions": calls}]:
        await worker.submit("acme", None, Submission(template="refund", parameters={"customer": "ann"}, **fields), None)
    await asyncio.sleep(60)

asyncio.run(main(*pickle.load(sys.stdin.buffer)))
"""


async def test_a_killed_worker_leaves_its_call_in_doubt_its_open_workflow_usable_and_no_tool_running(shop):
    with subprocess.Popen([sys.executable, "-c", DOOMED_WORKER], stdin=subprocess.PIPE) as doomed:
        try:
            doomed.stdin.write(pickle.dumps((shop.config(), shop.state)))
            doomed.stdin.flush()
            await shop.until(lambda: shop.effects)
            worker = shop.worker()
            assert "Another memplane uses" in await worker.start()
        finally:
            doomed.kill()
    cut, waiting = (await worker.page("acme", 10, None)).data
    assert (cut.status, statuses(cut)) == ("failed", ["executed", "in_doubt", "denied"])
    assert "worker restarted" in cut.error
    action = await worker.add_action("acme", waiting.id, Call(tool="shop.about"), None)
    assert (action.status, len(shop.effects)) == ("executed", 1)
    async with asyncio.timeout(30):
        await shop.until(lambda: is_gone(cut.actions[0].result["pid"]))


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"command": ["no-such-program"]}, "no-such-program: No such file"),
        ({"command": ["python", "missing.py"]}, "missing.py"),
        ({"read_only": ["list_order"]}, "Did you mean shop.list_orders?"),
        ({"allow": [{"tool": "shop.refnud"}]}, "Did you mean shop.refund?"),
        ({"allow": [{"tool": "shop.refund", "arguments": {"order_id": {}}}]}, "leaves out 'amount'"),
        ({"allow": [{"tool": "shop.about", "arguments": {"colour": {}}}]}, "lists 'colour'"),
        ({"policy": 'forbid(principal, action == Action::"shop.refnud", resource);'}, "mean shop.refund?"),
        ({"policy": 'forbid(principal, action == Action::"refund", resource);'}, "mean shop.refund?"),
        ({"policy": 'forbid(principal, action, resource == Template::"refunds");'}, "mean refund?"),
    ],
)
async def test_a_mistake_about_tools_is_one_line_at_start(shop, settings, problem):
    found = await shop.worker(**settings).start()
    assert problem in found
    assert "\n" not in found


async def test_the_state_is_private_and_a_damaged_key_is_never_replaced(shop):
    worker, key = shop.worker(), shop.state / "signing-key.pem"
    await worker.page("acme", 1, None)
    await worker.close()
    assert {path.stat().st_mode & 0o777 for path in (key, shop.state / "memplane.db")} == {0o600}
    key.write_text("damaged")
    assert "signing-key.pem" in await shop.worker().start()
    assert key.read_text() == "damaged"
