"""The console in a real Chromium. One file, so that the tests share a process, and with it a cluster."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from browser import DESKTOP, HOSTILE, PHONE, console
from live_cluster import new_tokens
from selenium.webdriver import ActionChains, Keys
from shop import SCRIPT
from waiting import until

from memplane.cluster.client import Call
from memplane.cluster.http.auth import Keyring
from memplane.engine.reuse import MissCause

pytestmark = pytest.mark.slow
SILENCE = "No answer from the cluster since"


def card_with(text):
    return f'//article[contains(., "{text}")]'


def notes_sent(cluster):
    path = cluster.folder / "effects.jsonl"
    return [json.loads(line).get("note") for line in path.read_text().splitlines()] if path.exists() else []


# Keys


def test_it_says_whose_key_it_is_and_what_it_may_do_and_signs_out(signed_out, tenant):
    page = signed_out
    tenant.run("note", {"text": "Hello"})
    assert "does not know" not in page.showing("Sign in")
    page.sign_in("wrong")
    page.showing("This cluster does not know that key.")

    page.sign_in(tenant.app_key)
    assert "Replicas and tiers need the role admin" in page.showing("Awaiting approval 1")
    page.all("header summary")[0].click()
    shown = page.showing(f"app of {tenant.name} (use)", "header")
    assert "use: may call models" in shown and "approve: may not approve" in shown
    page.go("/approvals")
    page.showing("Deciding this needs a key with the role approve.")
    assert not page.all(".decision")

    page.sign_out()
    page.showing("Sign in")
    page.driver.get(f"{page.url}/console/")
    assert "does not know" not in page.showing("Sign in")
    assert page.run("return sessionStorage.length + localStorage.length") == 0


def test_the_key_that_submitted_a_workflow_gets_no_buttons_for_it(page, tenant):
    calls = [Call(tool="shop.note", arguments={"text": "Mine"})]
    workflow = tenant.ops.workflows.submit("order", parameters={"customer": "ann"}, actions=calls)
    tenant.ops.workflows.wait(workflow.id)
    for address in ("/approvals", f"/workflows/{workflow.id}"):
        page.go(address)
        page.showing("so another key must decide it")
        assert not page.all(".decision")


def test_a_cluster_with_no_keys_needs_no_sign_in(cluster, browser, monkeypatch):
    monkeypatch.setattr(cluster.ingress._gateway, "_keyring", Keyring({}))
    with console(browser, cluster.url) as page:
        assert "Sign out" not in page.showing("This cluster has no keys", "header")
        page.showing("KV pool")


# What it shows is current


def test_a_frozen_ingress_is_reported_and_a_new_key_starts_empty(cluster, page, tenant, other_tenant):
    tenant.run("note", {"text": "Of the first tenant"})
    page.go("/approvals")
    page.field("Reason to reject").send_keys("Half a rea")
    with cluster.frozen():
        page.refresh_now()
        assert re.search(rf"{SILENCE} \d\d:\d\d:\d\d", page.showing(SILENCE, ".alerts"))
        assert [button.is_enabled() for button in page.all(".decision button")] == [False, False]
    page.button("Approve")
    assert not page.text(".alerts") and page.field("Reason to reject").get_property("value") == "Half a rea"

    with cluster.frozen("/v1/actions") as held:
        page.refresh_now()
        until(lambda: held)
        page.sign_out()
        page.showing("Sign in")
        page.go("/approvals")
        page.field("API key").send_keys(f"{other_tenant.key}\n")
        assert "first tenant" not in page.showing(other_tenant.name, "body")
    assert "first tenant" not in page.showing("No action here needs a person.", "body")


def test_a_late_answer_for_the_last_view_is_dropped(cluster, page, tenant):
    capsule = tenant.ops.capsules.add("The late one.")
    with cluster.frozen(f"/v1/capsules/{capsule.id}") as held:
        page.run("location.hash = arguments[0]", f"/memory/{capsule.id}")
        until(lambda: held)
        page.go("/memory/absent")
    page.refresh_now()
    assert "The late one." not in page.showing("There is no capsule 'absent'.")


class NotFound(BaseHTTPRequestHandler):
    """Answers as a proxy does when nothing is behind it."""

    def do_GET(self):
        self.send_error(404)
        self.server.num_answered += 1


def test_a_stopped_cluster_gets_one_message_and_a_restarted_one_shows_only_its_own_requests(cluster, page, tenant):
    before = tenant.complete(new_tokens(20))
    page.go("/requests")
    page.showing(before)
    with cluster.stopped():
        page.refresh_now()
        message = page.until(lambda: "last error" not in page.text(".alerts") and page.text(".alerts"))
        with ThreadingHTTPServer(("127.0.0.1", cluster.config.http.port), NotFound) as proxy:
            proxy.num_answered = 0
            threading.Thread(target=proxy.serve_forever, args=[0.05]).start()
            try:
                until(lambda: page.refresh_now() or proxy.num_answered > 1, period_s=0.2)
            finally:
                proxy.shutdown()
        assert message.startswith(SILENCE) and page.text(".alerts") == message
    after = tenant.complete(new_tokens(20))
    assert before not in page.showing(after)
    assert not page.text(".alerts")


def test_a_search_and_a_capsule_follow_a_correction_and_an_erasure(page, tenant):
    tenant.ops.capsules.add("The office closes at five.", id="hours")
    page.go("/memory")
    page.submit("Search", "When does the office close?")
    page.showing("closes at five")
    tenant.ops.capsules.correct("hours", "The office closes at six.")
    assert "closes at five" not in page.showing("closes at six")  # With no help: it refreshes by itself.
    page.follow("hours")
    assert "Earlier versions Version 1" in page.showing("closes at five")
    tenant.ops.capsules.erase(["hours"])
    page.refresh_now()
    assert "closes at" not in page.showing("There is no capsule 'hours'.")
    page.driver.back()
    page.showing("No capsule matches.")


# Memory


def add_family(tenant):
    tenant.ops.capsules.add("Refunds take 30 days.", id="policy")
    tenant.ops.capsules.add("Ann's refund comes in March.", id="anns", subject="ann", depends_on=["policy"])
    tenant.ops.capsules.add("Remind Ann in March.", id="reminder", subject="ann", depends_on=["anns"])


def test_a_curator_sees_all_that_a_correction_makes_stale_and_corrects_in_place(page, tenant):
    add_family(tenant)
    page.go("/memory/policy")
    assert page.ids() == ["anns", "reminder"]
    assert (len(page.all(".graph a")), len(page.all(".graph path"))) == (3, 2)

    page.press("Correct")
    page.field("The corrected text").send_keys(Keys.CONTROL, "a", Keys.NULL, "Refunds take 14 days.")
    tenant.ops.capsules.correct("policy", "Refunds take 20 days.")
    page.refresh_now()
    page.showing("Refunds take 20 days.")
    assert not page.all("button.primary")[0].is_enabled()
    page.press("I have read it")
    page.press("Save the correction")
    page.showing("Saved as version 3.", ".notice")
    assert tenant.ops.capsules.get("policy").text == "Refunds take 14 days."
    assert page.texts("tbody .badge") == ["stale", "stale"]


def test_a_corrections_receipt_names_what_the_page_drew(page, tenant):
    add_family(tenant)
    page.go("/memory/policy")
    drawn = page.ids()
    page.press("Correct")
    page.field("The corrected text").send_keys(" Or 40.")
    page.press("Save the correction")
    stale = re.search(r"Now stale: (.*?)\.", page.showing("Now stale", ".notice"))[1]
    assert sorted(stale.split(", ")) == drawn == ["anns", "reminder"]


def test_an_action_that_rests_on_a_capsule_is_drawn_with_it_and_has_an_address(page, tenant):
    capsule = tenant.ops.capsules.add("Ann likes notes.")
    calls = [Call(tool="shop.note", arguments={"text": "For Ann"}, based_on=[capsule.ref])]
    workflow = tenant.app.workflows.submit("order", parameters={"customer": "ann"}, actions=calls)
    (action,) = tenant.app.workflows.wait(workflow.id).actions
    page.go(f"/memory/{capsule.id}")
    assert page.ids() == [action.id] and len(page.all(".graph a")) == 2
    page.go("/approvals")
    page.submit("Action id", action.id)
    assert f"It rests on {capsule.id} v1" in page.showing("For Ann") and page.address == f"/approvals/{action.id}"


def test_forgetting_asks_first_and_asks_again_if_more_would_go(page, tenant):
    add_family(tenant)
    page.go("/memory/anns")
    page.press("Forget")
    page.showing("Erased with it: reminder.")
    page.press("Keep it")
    page.press("Forget")
    page.showing("Erased with it: reminder.")
    tenant.ops.capsules.add("Call Ann.", id="call", subject="ann", depends_on=["anns"])
    page.press("Erase 2 records")
    page.showing("Nothing was erased", ".notice")
    assert tenant.http.get("/v1/capsules/anns").status_code == 200
    page.press("Erase 3 records")
    assert "March" not in page.showing("Erased 3 records.")
    page.go("/memory")
    assert page.ids() == ["policy"]


def test_a_key_that_cannot_curate_sees_a_subjects_capsules_only_by_naming_the_subject(signed_out, tenant):
    page = signed_out
    add_family(tenant)
    page.sign_in(tenant.app_key)
    page.go("/memory/policy")
    assert "anns" not in page.text() and not page.all("main button")
    page.go("/memory")
    assert page.ids() == ["policy"]
    page.submit("Subject", "ann")
    page.follow("anns")
    assert page.ids() == ["reminder"]


# Requests


def test_any_request_is_found_by_its_id_and_shows_its_phases_and_where_it_left_the_cached_prompt(page, tenant):
    prompt = new_tokens(500)
    ids = [tenant.complete(new_tokens(10)), tenant.complete(prompt), tenant.complete([*prompt[:200], 7, *prompt[201:]])]
    ids += [tenant.complete(new_tokens(10)) for _ in range(7)]
    page.go("/requests")
    assert page.ids() == ids[::-1]
    page.submit("Request id", ids[2])
    shown = page.showing("Left the cached prompt at token 200")
    assert "Reuse stopped at token 192" in shown and "computed 308 62%" in shown
    figures = {phase: float(ms.replace(",", "")) for phase, ms in re.findall(r"(\w+) ([\d.,]+) ms \d+%", shown)}
    assert figures == pytest.approx(tenant.http.get(f"/v1/requests/{ids[2]}").json()["ms"], abs=0.5)
    page.follow(ids[1])
    page.showing("Reuse stopped at token 0")

    page.go("/requests")
    assert {option.get_property("value") for option in page.all("[name=miss] option")} == {"", *MissCause}
    page.choose("Reuse stopped", "diverged")
    assert page.ids() == [ids[2]]
    page.submit("Request id", "no/such?id")
    page.showing("No such model request")


def test_a_refused_request_shows_its_reason_and_no_phases(page, tenant):
    tenant.complete(new_tokens(10))
    refused = tenant.complete(new_tokens(3000))
    page.go("/requests")
    page.choose("Status", "failed")
    assert page.ids() == [refused] and not page.all("svg")
    page.follow(refused)
    assert "2048" in page.showing("refused 400").replace(",", "") and not page.all("svg")


# Workflows and approvals


def test_a_workflow_whose_call_was_denied_or_timed_out_is_no_success(page, tenant):
    late = tenant.run("note", {"text": "Quick"}, "hurried")
    denied = tenant.run("ship", {"order_id": "ann-1"})
    until(lambda: tenant.app.workflows.get(late.id).status == "succeeded")
    page.go("/workflows")
    assert page.texts("tbody .badge.bad") == ["denied", "timed out"]
    for workflow in (late, denied):
        page.go(f"/workflows/{workflow.id}")
        assert tenant.app.workflows.get(workflow.id).actions[0].reason in page.text()
        assert not page.all(".good")


def test_a_workflow_shows_its_agents_steps(cluster, page, tenant):
    cluster.model.answers += SCRIPT
    workflow = tenant.app.workflows.submit("order", "Refund Ann.", parameters={"customer": "ann"})
    tenant.app.workflows.wait(workflow.id)
    page.go(f"/workflows/{workflow.id}")
    shown = page.showing("supervisor reused 64 of 100 prompt tokens")
    assert "Report Refunded." in shown and "shop.refund executed" in shown


def test_a_double_click_approves_one_action_once_and_shows_no_error(cluster, page, tenant):
    spared = tenant.run("note", {"text": "Not this"})
    chosen = tenant.run("note", {"text": "Only once"})
    page.go("/approvals")
    ActionChains(page.driver).double_click(page.button("Approve", card_with("Only once"))).perform()
    page.showing("Approved shop.note.", ".notice.good")
    until(lambda: tenant.app.workflows.get(chosen.id).status == "succeeded")
    assert notes_sent(cluster).count("Only once") == 1
    assert tenant.app.workflows.get(spared.id).actions[0].status == "awaiting_approval"
    page.follow(spared.id)
    assert not page.all(".notice")


def test_a_decision_that_came_too_late_is_an_error_of_that_view_alone(page, tenant):
    workflow = tenant.run("note", {"text": "Withdrawn"})
    page.run("Object.defineProperty(document, 'hidden', { value: true })")  # So that no refresh tells it first.
    page.go("/approvals")
    tenant.app.workflows.cancel(workflow.id)
    page.press("Approve")
    page.showing("The action is denied", ".notice.bad")
    page.follow("Workflows")
    assert not page.all(".notice")


def test_an_approver_has_all_that_the_decision_needs_and_keeps_what_they_typed(page, tenant):
    arguments = {"order_id": "ann\u00a01\u202e p\u0430y", "amount": 9007199254740993}
    workflow = tenant.run("refund", arguments, "repay", task="Pay Ann back.", customer="Ann Lee", subject="ann")
    page.go("/approvals")
    shown = page.text()
    assert re.search(r"Deadline [-\d: ]+, in \d+ min", shown)
    for expected in ("Subject ann", "customer Ann Lee", "Pay Ann back.", "amount 9007199254740993"):
        assert expected in shown
    assert page.texts(".values mark") == ["U+00A0", "U+202E", "U+0430"]

    reason = page.field("Reason to reject")
    reason.send_keys("Wrong order", Keys.SHIFT, *[Keys.LEFT] * 5)
    tenant.run("note", {"text": "A newer one"})
    page.refresh_now()
    page.showing("A newer one")
    assert page.driver.switch_to.active_element == reason
    page.keys("amount", Keys.ENTER)
    page.press("Reject", card_with("shop.refund"))
    page.showing("Rejected shop.refund.", ".notice")
    assert tenant.ops.workflows.get(workflow.id).actions[0].reason == "Rejected by ops: Wrong amount"


def test_selected_text_stays_selected_through_a_refresh(page, tenant):
    tenant.run("note", {"text": "Copy me"})
    page.go("/approvals")
    page.run("getSelection().selectAllChildren(document.querySelector('.value'))")
    tenant.run("note", {"text": "A newer one"})
    page.refresh_now()
    page.showing("A newer one")
    assert page.run("return `${getSelection()}`") == "Copy me"


# Lists


def test_pages_and_filters_reach_every_workflow_and_an_old_action_in_doubt_can_be_resolved(page, tenant):
    doubted = tenant.run("misbehave", {"how": "crash"})
    fields = {"parameters": {"customer": "ann"}, "open": True}
    waiting = [tenant.app.workflows.submit("order", **fields).id for _ in range(53)]
    until(lambda: not any(tenant.http.get(f"/v1/workflows?status={s}").json()["data"] for s in ("queued", "running")))
    page.go("/workflows")
    page.choose("Status", "waiting")
    pages = [page.ids()]
    while "This is the last page." not in page.text():
        page.follow("Next page")
        pages.append(page.ids())
    assert [each for ids in pages for each in ids] == waiting[::-1]

    page.driver.refresh()
    page.until(lambda: page.ids() == pages[-1], "the same page")
    assert page.field("Status").get_property("value") == "waiting"
    page.driver.back()
    page.until(lambda: page.ids() == pages[-2], "the page before")

    page.choose("Status", "any")
    page.choose("Has an action", "in doubt")
    assert page.ids() == [doubted.id]
    page.driver.back()
    page.until(lambda: page.field("Has an action").get_property("value") == "", "the filter as it was")
    page.follow("Overview")
    page.all("a.tile[href*=in_doubt]")[0].click()
    page.press("It had no effect")
    page.showing("No action here needs a person.")
    assert tenant.app.workflows.get(doubted.id).actions[0].status == "failed"


def test_an_old_stale_capsule_is_found_by_its_status(page, tenant):
    add_family(tenant)
    tenant.ops.capsules.correct("policy", "Refunds take 14 days.")
    newer = [tenant.ops.capsules.add(f"Note {number}.").id for number in range(25)]
    page.go("/memory")
    assert page.ids() == newer[::-1]
    page.follow("Next page")
    assert page.ids() == ["reminder", "anns", "policy"]
    page.choose("Status", "stale")
    assert page.ids() == ["reminder", "anns"]
    page.go("/memory?after=gone")
    page.follow("Go to the first page")
    assert page.ids() == newer[::-1]


def test_a_session_is_found_by_subject_and_shows_its_messages_in_pages_and_its_directives(page, tenant):
    messages = [{"role": ("user", "assistant")[index % 2], "content": f"Line {index}."} for index in range(60)]
    session = tenant.http.post("/v1/sessions", json={"subject": "ann", "messages": messages}).json()["id"]
    tenant.http.post("/v1/sessions", json={"subject": "bob"}).raise_for_status()
    drop = {"directives": [{"op": "drop", "messages": [2, 4]}], "warm": False}
    tenant.http.post(f"/v1/sessions/{session}/directives", json=drop).raise_for_status()
    page.go("/sessions")
    page.submit("Subject", "ann")
    assert page.ids() == [session]
    page.follow(session)
    shown = page.showing("2 user dropped")
    assert "Line 49." in shown and "Line 2." not in shown and "Line 50." not in shown and "2 to 3" in shown
    page.follow("Later")
    page.showing("Line 59.")


# Everyone can use it


def test_an_action_can_be_approved_by_keyboard_alone(cluster, signed_out, tenant):
    page = signed_out
    tenant.run("note", {"text": "By keyboard"})
    page.showing("Sign in")
    page.keys(tenant.key, Keys.ENTER)
    page.showing("Overview")
    page.tab_to("Awaiting approval")
    page.keys(Keys.ENTER)
    page.showing("By keyboard")
    assert page.driver.switch_to.active_element.text == "Approvals"
    page.tab_to("Approve")
    page.keys(Keys.SPACE)
    page.until(lambda: page.driver.switch_to.active_element.text == "Approved shop.note.", "focus on the notice")
    until(lambda: "By keyboard" in notes_sent(cluster))


def test_every_view_shows_hostile_text_as_text_labels_its_fields_and_fits_a_phone(page, tenant):
    text = HOSTILE + "W" * 150
    tenant.ops.capsules.add(text, id="source", subject=text)
    tenant.ops.capsules.add(text, id="derived", subject=text, depends_on=["source"])
    workflow = tenant.run("note", {"text": text}, task=text, customer=text, subject=text)
    body = {"subject": text, "messages": [{"role": "user", "content": text}]}
    session = tenant.http.post("/v1/sessions", json=body).json()["id"]
    body = {"model": "tiny", "prompt": "Hello", "max_tokens": 2, "subject": text}
    tenant.http.post("/v1/completions", json=body, headers={"x-request-id": HOSTILE}).raise_for_status()

    def check():
        assert HOSTILE[:20] in page.text(), page.address
        assert not page.all("#planted, img"), page.address
        for size in (DESKTOP, PHONE):
            page.resize(*size)
            overflow = page.run("return document.documentElement.scrollWidth - document.documentElement.clientWidth")
            assert overflow == 0, (page.address, size)
        assert page.run("return [...document.querySelectorAll('input, select')].every((e) => e.labels.length)")

    lists = ["/overview", "/approvals", "/workflows", "/memory", "/sessions"]
    for address in [*lists, f"/workflows/{workflow.id}", "/memory/source", f"/sessions/{session}", "/requests"]:
        page.go(address)
        page.showing(HOSTILE[:20])
        check()
    page.follow(HOSTILE)
    page.showing("Where the time went")
    check()
    for address in ("/constructor", "/overview/%", "/<b id=planted>"):
        page.go(address)
        page.showing("The console has no view at this address.")


def test_it_follows_the_systems_light_or_dark(page):
    def brightness(scheme):
        page.prefer(scheme)
        return sum(map(int, re.findall(r"\d+", page.run("return getComputedStyle(document.body).backgroundColor"))))

    assert brightness("dark") < 100 < 700 < brightness("light")


def test_its_files_need_no_key_and_no_string_can_become_markup(cluster, signed_out):
    for path in ("/console/", "/console/app.js", "/console/views/overview.js"):
        policy = cluster.http.get(path).raise_for_status().headers["content-security-policy"]
        assert policy.startswith("default-src 'none'; script-src 'self';")
    assert cluster.http.get("/console/routes.py").status_code == 404
    assert signed_out.run("try { document.body.innerHTML = 'x' } catch (error) { return error.name }") == "TypeError"
    signed_out.driver.get_log("browser")  # That refusal is logged, and expected.
