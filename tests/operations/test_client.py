import subprocess
import sys
from datetime import UTC, datetime

import pytest

from memplane.cluster.client import Call, Client, Directive, MemplaneError

pytestmark = pytest.mark.nodes


def test_it_imports_neither_ray_nor_torch():
    code = "import sys, memplane.cluster.client; sys.exit(bool({'ray', 'torch', 'vllm', 'numpy'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_workflow_waits_for_a_second_key_and_its_events_tell_it_all(app, admin):
    calls = [Call(tool="shop.note", arguments={"text": "Yes\u2028é"}), Call(tool="shop.note", arguments={"text": "No"})]
    workflow = app.workflows.submit("order", actions=calls, idempotency_key="notes")
    assert app.workflows.submit("order", actions=calls, idempotency_key="notes").id == workflow.id
    first = app.workflows.wait(workflow.id).actions[0]
    with pytest.raises(MemplaneError, match="role 'approve'") as refusal:
        app.workflows.approve(workflow.id, first)
    assert refusal.value.status == 403 and refusal.value.request_id
    admin.workflows.approve(workflow.id, first)
    seen = []
    for event in app.workflows.events(workflow.id):
        seen.append(event.number)
        if event.data["status"] == "awaiting_approval" and event.data["id"] != first.id:
            admin.workflows.reject(workflow.id, app.workflows.get(workflow.id).actions[1], "Too curt.")
    assert seen == list(range(1, len(seen) + 1))
    assert [action.status for action in app.workflows.get(workflow.id).actions] == ["executed", "denied"]
    assert [event.number for event in app.workflows.events(workflow.id, after=seen[-2])] == seen[-1:]
    assert workflow.id in [each.id for each in app.workflows.list()]


def test_an_open_workflow_takes_calls_until_it_is_closed_or_cancelled(app):
    workflow = app.workflows.submit("order", open=True)
    assert app.workflows.act(workflow.id, Call(tool="shop.refund")).status == "denied"
    app.workflows.close(workflow.id)
    assert list(app.workflows.events(workflow.id))[-1].data["status"] == "succeeded"
    assert app.workflows.cancel(app.workflows.submit("order", open=True).id).status == "cancelled"


def test_capsules_are_added_found_corrected_and_erased(app):
    own = {"subject": "ann & bob?"}
    fact = app.capsules.add("The kettle is blue.", id="kettle.1", valid_from=datetime(2020, 1, 1, tzinfo=UTC), **own)
    derived = app.capsules.add("Buy blue cups.", depends_on=[fact.ref], **own)
    assert app.capsules.search("What colour is the kettle?", **own)[0].id == fact.id
    assert app.capsules.correct(fact.id, "The kettle is red.", if_version=1, **own).stale == [derived.id]
    assert [each.version for each in app.capsules.versions(fact.id, **own)] == [1, 2]
    assert [each.status for each in app.capsules.list(depends_on=fact.id, **own)] == ["stale"]
    assert {fact.id, derived.id} <= set(app.capsules.erase(**own).erased)
    for stray in (fact.id, "..", "a?b"):
        with pytest.raises(MemplaneError) as refusal:
            app.capsules.get(stray, **own)
        assert refusal.value.status == 404


def test_a_session_is_talked_to_edited_forked_rolled_back_and_erased(app):
    session = app.sessions.create([{"role": "system", "content": "Be brief."}])
    assert [app.sessions.send(session.id, text, max_tokens=3).message_index for text in ("One", "Two")] == [2, 4]
    (applied,) = app.sessions.direct(session.id, Directive(op="drop", messages=(1, 3)), warm=False)
    assert applied.dropped and app.sessions.get(session.id).messages[1].status == "dropped"
    fork = app.sessions.fork(session.id, messages=3)
    assert app.sessions.rollback(session.id, messages=1).num_messages == 1
    assert session.id in app.sessions.erase(session.id).erased
    assert {session.id, fork.id} & {each.id for each in app.sessions.list()} == {fork.id}


def test_a_list_goes_on_past_its_first_page(app, monkeypatch):
    monkeypatch.setattr("memplane.cluster.client._PAGE_SIZE", 2)
    made = {app.sessions.create(subject="many").id for _ in range(5)}
    assert {each.id for each in app.sessions.list(subject="many")} == made


def test_a_wrong_key_says_so(cluster):
    with Client(cluster.url, "wrong") as client, pytest.raises(MemplaneError, match="key is not known"):
        client.workflows.get("wf")
