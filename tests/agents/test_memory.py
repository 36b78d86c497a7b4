"""Workflows and capsules, with a scripted model and a real MCP server."""

import pytest
from notes import CURATOR, Notes, files_with, rows_of
from scripted_model import ScriptedModel
from shop import AGREES, LIST_RULE, NO_CLAIM, REFUND, REFUND_RULE, REPORT, SCRIPT, statuses

from memplane.agents.audit import verify
from memplane.agents.workflow import Call, Owner
from memplane.memory import erasure, graph, summaries
from memplane.memory.access import Viewer
from memplane.memory.capsule import ErasureRequest, Ref
from memplane.storage.records import digest_of

pytestmark = pytest.mark.anyio
MARKER = "zanzibar9041"
WITH_APPROVAL = [LIST_RULE, REFUND_RULE | {"approval": True}]


@pytest.fixture
def notes(shop):
    notes = Notes(shop.config().database_target)
    notes.add("Refund 5.", id="policy")
    yield notes
    notes.store.engine.dispose()


def prompt_of(model, index):
    return str(model.requests[index][1]["messages"])


async def test_a_call_that_waits_on_a_corrected_capsule_is_denied_and_the_agents_plan_again(
    either_database, shop, notes
):
    again = [{"act": ["shop.refund"]}, REFUND | {"amount": 7}, NO_CLAIM, AGREES, REPORT]
    await shop.start(
        model := ScriptedModel(*SCRIPT[:-1], *again), allow=WITH_APPROVAL, template={"capsules": ["policy"]}
    )
    read, held = (await shop.rested(owner := await shop.submit(task="Refund ann."))).actions
    assert held.based_on == [Ref(id="policy", version=1)] and "Refund 5." in prompt_of(model, 0)

    with notes.store.engine.connect() as db:
        planned = graph.graph_of(db, CURATOR, "policy", None, 9, 0).actions
    assert {each.id: each.affected for each in planned} == {read.id: True, held.id: False}

    assert notes.correct("policy", "Refund 7.").claimed_actions == [read.id]

    assert shop.service.reader.action(owner, held.id).decided_by == "memory"
    workflow = await shop.rested(owner)
    assert statuses(workflow) == ["executed", "denied", "awaiting_approval"]
    assert (
        "Refund 7." in prompt_of(model, 5) and "ann-2" in prompt_of(model, 5) and "Refund 5" not in prompt_of(model, 5)
    )
    shop.approve(owner, workflow.actions[-1])
    workflow = await shop.ended(owner)
    assert workflow.status == "succeeded" and workflow.capsules == [Ref(id="policy", version=2)]
    assert [effect["amount"] for effect in shop.effects] == [7]
    verify(shop.service.reader.audit(Viewer("acme"), 100, 0).data)


async def test_a_correction_in_mid_thought_starts_the_agents_afresh(shop, notes):
    class Interrupted(ScriptedModel):
        async def __call__(self, tenant, body):
            if len(self.requests) == 2:
                notes.correct("policy", "Refund 7.")
            return await super().__call__(tenant, body)

    model = Interrupted(*SCRIPT[:3], {"act": ["shop.refund"]}, REFUND | {"amount": 7}, NO_CLAIM, AGREES, REPORT)
    await shop.start(model, template={"capsules": ["policy"]})
    assert (await shop.run(task="Refund ann.")).status == "succeeded"
    assert [effect["amount"] for effect in shop.effects] == [7]
    assert not any("Refund 5." in prompt_of(model, index) for index in range(3, 8))


async def test_a_callers_action_is_sent_only_while_its_basis_holds(shop, notes):
    notes.add("Bob's.", id="bobs", subject="bob")
    await shop.start()
    owner = await shop.submit(open=True)

    async def send(capsule_id, version):
        call = Call(tool="shop.about", based_on=[Ref(id=capsule_id, version=version)])
        return await shop.service.add_action(owner, "app", call, None)

    sent = await send("policy", 1)
    assert notes.correct("policy", "Refund 7.").claimed_actions == [sent.id]
    late = [await send(*basis) for basis in [("policy", 1), ("gone", 1), ("bobs", 1), ("policy", 2)]]
    assert [(each.status, each.decided_by) for each in late] == [("denied", "memory")] * 3 + [("executed", "oracle")]


async def test_what_a_tool_said_is_remembered_as_untrusted_and_widens_nothing_later(shop, notes):
    await shop.start(ScriptedModel(*SCRIPT), template={"capsules": ["policy"]})
    finding, summary = map(notes.get, (await shop.run(task="Refund ann.", subject="ann")).remembered)
    assert "ann-2" in finding.text and "Refunded." in summary.text
    assert (finding.depends_on, summary.depends_on) == (["policy"], ["policy", finding.id])
    assert finding.trust == summary.trust == "untrusted"

    guarded = REFUND_RULE | {"arguments": {"order_id": {"origin": "trusted"}, "amount": {"maximum": 50}}}
    outcomes = {}
    for capsule_id, observed in (("policy", []), (summary.id, [NO_CLAIM])):
        model = ScriptedModel({"act": ["shop.refund"]}, REFUND, *observed, AGREES, REPORT)
        await shop.start(model, allow=[guarded], template={"capsules": [capsule_id], "limits": {"rounds": 1}})
        (action,) = (await shop.run(task="Do as before.", subject="ann")).actions
        outcomes[capsule_id] = action.untrusted, action.status
    assert outcomes == {"policy": (False, "executed"), summary.id: (True, "denied")}
    assert {finding.id, summary.id} <= set(notes.correct("policy", "Refund 7.").stale)


async def test_a_report_that_goes_stale_stays_so(shop, notes):
    await shop.start(ScriptedModel({"read": []}, REPORT), template={"capsules": ["policy"]})
    (report,) = (await shop.run(task="Refund ann.", subject="ann")).remembered
    notes.correct("policy", "Refund 7.")
    assert summaries.take_rebuild(notes.store) is None
    assert notes.statuses(report) == ["stale"] and "Refunded." in notes.get(report).text


async def test_a_missing_capsule_fails_the_workflow_and_says_so(shop, notes):
    await shop.start(template={"capsules": ["polcy"]})
    assert "no capsule 'polcy'" in (await shop.run(task="Refund ann.")).error


async def test_erasure_empties_workflows_that_ended_or_wait_and_keeps_the_audit_chain(shop, notes):
    model = ScriptedModel({"read": ["shop.list_orders"]}, {"customer": "ann"}, {"report": MARKER}, *SCRIPT[:-1])
    await shop.start(model, allow=WITH_APPROVAL, template={"capsules": ["policy"]})
    ended, waiting = [await shop.run(task=f"Help {MARKER}.", subject=MARKER) for _ in range(2)]
    bystander = await shop.run(("about", {}), task="Unrelated.")
    assert (ended.status, waiting.status) == ("succeeded", "waiting") and files_with(shop.state, MARKER)

    token = shop.service.reader.row(Owner("acme", ended.id)).token
    erased = notes.erase(subject=MARKER)

    assert set(erased) == {ended.id, waiting.id, *ended.remembered}
    after = {each.id: each for each in shop.service.reader.page(Viewer("acme"), 10, None).data}
    assert [(after[each.id].status, after[each.id].erased) for each in (ended, waiting)] == [
        ("succeeded", True),
        ("cancelled", True),
    ]
    assert after[bystander.id] == bystander and shop.effects == []
    assert verify(shop.service.reader.audit(Viewer("acme"), 100, 0).data).num_erased > 10
    assert files_with(shop.state, MARKER) == []
    for action in (*ended.actions, *waiting.actions):
        assert files_with(shop.state, action.digest) == []
    for made_from_text in (token.split(".")[1], digest_of(MARKER)[:24], ended.remembered[0]):
        assert files_with(shop.state, made_from_text) == []


async def test_erasing_a_shared_note_takes_the_agents_words_and_leaves_what_was_done(either_database, shop, notes):
    notes.correct("policy", f"Refund {MARKER}.")
    quoting = [*SCRIPT[:2], REFUND | {"order_id": "ann-1"}, NO_CLAIM, AGREES | {"why": MARKER}]
    first = [{"read": ["shop.list_orders"], "why": MARKER}, {"customer": "ann"}, {"report": MARKER}]
    model = ScriptedModel(*first, *quoting, {"act": ["shop.refund"]}, REFUND, NO_CLAIM, AGREES)
    await shop.start(model, allow=WITH_APPROVAL, template={"capsules": ["policy"]})
    ended, waiting = [await shop.run(task="Help her.", subject="ann") for _ in range(2)]

    done = erasure.erase(notes.store, CURATOR, ErasureRequest(ids=["policy"]))
    notes.add("Refund 5.", id="policy")

    assert (done.derived, done.redacted) == (done.erased[1:], sorted([ended.id, waiting.id]))
    after = shop.service.reader.workflow(Owner("acme", ended.id))
    assert (after.task, after.actions, after.result) == ("Help her.", ended.actions, "[erased]")
    again = await shop.rested(Owner("acme", waiting.id))
    assert [(each.status, each.arguments) for each in again.actions[1:]] == [
        ("denied", {}),
        ("awaiting_approval", REFUND),
    ]
    entries = shop.service.reader.audit(Viewer("acme"), 100, 0).data
    assert verify(entries).num_erased and all(each.payload for each in entries if each.kind == "effect")
    erasure.compact(notes.store.engine)
    assert MARKER not in str(rows_of(shop.config().database_target)) and files_with(shop.state, MARKER) == []


@pytest.mark.parametrize(("remember", "is_shared"), [(None, False), (True, False), ("shared", True)])
async def test_without_a_subject_nothing_is_remembered_unless_the_template_shares_it(shop, notes, remember, is_shared):
    await shop.start(ScriptedModel(*SCRIPT), template={"capsules": ["policy"], "remember": remember})
    remembered = (await shop.run(task="Refund ann.")).remembered
    notes.store.embed_due()
    assert set(notes.search("ann-2", "bob")) == {"policy", *remembered} and bool(remembered) == is_shared
