"""What the tests in Chromium share. Screenshots are left beside the server logs."""

import os

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.chrome.service import Service

from support.checks import StreamTable
from support.live import LiveQuery
from support.waiting import until

IN_BROWSER = [
    pytest.mark.slow,
    pytest.mark.skipif(
        "/postgresql/15/" not in os.environ["TRICKLE_BINDIR"], reason="the pages are the same on every version"
    ),
]

SHOP = """
    CREATE TABLE customers (id int PRIMARY KEY, name text, region text);
    CREATE TABLE orders (id int PRIMARY KEY, customer int, amount numeric);
    INSERT INTO customers
    SELECT n, (ARRAY['Ada', 'Bea', 'Cy', 'Dov', 'Eli', 'Fay'])[1 + n % 6] || ' ' || chr(64 + n) || '.',
        (ARRAY['East', 'North', 'South', 'West'])[1 + n % 4] FROM generate_series(1, 12) n;
    INSERT INTO orders SELECT n, 1 + n % 12, 10 + n % 12 * 3.7 FROM generate_series(1, 600) n
"""
TOP = """SELECT c.id, c.name, c.region, t.total FROM customer_totals t JOIN customers c ON c.id = t.customer
    ORDER BY t.total DESC, c.id LIMIT 10"""


@pytest.fixture(scope="module")
def chromium():
    options = webdriver.ChromeOptions()
    # It resolves no name, so whatever it might ask of its makers goes nowhere.
    arguments = "headless no-sandbox disable-gpu disable-dev-shm-usage disable-background-networking no-proxy-server"
    for argument in [*arguments.split(), "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]:
        options.add_argument(f"--{argument}")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(service=Service("/usr/bin/chromedriver"), options=options) as driver:
        yield driver


class Page:
    def __init__(self, driver, results):
        self.driver, self.results = driver, results

    def texts(self, selector):
        shown = "[...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.driver.execute_script(f"return {shown}.map(e => e.textContent)", selector)

    def wait_for(self, selector, words):
        try:
            until(lambda: any(words in text for text in self.texts(selector)), 15)
        except TimeoutError:
            raise AssertionError(self.texts(selector)) from None

    def click(self, selector, words):
        self.wait_for(selector, words)
        script = "return [...document.querySelectorAll(arguments[0])].find(e => e.textContent.includes(arguments[1]))"
        self.driver.execute_script(script, selector, words).click()

    def press(self, *keys):
        """Returns the text of what has the focus then."""
        ActionChains(self.driver).send_keys(*keys).perform()
        return self.driver.execute_script("return document.activeElement.textContent")

    def resize(self, width, height):
        metrics = dict(width=width, height=height, deviceScaleFactor=1, mobile=width < 600)
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def in_view(self, selector):
        """The texts of the elements whose middle is on the screen, and neither scrolled away nor covered."""
        script = """return [...document.querySelectorAll(arguments[0])].filter(e => {
            const box = e.getBoundingClientRect();
            return e.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
        }).map(e => e.textContent)"""
        return self.driver.execute_script(script, selector)

    def too_narrow(self, selector):
        """The texts of the elements that are narrower than their contents."""
        narrow = "[...document.querySelectorAll(arguments[0])].filter(e => e.scrollWidth > e.clientWidth)"
        return self.driver.execute_script(f"return {narrow}.map(e => e.textContent)", selector)

    def screenshot(self, name):
        self.driver.save_screenshot(str(self.results / f"{name}.png"))


@pytest.fixture
def page(chromium, results):
    opened = Page(chromium, results)
    opened.resize(1440, 860)
    yield opened
    chromium.execute_script("sessionStorage.clear()")
    chromium.get("about:blank")
    assert [entry["message"] for entry in chromium.get_log("browser") if entry["source"] != "network"] == []


@pytest.fixture
def shop(session):
    session.execute(SHOP)
    totals = StreamTable(
        session, "customer_totals", "SELECT customer, sum(amount) AS total FROM orders GROUP BY 1", schedule="0s"
    )
    LiveQuery(session, TOP, name="leaderboard")
    return totals


def end_server(session):
    session.execute("SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE backend_type = 'trickle http'")
