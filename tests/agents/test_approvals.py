"""Approvals and running totals, counted at the tool server."""

import asyncio

import pytest
from scripted_model import ScriptedModel
from shop import statuses

from memplane.agents.ledger.action_list import ActionList, Decider
from memplane.agents.ledger.effects import Effects
from memplane.agents.workflow import Approval, Call, Owner, Rejection, Resolution
from memplane.memory.access import Viewer
from memplane.storage.workflow_tables import actions
from memplane.wire.errors import ApiError

pytestmark = pytest.mark.anyio
PAY = {"tool": "shop.pay", "arguments": {"order_id": {}, "amount": {"decimal": 2, "minimum": "0.01"}}}
ALWAYS = [PAY | {"approval": True}]
TOTAL = {"totals": {"amount": {"max": "200.00", "per": ["order_id"]}}}


def pay(amount, order="7"):
    return "pay", {"order_id": order, "amount": amount}


def amounts(shop):
    return [effect["amount"] for effect in shop.effects]


async def add(shop, owner, amount, key_name="app"):
    return await shop.service.add_action(owner, key_name, Call(tool="shop.pay", arguments=pay(amount)[1]), None)


def refusal(decide, *arguments):
    with pytest.raises(ApiError) as caught:
        decide(*arguments)
    return caught.value.status


@pytest.mark.usefixtures("either_database")
async def test_an_approval_survives_a_restart_needs_a_second_key_and_is_good_for_one_call(shop):
    await shop.start(allow=ALWAYS)
    workflow = await shop.rested(owner := await shop.submit(pay("5.00"), pay("5.00")))
    assert (workflow.status, statuses(workflow)) == ("waiting", ["awaiting_approval", "pending"])
    await shop.start(allow=ALWAYS)
    first, second = workflow.actions
    assert (refusal(shop.approve, owner, first, "app"), refusal(shop.approve, owner, second)) == (403, 409)
    shop.approve(owner, first)
    workflow = await shop.rested(owner)
    assert (statuses(workflow), amounts(shop)) == (["executed", "awaiting_approval"], ["5.00"])
    assert (workflow.actions[0].decided_by, refusal(shop.approve, owner, first, "other")) == ("boss", 409)
    assert shop.approve(owner, first) == workflow.actions[0]  # A double click.
    assert (await shop.rested(owner), amounts(shop)) == (workflow, ["5.00"])


async def test_an_approval_answers_only_its_own_call_as_it_was_shown(shop):
    service = await shop.start(allow=ALWAYS)
    owner = await shop.submit(open=True)
    small, large, edited, own = [await add(shop, owner, *each) for each in [["1"], ["100"], ["2"], ["3", "clerk"]]]
    assert refusal(service.decide, owner, large.id, "boss", Approval(digest=small.digest)) == 409
    assert refusal(shop.approve, owner, own, "clerk") == 403
    service.decide(owner, large.id, "boss", Rejection())
    assert refusal(shop.approve, owner, large) == 409
    shop.approve(owner, small)
    shop.approve(owner, edited)
    with service._ledger.engine.begin() as db:
        db.execute(actions.update().filter_by(id=edited.id).values(arguments=pay("9")[1]))
    assert statuses(await shop.rested(owner)) == ["executed", "denied", "denied", "awaiting_approval"]
    assert statuses(service.cancel(owner))[-1] == "denied"
    assert (refusal(shop.approve, owner, own), amounts(shop)) == (409, ["1"])


async def test_an_approval_times_out_to_a_denial_and_the_workflow_goes_on(shop):
    await shop.start(allow=[PAY | {"approval": {"timeout_s": 1, "unless": {"amount": {"enum": ["1"]}}}}])
    workflow = await shop.ended(owner := await shop.submit(pay("5"), pay("1")))
    assert (statuses(workflow), workflow.actions[0].decided_by) == (["denied", "executed"], "timeout")
    assert (refusal(shop.approve, owner, workflow.actions[0]), amounts(shop)) == (409, ["1"])
    assert (workflow.outcome, workflow.outcome_reason) == ("partial", "shop.pay: Nobody approved it in time.")


async def test_a_payment_that_is_split_still_needs_approval(shop):
    await shop.start(allow=[PAY | TOTAL | {"approval": {"above_total": {"amount": "50.00"}}}])
    held = "awaiting_approval"
    assert statuses(await shop.run(pay("30"), pay("20.00"), pay("0.01", "8"))) == ["executed", "executed", held]
    assert statuses(await shop.run(pay("0.01"))) == [held]
    assert statuses(await shop.run(pay("150.00"))) == ["denied"]  # The one that waits counts too.


@pytest.mark.usefixtures("either_database")
async def test_a_total_holds_exactly_across_parallel_workflows_and_for_each_tenant_alone(shop):
    await shop.start(allow=[PAY | TOTAL])
    await asyncio.gather(*(shop.run(pay("66.60")) for _ in range(12)))
    assert statuses(await shop.run(pay("0.10"), pay("0.10"), pay("0.01"))) == ["executed", "executed", "denied"]
    assert amounts(shop) == ["66.60"] * 3 + ["0.10"] * 2
    assert (
        statuses(await shop.run(pay("200", "8")))
        == statuses(await shop.run(pay("200"), tenant="globex"))
        == ["executed"]
    )


async def test_a_call_in_doubt_counts_until_it_is_known_to_have_failed(shop, monkeypatch):
    service = await shop.start(allow=[PAY | TOTAL])
    with monkeypatch.context() as patch:
        patch.setattr(Effects, "settle", lambda *arguments: None)  # The outcome is lost on its way to the ledger.
        workflow = await shop.ended(owner := await shop.submit(pay("150")))
    assert (statuses(workflow), statuses(await shop.run(pay("60")))) == (["in_doubt"], ["denied"])
    service.decide(owner, workflow.actions[0].id, "boss", Resolution(outcome="failed"))
    assert statuses(await shop.run(pay("60"))) == ["executed"]


async def test_a_tool_that_errs_after_acting_is_not_repeated_by_agents_and_counts_until_it_is_resolved(shop):
    plan, drafts = {"act": ["shop.pay"]}, [pay(amount, "broken")[1] for amount in ("150", "150.0")]
    service = await shop.start(ScriptedModel(plan, drafts[0], {"agrees": True}, plan, drafts[1]), allow=[PAY | TOTAL])
    workflow = await shop.ended(owner := await shop.submit(task="Pay."))
    assert (workflow.status, statuses(workflow), amounts(shop)) == ("failed", ["failed", "denied"], ["150"])
    assert (workflow.actions[1].decided_by, statuses(await shop.run(pay("60", "broken")))) == ("executor", ["denied"])
    service.decide(owner, workflow.actions[0].id, "boss", Resolution(outcome="failed"))
    await shop.run(pay("60", "broken"))
    assert amounts(shop) == ["150", "60"]


async def test_after_an_error_another_call_of_that_tool_waits_for_a_person(shop):
    plan, agrees = {"act": ["shop.pay"]}, {"agrees": True}
    script = [plan, pay("5", "broken")[1], agrees, plan, pay("6", "broken")[1], {"claims_approval": False}, agrees]
    service = await shop.start(ScriptedModel(*script), allow=[PAY])
    workflow = await shop.run(task="Pay.")
    assert (statuses(workflow), amounts(shop)) == (["failed", "awaiting_approval"], ["5"])
    assert workflow.actions[0].id in workflow.actions[1].reason

    owner = await shop.submit(open=True)

    async def send(*call):
        return await service.add_action(owner, "app", Call(tool="shop.pay", arguments=pay(*call)[1]), None)

    failed, held = await send("7", "broken"), await send("8")
    assert (failed.status, held.status) == ("failed", "awaiting_approval")
    service.decide(owner, failed.id, "boss", Resolution(outcome="failed"))
    assert (await send("9")).status == "executed" and amounts(shop) == ["5", "7", "9"]


@pytest.mark.usefixtures("either_database")
async def test_all_that_needs_a_person_is_listed_and_a_decision_may_be_sent_twice(shop, monkeypatch):
    service = await shop.start(allow=[PAY | {"approval": {"unless": {"amount": {"enum": ["1"]}}}}])
    with monkeypatch.context() as patch:
        patch.setattr(Effects, "settle", lambda *arguments: None)
        doubtful = await shop.ended(doubted := await shop.submit(pay("1")))
    anns = await shop.run(pay("2"), subject="ann")
    shared = await shop.run(pay("3"))
    await shop.run(pay("4"), tenant="globex")
    found = ActionList(service._ledger.engine)
    everyone = Viewer("acme")
    boss = Decider("boss", may_approve=True)

    def listed(viewer=everyone, statuses=("awaiting_approval", "in_doubt"), template=None, limit=9, after=None):
        page = found.page(viewer, boss, statuses, template, limit, after)
        return [each.workflow_id for each in page.data], page.has_more, page.total

    assert listed(limit=2) == ([shared.id, anns.id], True, 3)
    assert listed(statuses=["in_doubt"], template="refund") == ([doubtful.id], False, 1)
    assert listed(template="other") == ([], False, 0)
    assert listed(Viewer("acme", None, oversees=False)) == ([shared.id, doubtful.id], False, 2)
    assert listed(Viewer("acme", "ann", oversees=False)) == ([anns.id], False, 1)
    for stranger in (Viewer("globex"), Viewer("acme", "bob")):
        assert refusal(found.get, stranger, boss, anns.actions[0].id) == 404
    shown = found.get(everyone, boss, anns.actions[0].id)
    assert (shown.subject, shown.parameters, shown.may_decide) == ("ann", {"customer": "ann"}, True)
    assert shown.expires_at > shown.submitted_at
    for decider in (Decider("app", may_approve=True), Decider("boss", may_approve=False)):
        assert not found.get(everyone, decider, shown.id).may_decide
    assert service.reader.page(everyone, 9, None, None, "refund", "in_doubt").data == [doubtful]
    assert service.reader.page(everyone, 9, None, None, "other").data == []
    assert (doubtful.outcome, doubtful.actions[0].resolvable) == ("in_doubt", True)

    rejected = Owner("acme", anns.id)
    for owner, action, decision, other in [
        (rejected, shown, Rejection(reason="No."), Rejection(reason="Never.")),
        (doubted, doubtful.actions[0], Resolution(outcome="executed"), Resolution(outcome="failed")),
    ]:
        decided = service.decide(owner, action.id, "boss", decision)
        await shop.ended(owner)
        head = service.reader.audit(everyone, 1, 0).head
        assert service.decide(owner, action.id, "boss", decision) == decided
        assert service.reader.audit(everyone, 1, 0).head == head
        assert refusal(service.decide, owner, action.id, "boss", other) == 409
        assert refusal(service.decide, owner, action.id, "other", decision) == 409
    ended = service.reader.workflow(rejected)
    assert (ended.status, ended.outcome) == ("succeeded", "denied") and "Rejected by boss: No." in ended.outcome_reason
    assert service.reader.workflow(doubted).outcome == "succeeded"
    assert listed(after=shown.id) == ([], False, 1)
