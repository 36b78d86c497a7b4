"""The console in a real Chromium, on two nodes and two ingresses. tests/console has the rest of its tests."""

import pytest
from browser import HOSTILE, chromium, console
from live_cluster import new_tokens

from memplane.cluster.client import Call

pytestmark = pytest.mark.nodes


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


@pytest.fixture
def page(browser, cluster):
    with console(browser, cluster.url) as page:
        page.sign_in(cluster.key)
        yield page


def test_it_shows_both_nodes_and_reuse_from_one_on_the_other(cluster, page):
    first, second = cluster.replicas("tiny")
    assert page.showing(first["id"]).count("of 192 MiB") == 2 and second["id"] in page.text()
    prompt = new_tokens(470)
    cluster.complete(first, prompt)
    cluster.complete(second, prompt)
    page.go("/requests?miss=end_of_prompt")
    page.showing("470 448 (95%)", "tbody tr:first-child")
    page.follow(page.ids()[0])
    shown = page.showing("reused from another node 448")
    assert f"Replica {second['id']}" in shown and "Reuse stopped at token 448" in shown


def test_its_pages_hold_the_requests_of_both_ingresses_once_each(cluster, page):
    body = {"model": "tiny", "prompt": "Hello", "max_tokens": 1, "subject": "paged"}
    # Each has a new connection, so the chance that one ingress takes all 30 is 2 in a billion.
    ids = [cluster.http.post("/v1/completions", json=body).headers["x-request-id"] for _ in range(30)]
    page.go("/requests?subject=paged")
    page.until(lambda: page.ids() == ids[:4:-1], "the newest 25")
    page.follow("Next page")
    assert page.ids() == ids[4::-1]
    page.submit("Request id", ids[2])
    page.showing("Where the time went")


def test_an_approver_approves_and_rejects_calls_that_other_nodes_send(page, app):
    calls = [Call(tool="shop.note", arguments={"text": text}) for text in (HOSTILE, "The second")]
    workflow = app.workflows.submit("order", actions=calls)
    page.go("/approvals")
    page.showing(HOSTILE)
    page.follow(workflow.id)
    page.press("Approve")
    page.showing("shop.note executed approved by admin")
    page.field("Reason to reject").send_keys("Not that one.")
    page.press("Reject")
    assert "Rejected by admin: Not that one." in page.showing("Outcome partial")
    assert [action.status for action in app.workflows.get(workflow.id).actions] == ["executed", "denied"]
