import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memplane.agents.ledger import Authority, Ledger, Outcome, new_id
from memplane.agents.tokens import Owner
from memplane.agents.workflow import ENDED, Call, Submission
from memplane.memory.database import open_database

STEPS = st.tuples(st.sampled_from(["claim"] * 4 + ["settle", "refuse", "cancel", "restart"]), st.integers(0, 3))


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    engine = open_database(tmp_path_factory.mktemp("ledger") / "db")
    yield Ledger(engine)
    engine.dispose()


@settings(derandomize=True, deadline=None, max_examples=40)
@given(history=st.lists(STEPS, max_size=12))
def test_no_history_claims_an_action_twice_past_its_count_or_after_the_end(ledger, history):
    owner = Owner("acme", new_id("wf"))
    ledger.create(owner, None, None, Submission(template="t", actions=[Call(tool="s.t")] * 4), Authority("t", {}, ""))
    actions, sent = ledger.workflow(owner).actions, []
    for step, index in history:
        action, ended = actions[index], ledger.workflow(owner).status in ENDED
        if step == "claim" and ledger.claim(owner, action, max_calls=2):
            assert not ended and action.id not in sent and len(sent) < 2
            sent.append(action.id)
        elif step == "settle" and action.id in sent:
            ledger.settle(owner, action.id, Outcome("executed"))
        elif step == "refuse":
            ledger.refuse(owner, action.id, Outcome("denied"), "oracle")
        elif step == "cancel":
            ledger.set_status(owner, "cancelled")
        elif step == "restart":
            ledger.fail_interrupted("It restarted")
    ledger.fail_interrupted("It restarted")
    for action in ledger.workflow(owner).actions:
        assert action.status in (("executed", "in_doubt") if action.id in sent else ("denied",))
