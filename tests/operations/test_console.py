"""The console in a real Chromium."""

import pytest
from live_cluster import new_tokens
from programs import program
from selenium import webdriver
from selenium.common import NoSuchElementException, StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from memplane.cluster.client import Call

pytestmark = pytest.mark.nodes
HOSTILE = '<img src=x onerror="document.title=1"><b id=planted>'


class Page:
    def __init__(self, driver):
        self.driver = driver
        self._wait = WebDriverWait(driver, 90, 0.2, [NoSuchElementException, StaleElementReferenceException])

    def showing(self, panel, text):
        return self._wait.until(
            lambda _: text in (shown := self.driver.find_element(By.ID, panel).text) and shown, text
        )

    def click(self, panel, text):
        path = f'//*[@id="{panel}"]//button[text()="{text}"]'
        self._wait.until(lambda _: self.driver.find_element(By.XPATH, path).click() or True, text)

    def type(self, selector, text):
        self.driver.find_element(By.CSS_SELECTOR, selector).send_keys(text)


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    for flag in ("headless", "no-sandbox", "no-proxy-server", "disable-background-networking", "window-size=1280,1500"):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def page(browser, cluster):
    browser.get(f"{cluster.url}/console")
    (page := Page(browser)).type("#key", f"{cluster.key}\n")
    yield page
    assert not [entry for entry in browser.get_log("browser") if entry["source"] != "network"]
    assert not browser.find_elements(By.ID, "planted") and browser.title == "memplane"


def test_it_shows_the_tiers_the_hit_rate_and_why_reuse_stopped_and_fetches_nothing_else(cluster, page):
    first, second = cluster.replicas("tiny")
    cluster.complete(first, prompt := new_tokens(470))
    cluster.complete(second, prompt)
    assert "end of prompt, at 448" in page.showing("requests", "448 remote")
    assert page.showing("cluster", first["id"]).count("of 192 MiB") == 2
    page.showing("hits", "of prompt tokens were reused")
    assert page.driver.find_elements(By.CSS_SELECTOR, "#hits circle.reused")
    fetched = page.driver.execute_script("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert fetched and all(url.startswith(f"{cluster.url}/") for url in fetched)


def test_each_panel_needs_its_role_and_a_new_key_sees_nothing_of_the_last(cluster, page):
    page.showing("cluster", "dram")
    page.type("#key", "key-of-the-app\n")
    page.showing("cluster", "needs the role 'admin'")
    page.type("#key", "wrong\n")
    for panel in ("cluster", "hits", "requests", "workflows", "capsules"):
        page.showing(panel, "Enter an API key")


def test_an_approver_sees_the_exact_call_as_text_and_approves_and_rejects(page, app):
    texts = [f"{HOSTILE}\u202e", 12345678901234567891]
    calls = [Call(tool="shop.refund"), *(Call(tool="shop.note", arguments={"text": str(text)}) for text in texts)]
    workflow = app.workflows.submit(
        "order", HOSTILE, actions=[*calls, Call(tool="shop.pay", arguments={"n": texts[1]})]
    )
    app.workflows.wait(workflow.id)
    assert HOSTILE in page.showing("workflows", "awaiting approval")
    page.click("workflows", "order")
    shown = page.showing("workflow", "Approve")
    assert "shop.refund denied by oracle" in shown and "<b id=planted>\\u{202e}" in shown and f": {texts[1]}" in shown
    page.click("workflow", "Approve")
    page.showing("workflow", "shop.note executed by admin")
    page.showing("workflow", "shop.note awaiting approval")
    app.workflows.wait(workflow.id)
    page.showing("workflow", "waiting")
    page.type("#workflow input", "Not that one.")
    page.click("workflow", "Reject")
    page.showing("workflow", "Not that one.")
    assert [each.status for each in app.workflows.get(workflow.id).actions][1:3] == ["executed", "denied"]


def test_it_shows_the_steps_of_a_workflows_agents(page, app):
    workflow = app.workflows.wait(app.workflows.submit("answer", "Say something.").id)
    page.click("workflows", "answer")
    step = workflow.steps[0]
    page.showing("workflow", f"{step.role} reused {step.cached_tokens} of {step.prompt_tokens} tokens")


def test_a_capsule_shows_its_history_and_what_a_correction_made_stale(page, admin):
    fact = admin.capsules.add("The office closes at five.", id="hours")
    admin.capsules.add(HOSTILE, id="advice", depends_on=[fact.id])
    admin.capsules.correct(fact.id, "The office closes at six.")
    page.type("#query", "When does the office close?\n")
    page.click("capsules", "hours")
    shown = page.showing("capsule", "closes at five")
    assert f"advice v1 stale {HOSTILE}" in shown and "closes at six" in shown
