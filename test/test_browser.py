"""The dashboard, the leaderboard and the browser client, in Chromium. Screenshots are left beside the server logs."""

import os
import pty
import subprocess
import sys
from itertools import takewhile

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.chrome.service import Service

from support import ROOT
from support.checks import StreamTable
from support.demo import leaderboard_site
from support.live import NEWEST, TICKETS, LiveQuery
from support.streams import Group, create_stream
from support.waiting import until
from support.web import access_token

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        "/postgresql/15/" not in os.environ["TRICKLE_BINDIR"], reason="the pages are the same on every version"
    ),
]

HOSTILE = "<img src=x onerror=document.title=1>"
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


@pytest.fixture
def shared_cluster(http_cluster):
    return http_cluster


@pytest.fixture(scope="module")
def chromium():
    options = webdriver.ChromeOptions()
    # It resolves no name, so whatever it might ask of its makers goes nowhere.
    arguments = "headless no-sandbox disable-gpu disable-dev-shm-usage disable-background-networking no-proxy-server"
    for argument in [*arguments.split(), "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]:
        options.add_argument(f"--{argument}")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(service=Service("/usr/bin/chromedriver"), options=options) as driver:
        driver.execute_cdp_cmd(
            "Emulation.setDeviceMetricsOverride", dict(width=1440, height=860, deviceScaleFactor=1, mobile=False)
        )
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

    def screenshot(self, name):
        self.driver.save_screenshot(str(self.results / f"{name}.png"))


@pytest.fixture
def page(chromium, results):
    yield Page(chromium, results)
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


def open_dashboard(page, web, session, admin_role):
    page.driver.get(f"{web.url}/#token={access_token(session, f'trickle_{admin_role}')}")
    page.wait_for("#whereabouts", f"trickle_{admin_role}")


def test_signing_in_and_out(page, web, session):
    page.driver.get(web.url)
    page.press("wrong", Keys.ENTER)
    page.wait_for("#sign-in-error", "access token")
    page.press(token := access_token(session), Keys.ENTER)
    page.wait_for("#verdict", "Healthy")
    session.execute("SELECT trickle.revoke_access_token(%s)", (token,))
    page.wait_for("#sign-in-error", "revoked")


def test_problems_come_first_and_a_table_shows_its_plan_and_history(page, web, session, shop):
    by_region = "SELECT region, sum(total) AS revenue FROM customer_totals JOIN customers ON id = customer GROUP BY 1"
    StreamTable(session, "revenue_by_region", by_region, schedule="0s")
    StreamTable(session, "order_margins", "SELECT id, 100 / amount AS margin FROM orders", schedule="0s")
    StreamTable(session, "big_orders", "SELECT * FROM orders WHERE amount > 40", schedule="1s").alter(
        status="SUSPENDED"
    )
    create_stream(session, "revenue_by_region", name="revenue")
    Group.create(session, name="warehouse", stream="revenue")
    open_dashboard(page, web, session, "operator")
    for number in range(30):
        session.execute("UPDATE orders SET amount = amount + 1 WHERE id <= %s", (10 + number * 37 % 200,))
        shop.catch_up()
    session.execute("UPDATE orders SET amount = 0 WHERE id = 1")
    # The page may have opened before the relay had started, which is one error too.
    page.wait_for(".finding", "SQLSTATE 22012")
    page.wait_for("#verdict", "1 error, 1 warning")
    assert (
        page.texts(".finding .link")[:2] == ["order_margins", "big_orders"]
        and "SQLSTATE 22012" in page.texts(".finding")[0]
    )
    assert page.texts(".node.ERROR b") == ["order_margins"] and page.texts(".node.WARNING b") == ["big_orders"]
    assert len(page.texts(".node")) == 9 and len(page.texts(".canvas path")) == 9
    until(lambda: page.texts("#details .curve") and page.texts("#details rect"))
    page.screenshot("overview")
    page.click(".node", "customer_totals")
    page.wait_for("#details pre", "fold")
    assert (
        len(page.texts("#details rect")) == len(shop.history("action"))
        and "differential" in page.texts("#details table")[0]
    )
    page.screenshot("dashboard")
    assert "token" not in page.driver.current_url
    loaded = page.driver.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert all(url.startswith(web.url) for url in loaded)


def test_an_action_is_confirmed_and_a_grave_one_by_typing(page, web, session, shop):
    create_stream(session, "orders")
    Group.create(session, name="warehouse")
    open_dashboard(page, web, session, "admin")
    page.click(".node", "customer_totals")
    page.click("#details button", "Pause")
    page.click("dialog button", "Cancel")
    assert shop.shown("status") == "ACTIVE"
    page.click("#details button", "Pause")
    page.click("dialog button", "Pause")
    page.wait_for("#details button", "Resume")
    assert shop.shown("status") == "SUSPENDED"

    page.click(".node", "warehouse")
    page.click("#details button", "Remove")
    page.press("wareho", Keys.ENTER)
    page.screenshot("confirmation")
    assert page.texts("dialog button:disabled") == ["Remove"] and session.rows("TABLE trickle.groups")
    page.press("use", Keys.ENTER)
    until(lambda: "warehouse" not in page.texts(".node b"))
    assert session.rows("TABLE trickle.groups") == []

    open_dashboard(page, web, session, "viewer")
    page.click(".node", "customer_totals")
    page.wait_for("#details pre", "fold")
    assert page.texts("#details .buttons button") == []


def test_names_and_errors_stay_text(page, web, session):
    session.execute("CREATE TABLE t (note text)")
    StreamTable(session, f'"{HOSTILE}"', "SELECT note::int FROM t", schedule="0s")
    session.execute("INSERT INTO t VALUES (%s)", (HOSTILE,))
    page.driver.get(f"{web.url}/#token={access_token(session, 'postgres')}")
    page.click(".finding .link", HOSTILE)
    page.wait_for("#details td", HOSTILE)
    page.click("#details button", "Refresh")
    page.click("dialog button", "Refresh")
    page.wait_for("#action-error", HOSTILE)
    assert page.driver.execute_script("return document.images.length") == 0


def test_five_hundred_tables_by_keyboard(page, web, session):
    session.execute(
        """DO $$ BEGIN FOR n IN 0..499 LOOP
            IF n % 25 = 0 THEN EXECUTE format('CREATE TABLE source_%s (id int PRIMARY KEY)', n / 25); END IF;
            PERFORM trickle.create_stream_table(
                't' || n, 'TABLE ' || CASE n % 5 WHEN 0 THEN 'source_' || n / 25 ELSE 't' || n - n % 5 END, 'manual');
            COMMIT;
        END LOOP; END $$"""
    )
    open_dashboard(page, web, session, "operator")
    page.wait_for("#census", "20 sources · 500 stream tables")
    page.screenshot("five_hundred")
    assert page.press("/", Keys.TAB).startswith("source_0")
    assert page.press(Keys.DOWN, Keys.RIGHT, Keys.RIGHT, Keys.DOWN).startswith("t27stream")
    page.press("/", "t437")
    assert page.texts(".node b") == ["source_17", "t435", "t437"]
    page.press(Keys.TAB, Keys.RIGHT, Keys.RIGHT, Keys.ENTER)
    page.wait_for("#details pre", "t435")
    assert page.press(Keys.TAB) == "Pause"
    page.press(Keys.ENTER, Keys.TAB, Keys.ENTER)
    page.wait_for(".node.WARNING", "t437")
    assert page.press() == "Resume"


def end_server(session):
    session.execute("SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE backend_type = 'trickle http'")


def test_the_leaderboard_follows_through_a_reconnect(page, web, session, shop):
    def follows():
        shop.catch_up()
        expected = [
            f"{n}{name}{region}€{total:,.2f}" for n, (_, name, region, total) in enumerate(session.rows(TOP), 1)
        ]
        until(lambda: sorted(page.texts("#board div")) == sorted(expected))

    with leaderboard_site() as site:
        page.driver.get(f"{site}/#server={web.url}&token={access_token(session, 'postgres', live_query='leaderboard')}")
        follows()
        page.screenshot("leaderboard")
        session.execute("INSERT INTO orders VALUES (0, 1, 9000)")
        follows()
        end_server(session)
        page.wait_for("#state", "reconnecting")
        session.execute(
            "DELETE FROM orders WHERE customer IN (1, 11); UPDATE orders SET amount = 99 WHERE customer = 4"
        )
        follows()
        assert page.texts("#state") == ["live"]
        assert session.value("SELECT subscriptions FROM trickle.live_queries") == 1


@pytest.fixture
def demo_output(tmp_path):
    """Runs the demo at a terminal, where it stays until psql is left. Gives its lines up to there."""
    keyboard, terminal = pty.openpty()
    command = [sys.executable, ROOT / "scripts/tour/run.py"]
    environment = os.environ | {"PSQL_HISTORY": str(tmp_path / "history")}
    with open(keyboard) as screen, subprocess.Popen(command, stdin=terminal, stdout=terminal, env=environment) as demo:
        os.close(terminal)
        try:
            yield list(takewhile(lambda line: not line.startswith("Your turn"), screen))
        finally:
            os.write(keyboard, b"\\q\n")
    assert demo.returncode == 0


def test_the_demo_prints_addresses_that_show_its_shop_at_work(demo_output, page):
    addresses = dict(line.split() for line in demo_output if "http://" in line)
    page.driver.get(addresses["dashboard"])
    page.wait_for("body", "revenue_by_region")
    page.driver.get(addresses["leaderboard"])
    until(lambda: page.texts("#board div"))
    first = page.texts("#board div")
    until(lambda: page.texts("#board div") != first)
    assert page.texts("#state") == ["live"]


def test_the_client_keeps_its_array_in_step_and_renews_its_token(page, web, session):
    session.execute(TICKETS)
    mine = LiveQuery(session, NEWEST).subscribe(1)
    tokens = [access_token(session, "postgres") for _ in range(2)]
    page.driver.get(web.url)
    page.driver.execute_script(
        """const tokens = arguments[0];
        window.kinds = [];
        import("/trickle-live.js").then(({ follow }) => {
          window.live = follow("live/q", {
            token: async () => tokens.shift() || "spent",
            parameters: [1],
            onChange: (rows, events) => kinds.push(...events.map((each) => each.event)),
          });
          window.refused = follow("live/missing", { token: arguments[0][0] });
        });""",
        tokens,
    )
    for change in [
        "SELECT",
        "UPDATE ticket SET rank = -rank",
        "UPDATE ticket SET rank = id % 5, title = 'é\n'",
        f"SELECT trickle.revoke_access_token('{tokens[0]}'); UPDATE ticket SET rank = id % 7",
        "SELECT trickle.rotate_live_key(false); DELETE FROM ticket WHERE id > 5",
    ]:
        session.execute(change)
        until(lambda: page.driver.execute_script("return window.live && live.rows") == mine.expected())
    kinds = page.driver.execute_script("return kinds")
    assert set(kinds) == {"INITIAL", "ADD", "UPDATE", "REMOVE", "REORDER"} and kinds.count("INITIAL") == 2
    assert page.driver.execute_script("live.close(); return [live.state, refused.state]") == ["closed", "closed"]


def test_the_client_is_not_open_while_its_table_is_locked(page, web, session):
    session.execute(TICKETS)
    LiveQuery(session, NEWEST)
    token = access_token(session, "postgres")
    page.driver.get(web.url)
    with session.transaction():
        session.execute("LOCK ticket")
        page.driver.execute_script(
            """const [decode, token] = [TextDecoder.prototype.decode, arguments[0]];
            window.heard = "";
            TextDecoder.prototype.decode = function (...all) {
              const text = decode.apply(this, all);
              return (heard += text), text;
            };
            import("/trickle-live.js").then(({ follow }) => {
              window.live = follow("live/q", { token, parameters: [1] });
            });""",
            token,
        )
        until(lambda: "waiting" in page.driver.execute_script("return heard"))
        assert page.driver.execute_script("return live.state") == "connecting"
    until(lambda: page.driver.execute_script("return [live.state, live.rows.length]") == ["open", 4])


def test_the_client_tells_apart_keys_that_would_round_to_one_number(page, web, session):
    session.execute("CREATE TABLE post (id bigint PRIMARY KEY, rank int, title text)")
    session.execute("""INSERT INTO post SELECT (1::bigint << 60) + n, n, '"' || 1e20 FROM generate_series(1, 4) n""")
    LiveQuery(session, "SELECT id, title FROM post ORDER BY rank, id LIMIT 9")
    page.driver.get(web.url)
    page.driver.execute_script(
        'import("/trickle-live.js").then(({ follow }) => (window.live = follow("live/q", { token: arguments[0] })))',
        access_token(session, "postgres"),
    )
    for change in ["SELECT", "UPDATE post SET rank = 0 WHERE rank = 3"]:
        session.execute(change)
        expected = session.value(
            "SELECT jsonb_agg(jsonb_build_object('id', id::text, 'title', title) ORDER BY rank) FROM post"
        )
        until(lambda: page.driver.execute_script("return window.live && live.rows") == expected)
