"""The dashboard, in Chromium."""

import pytest
from selenium.webdriver import Keys

from browsing import IN_BROWSER
from support.checks import StreamTable
from support.streams import Group, create_stream
from support.waiting import until
from support.web import access_token

pytestmark = IN_BROWSER

HOSTILE = "<img src=x onerror=document.title=1>"


@pytest.fixture
def shared_cluster(http_cluster):
    return http_cluster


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
