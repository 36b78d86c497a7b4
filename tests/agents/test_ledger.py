import time
from contextlib import suppress
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memplane.agents.audit import BrokenChain, verify
from memplane.agents.authority.scope import BudgetCharge, Grant
from memplane.agents.config import WorkflowsConfig
from memplane.agents.ledger.approvals import decide
from memplane.agents.ledger.change import Ledger
from memplane.agents.ledger.effects import Effects
from memplane.agents.ledger.reader import Authority, LedgerReader
from memplane.agents.ledger.workflows import Workflows
from memplane.agents.workflow import ENDED, Approval, Call, Outcome, Owner, Rejection, Resolution, Submission
from memplane.memory.access import Viewer
from memplane.storage.database import open_database
from memplane.storage.records import new_id
from memplane.storage.workflow_tables import audit_entries
from memplane.wire.errors import ApiError

OTHERS = ["executed", "failed", "in_doubt", "refuse", "approve", "approve", "reject", "resolve", "cancel", "die"]
STEPS = st.tuples(st.sampled_from(["claim"] * 8 + OTHERS), st.integers(0, 3))
AMOUNTS = [Decimal(text) for text in ("0.1", "0.2", "0.3", "0.4")]
MOST, MOST_UNAPPROVED = Decimal("0.6"), Decimal("0.3")


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def ledger(request, tmp_path_factory):
    is_file = request.param == "sqlite"
    engine = open_database(
        tmp_path_factory.mktemp("ledger") / "db" if is_file else request.getfixturevalue("postgres").new_database()
    )
    yield Ledger(engine)
    engine.dispose()


def new_workflow(ledger):
    owner = Owner(new_id("tenant"), new_id("wf"))
    submission = Submission(template="t", actions=[Call(tool="s.t", arguments={"n": "marker"})] * 4)
    Workflows(ledger).create(owner, submission, Authority("t", "", {}, ""), int(time.time()) + 600)
    return owner


def log_of(ledger, owner):
    return LedgerReader(ledger.engine).audit(Viewer(owner.tenant), 1000, 0)


@settings(max_examples=30)
@given(history=st.lists(STEPS, min_size=6, max_size=20))
def test_no_history_sends_a_call_twice_unapproved_past_its_limits_or_after_the_end(ledger, history):
    owner, reader, effects = (
        new_workflow(ledger),
        LedgerReader(ledger.engine),
        Effects(ledger, WorkflowsConfig(), "worker"),
    )
    sent, undone = [], set()
    for step, index in history:
        workflow = reader.workflow(owner)
        action = workflow.actions[index]
        grant = Grant(3, (BudgetCharge(owner.tenant, "n", AMOUNTS[index], MOST, MOST_UNAPPROVED),), None, 60)
        decisions = {
            "approve": Approval(digest=action.digest),
            "reject": Rejection(),
            "resolve": Resolution(outcome="failed"),
        }
        if step == "claim" and effects.claim(owner, action, grant):
            assert workflow.status not in ENDED and index not in sent and len(sent) < 3
            sent.append(index)
            live = set(sent) - undone
            assert sum(AMOUNTS[each] for each in live) <= (MOST if action.approved_by else MOST_UNAPPROVED)
        elif step in ("executed", "failed", "in_doubt") and index in sent and action.status == "pending":
            effects.settle(owner, action.id, 1, Outcome(step))
        elif step in decisions:
            with suppress(ApiError):
                decide(ledger, owner, action.id, "boss", decisions[step])
                undone |= {index} if step == "resolve" else set()
        elif step == "refuse":
            effects.refuse(owner, action.id, Outcome("denied"), "oracle")
        elif step == "cancel":
            Workflows(ledger).end(owner, "cancelled")
        elif step == "die":
            effects.abandon("worker")
    effects.abandon("worker")
    Workflows(ledger).end(owner, "cancelled")
    actions, log = reader.workflow(owner).actions, log_of(ledger, owner)
    assert [action.status != "denied" for action in actions] == [index in sent for index in range(4)]
    assert not {"pending", "awaiting_approval"} & {action.status for action in actions}
    with ledger.change(owner) as change:
        assert change.total_with(owner.tenant, Decimal(0)) == sum(AMOUNTS[each] for each in set(sent) - undone)
    assert verify(log.data).head == log.head
    assert [entry.action_id for entry in log.data if entry.event == "allowed"] == [actions[index].id for index in sent]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"event": "denied"}, "entry 3 has been changed"),
        ({"actor": "boss"}, "entry 3 has been changed"),
        ({"payload": {"tool": "other"}}, "payload of entry 3"),
        ({"salt": None}, "payload of entry 3"),
        ({"number": 99}, "entry 3 is missing"),
    ],
)
def test_any_edit_breaks_the_chain(ledger, edit, message):
    owner = new_workflow(ledger)
    with ledger.engine.begin() as db:
        db.execute(audit_entries.update().filter_by(tenant=owner.tenant, number=3).values(edit))
    with pytest.raises(BrokenChain, match=message):
        verify(log_of(ledger, owner).data)


def test_the_chain_survives_the_erasure_of_its_payloads_and_shows_a_cut_end(ledger):
    owner = new_workflow(ledger)
    with ledger.engine.begin() as db:
        db.execute(audit_entries.update().filter_by(tenant=owner.tenant).values(salt=None, payload=None))
    log = log_of(ledger, owner)
    assert verify(log.data, [log.head.hash]) == (log.head, 5)
    assert "marker" not in log.model_dump_json() and len({entry.digest for entry in log.data}) == 5
    with pytest.raises(BrokenChain, match="cut or rebuilt"):
        verify(log.data[:-1], [log.head.hash])
