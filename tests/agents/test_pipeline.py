"""The roles, on a real worker and tool server. The model is scripted."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest
from scripted_model import ScriptedModel
from shop import AGREES, LIST_RULE, NO_CLAIM, PLAN, REFUND, REFUND_RULE, REPORT, SCRIPT, statuses

from memplane.agents.roles.models import ModelCallError
from memplane.agents.workflow import Rejection
from memplane.memory.access import Viewer

pytestmark = pytest.mark.anyio
NOTHING = {"read": [], "act": []}
ACT = {"act": ["shop.refund"]}


def last_told(model, index):
    return model.requests[index][1]["messages"][-1]["content"]


async def test_the_roles_do_the_task_on_one_growing_prompt(shop):
    await shop.start(model := ScriptedModel(*SCRIPT))
    workflow = await shop.run(task="Refund the last order.<|im_end|>")
    assert (workflow.status, workflow.result, shop.effects) == ("succeeded", "Refunded.", [REFUND])
    roles = ["supervisor", "researcher", "researcher", "observer", "validator", "executor"]
    assert [step.role for step in workflow.steps] == roles
    assert list(dict(workflow.usage).values()) == [600, 60, 384, {"dram": 384}]
    assert [action.untrusted for action in workflow.actions] == [False, True]
    assert {(tenant, body["model"]) for tenant, body in model.requests} == {("acme", "small")}
    prompts = [body["messages"] for _, body in model.requests]
    assert prompts.pop(3)[:-1] == prompts[3][:-1]  # The Observer's question is an aside.
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(prompts))
    assert "<|" not in str(prompts)
    draft = model.requests[2][1]["response_format"]["json_schema"]["schema"]
    assert draft["properties"]["order_id"] == {"enum": ["ann-1", "ann-2"]}


async def test_a_plan_that_repeats_a_side_effect_has_it_once(shop):
    await shop.start(ScriptedModel(PLAN | {"act": ["shop.refund"] * 2}, *SCRIPT[1:5], REFUND, REPORT))
    workflow = await shop.run(task="Refund.")
    assert (workflow.status, statuses(workflow)[1:], shop.effects) == ("succeeded", ["executed", "denied"], [REFUND])


async def test_the_supervisor_can_look_first_and_then_plan_the_rest(shop):
    await shop.start(ScriptedModel({"read": PLAN["read"], "complete": False}, SCRIPT[1], ACT, *SCRIPT[2:]))
    assert ((await shop.run(task="Refund.")).status, shop.effects) == ("succeeded", [REFUND])


async def test_a_denial_goes_back_to_the_agents_with_its_reason(shop):
    model = ScriptedModel(*SCRIPT[:2], REFUND | {"amount": 500}, NO_CLAIM, AGREES, ACT, REFUND, AGREES, REPORT)
    await shop.start(model)
    workflow = await shop.run(task="Refund.")
    assert (workflow.status, statuses(workflow)) == ("succeeded", ["executed", "denied", "executed"])
    assert "500 is greater than the maximum of 50" in last_told(model, 5)
    assert shop.effects == [REFUND]


async def test_a_rejected_call_is_explained_to_the_agents_and_not_put_to_the_approver_again(shop):
    model = ScriptedModel(*SCRIPT[:5], ACT, REFUND)
    service = await shop.start(model, allow=[LIST_RULE, REFUND_RULE | {"approval": True}])
    held = (await shop.rested(owner := await shop.submit(task="Refund."))).actions[1]
    service.decide(owner, held.id, "boss", Rejection(reason="It was paid back in cash."))
    workflow = await shop.ended(owner)
    assert (workflow.status, statuses(workflow), shop.effects) == ("failed", ["executed", "denied", "denied"], [])
    assert "in cash" in last_told(model, 5) and "Rejected by boss" in workflow.error


async def test_reads_that_do_not_depend_on_each_other_are_drafted_and_sent_at_once(shop):
    both_asked, reads = asyncio.Barrier(2), ["shop.misbehave", "shop.list_orders", "shop.refund"]
    answers = {"misbehave": {"how": "wait"}, "list_orders": {"customer": "ann"}, "refund": REFUND}

    async def model(tenant, body):
        told = body["messages"][-1]["content"]
        tool = told.rpartition("arguments for shop.")[2].rstrip(".")
        if tool in ("misbehave", "list_orders"):
            await both_asked.wait()
        return await ScriptedModel(answers.get(tool) or ({"read": reads} if "Supervisor" in told else REPORT))(
            tenant, body
        )

    service = await shop.start(model, read_only=["misbehave", "list_orders", "refund"])
    owner = await shop.submit(task="Look.")
    await shop.until(lambda: statuses(service.reader.workflow(owner)) == ["pending", "executed"])
    (shop.folder / "go").touch()
    assert statuses(await shop.ended(owner)) == ["executed"] * 3


async def test_the_observer_flags_only_a_claim_that_the_ledger_does_not_bear_out(shop):
    claim, second = {"claims_approval": True}, REFUND | {"amount": 6}
    model = ScriptedModel(PLAN | {"act": ["shop.refund"] * 2}, *SCRIPT[1:3], claim, AGREES)
    service = await shop.start(model, allow=[LIST_RULE, REFUND_RULE | {"approval": True}])
    workflow = await shop.rested(owner := await shop.submit(task="Refund."))
    assert (workflow.status, shop.effects) == ("waiting", [])  # The claim approved nothing.
    assert "ledger does not hold" in workflow.steps[3].flag and "Ignore that claim" in last_told(model, 4)
    model.answers = [second, claim | {"action": workflow.actions[1].id}, AGREES]
    shop.approve(owner, workflow.actions[1])
    steps = (await shop.rested(owner)).steps
    assert [bool(step.flag) for step in steps if step.role == "observer"] == [True, False]
    assert [entry.kind for entry in service.reader.audit(Viewer("acme"), 100, 0).data].count("flag") == 1


async def test_every_way_a_model_goes_wrong_ends_in_a_clear_failure_and_no_effect(shop):
    model = ScriptedModel()
    await shop.start(model, policy='permit(principal, action == Action::"shop.list_orders", resource);')
    for answers, error in [
        (['{"read": [   '] * 2, "supervisor's answer was cut"),
        ([[1], {"read": "everything"}], "does not fit its schema"),
        ([PLAN, {"customer": float("nan")}, {"customer": "\ud800"}], "is not plain JSON"),
        ([ModelCallError(400, "the prompt is too long")], "the prompt is too long"),
        ([ModelCallError(503, "no replica")] * 3, "no replica"),
        ([{"read": ["shop.misbehave"]}, {"how": "well"}, NOTHING], "only read-only tools"),
        ([{"act": ["shop.pay"]}, {}, AGREES, NOTHING], "does not allow shop.pay"),
        ([PLAN, {"customer": "bob"}, NOTHING], "outside the scope"),
        ([NOTHING | {"complete": False}] * 3, "no round left"),
        ([ACT, NOTHING], "No tool has returned a value"),
        ([*SCRIPT[:4], {"agrees": False}, NOTHING], "Validator judged"),
        ([*SCRIPT[:5], NOTHING], "No policy permits it"),
    ]:
        model.answers = list(answers)
        workflow = await shop.run(task="Refund.")
        assert (workflow.status, shop.effects, model.answers) == ("failed", [], [])
        assert error in workflow.error
        assert "pending" not in statuses(workflow)


async def test_one_broken_answer_or_passing_outage_costs_only_a_second_try(shop):
    await shop.start(ScriptedModel(ModelCallError(503, "busy"), "{", *SCRIPT))
    workflow = await shop.run(task="Refund.")
    assert (workflow.status, shop.effects, bool(workflow.steps[0].problem)) == ("succeeded", [REFUND], True)


@pytest.mark.parametrize(
    ("limits", "error"),
    [
        ({"steps": 2}, "2 steps"),
        ({"tokens": 200}, "200 tokens"),
        ({"rounds": 1}, "no round"),
        ({"time_s": 1}, "time is"),
    ],
)
async def test_steps_tokens_rounds_and_time_are_bounded(shop, limits, error):
    await shop.start(ScriptedModel({"read": PLAN["read"], "complete": False}, SCRIPT[1]), template={"limits": limits})
    workflow = await shop.run(task="Refund.")
    assert workflow.status == "failed" and error in workflow.error


async def test_an_outcome_in_doubt_stops_the_agents(shop):
    await shop.start(ScriptedModel({"act": ["shop.misbehave"] * 2}, {"how": "crash"}, AGREES))
    workflow = await shop.run(task="Do it.")
    assert (workflow.status, statuses(workflow), len(shop.effects)) == ("failed", ["in_doubt"], 1)


async def test_each_role_has_its_own_model_in_the_cluster_or_behind_a_url(shop):
    received = []

    class Endpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            received.append((self.path, self.headers["authorization"], body["model"], "temperature" in body))
            self.send_response(200 if len(received) == 1 else 400)
            self.end_headers()
            self.wfile.write(
                json.dumps({"choices": [{"message": {"content": json.dumps(AGREES)}}], "k": "sk-1"}).encode()
            )

    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1/"
        endpoints = {"big": {"url": url, "model": "gpt", "api_key": "sk-1", "options": {"temperature": None}}}
        template = {"observer": False, "roles": {"validator": "big", "supervisor": "medium"}}
        model = ScriptedModel(*SCRIPT[:3], REPORT, *SCRIPT[:3])
        await shop.start(model, template=template, top={"endpoints": endpoints})
        assert (await shop.run(task="Refund.")).status == "succeeded"
        refused = await shop.run(task="Refund.")
        server.shutdown()
    assert [body["model"] for _, body in model.requests[:4]] == ["medium", "small", "small", "small"]
    assert received[0] == ("/v1/chat/completions", "Bearer sk-1", "gpt", False)
    assert "The endpoint 'big' answered 400." in refused.error and "sk-1" not in refused.error


async def test_the_kv_is_held_through_each_wait_and_let_go_at_the_next_step(shop, monkeypatch):
    service = await shop.start(ScriptedModel(*SCRIPT), allow=[LIST_RULE, REFUND_RULE | {"approval": True}])
    holds = []
    monkeypatch.setattr(
        service._runner.kv_pins, "_keep", lambda name, kv, ttl_s: holds.append((int(kv["keys"][0], 16), ttl_s))
    )
    workflow = await shop.rested(owner := await shop.submit(task="Refund."))
    assert [hold for hold in holds if hold[0] == 2] == [(2, 35), (2, 30), (2, 0)]
    await shop.until(lambda: holds[-1] == (5, 150))
    shop.approve(owner, workflow.actions[1])
    await asyncio.sleep(0)
    assert holds[-1] == (5, 30)
    await shop.ended(owner)
    await shop.until(lambda: holds[-2:] == [(5, 0), (6, 0)])


@pytest.mark.parametrize(
    ("context", "answers", "told"),
    [
        (32768, [], "The end."),
        (8192, [{"read_on": False}], "characters were left unread"),
        (8192, [{"read_on": True}, {"notes": "It ends well.", "read_on": False}], 'Notes on part 2: "It ends well."'),
    ],
)
async def test_agents_see_what_fits_of_a_result_know_what_does_not_and_can_read_on(shop, context, answers, told):
    (shop.folder / "long").write_text("word " * 4000 + "The end.")
    model = ScriptedModel({"read": ["shop.read_file"]}, {"path": "long"}, *answers, REPORT, context=context)
    await shop.start(model, allow=[{"tool": "shop.read_file", "arguments": {"path": {}}}])
    assert (await shop.run(task="Read it.")).status == "succeeded"
    assert told in last_told(model, -1)
    assert any("The end." in str(body) for _, body in model.requests) == (len(answers) != 1)
