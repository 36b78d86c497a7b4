"""The console in a real Chromium, driven as a person would: by labels and by the text that it shows."""

from contextlib import contextmanager

from programs import program
from selenium import webdriver
from selenium.common import (
    ElementClickInterceptedException,
    NoSuchElementException,
    StaleElementReferenceException,
    TimeoutException,
)
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

HOSTILE = '<img src=x onerror="document.title=1"><b id=planted>'
DESKTOP = (1280, 900)
PHONE = (360, 740)
_DEADLINE_S = 60
_NOT_YET = [NoSuchElementException, StaleElementReferenceException, ElementClickInterceptedException]


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    for flag in ("headless", "no-sandbox", "no-proxy-server", "disable-background-networking"):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver


@contextmanager
def console(driver, url):
    """Signed out. At the end, no script has failed, the policy has refused nothing, and no text became markup."""
    page = Console(driver, url)
    page.resize(*DESKTOP)
    driver.get(f"{url}/console")
    try:
        yield page
        assert not page.all("#planted") and driver.title.endswith("memplane")
        fetched = page.run("return performance.getEntriesByType('resource').map((each) => each.name)")
        assert fetched and all(name.startswith(f"{url}/") for name in fetched)
    finally:
        page.run("sessionStorage.clear()")
        driver.get("about:blank")
        errors = [entry for entry in driver.get_log("browser") if entry["source"] != "network"]
    assert not errors


class Console:
    def __init__(self, driver, url):
        self.driver = driver
        self.url = url

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def until(self, condition, what=""):
        try:
            return WebDriverWait(self.driver, _DEADLINE_S, 0.05, _NOT_YET).until(lambda _: condition())
        except TimeoutException:
            raise AssertionError(f"Waited in vain for {what!r}. The page says:\n{self.text('body')}") from None

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """With all white space as single spaces."""
        found = self.run("return [...document.querySelectorAll(arguments[0])].map((e) => e.innerText)", selector)
        return [" ".join(text.split()) for text in found]

    def text(self, selector="main"):
        return " ".join(self.texts(selector))

    def showing(self, text, selector="main"):
        """All that the element shows, once that includes `text`."""

        def shown():
            whole = self.text(selector)
            return text in whole and whole

        return self.until(shown, text)

    def ids(self):
        """Of the records in a list."""
        return self.texts("tbody td:first-child a")

    @property
    def address(self):
        return self.driver.current_url.partition("#")[2]

    def loaded(self):
        # The page learns of a new address from an event, which has run before a task that is queued now.
        self.driver.execute_async_script("setTimeout(arguments[0])")
        self.until(lambda: self.all("main[aria-busy=false]"), "the view")

    def go(self, address):
        self.run("location.hash = arguments[0]", address)
        self.loaded()

    def refresh_now(self):
        """As when its tab comes to the front. It spares a test the wait for the next refresh."""
        self.run("document.dispatchEvent(new Event('visibilitychange'))")

    def sign_in(self, key):
        self.field("API key").send_keys(f"{key}\n")
        self.loaded()

    def sign_out(self):
        self.press("Sign out")

    def field(self, label, within=""):
        path = f'{within}//label[starts-with(., "{label}")]/*'
        return self.until(lambda: self.driver.find_element(By.XPATH, path), label)

    def submit(self, label, text):
        field = self.field(label)
        field.clear()
        field.send_keys(f"{text}\n")
        self.loaded()

    def choose(self, label, choice):
        Select(self.field(label)).select_by_visible_text(choice)
        self.loaded()

    def button(self, label, within=""):
        path = f'{within}//button[starts-with(., "{label}") and not(@disabled)]'
        return self.until(lambda: self.driver.find_element(By.XPATH, path), label)

    def press(self, label, within=""):
        self.until(lambda: self.button(label, within).click() or True, label)

    def follow(self, text):
        self.until(lambda: self.driver.find_element(By.LINK_TEXT, text).click() or True, text)
        self.loaded()

    def keys(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def tab_to(self, name):
        """Each stop on the way must have a name, and show that it has the focus."""
        for _ in range(40):
            self.keys(Keys.TAB)
            focused = self.driver.switch_to.active_element
            if focused.tag_name != "body":
                assert focused.accessible_name and focused.value_of_css_property("outline-style") != "none"
                if focused.accessible_name.startswith(name):
                    return
        raise AssertionError(f"Tab never reached {name!r}")

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
