"""The dashboard, in Chromium."""

import os
import re
import signal
from contextlib import contextmanager

import pytest
from selenium.webdriver import Keys

from browsing import IN_BROWSER
from support.checks import StreamTable, triggers_off
from support.services import free_port
from support.streams import Group, create_stream
from support.syncs import Sync
from support.waiting import WaitPoint, stopped_at, until
from support.web import Web, access_token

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
    page.wait_for(".finding", "division by zero")
    page.wait_for("#verdict", "1 error, 1 warning")
    assert page.texts(".finding .link")[:2] == ["order_margins", "big_orders"]
    assert page.texts(".node.ERROR b") == ["order_margins"] and page.texts(".node.WARNING b") == ["big_orders"]
    assert len(page.texts(".node")) == 9 and len(page.texts(".canvas path")) == 9
    until(lambda: page.texts("#details .curve") and page.texts("#details rect"))
    page.screenshot("overview")
    page.click(".node", "customer_totals")
    page.wait_for("#details pre", "fold")
    assert (
        len(page.texts("#details rect")) == len(shop.history("action"))
        and "differential" in page.texts("[aria-label=History]")[0]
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
    assert page.texts("#details .buttons button") == ["Close"]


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
    page.press(Keys.TAB, Keys.ENTER)
    page.wait_for("#details pre", "t435")
    assert page.press(Keys.TAB) == "Pause"
    page.press(Keys.ENTER, Keys.TAB, Keys.ENTER)
    page.wait_for(".node.WARNING", "t437")
    assert page.press() == "Resume"


def test_a_server_that_hangs_or_has_gone_is_not_shown_as_healthy(page, web, session):
    open_dashboard(page, web, session, "viewer")
    page.wait_for("#verdict", "Healthy")
    front = session.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'trickle http'")
    os.kill(front, signal.SIGSTOP)
    try:
        page.wait_for("#verdict", "Not connected")
        page.wait_for("#outage", "does not answer")
        (verdict,) = page.texts("#verdict")
        page.press("/", "x")
        assert re.fullmatch(r"Not connected since \d\d:\d\d:\d\d", verdict) and page.texts("#verdict") == [verdict]
    finally:
        os.kill(front, signal.SIGCONT)
    page.wait_for("#verdict", "Healthy")
    assert page.texts("#outage") == []
    page.driver.execute_cdp_cmd("Network.enable", {})
    page.driver.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["*/api/*"]})
    try:
        page.wait_for("#outage", "cannot be reached")
    finally:
        page.driver.execute_cdp_cmd("Network.setBlockedURLs", {"urls": []})


def test_the_page_says_that_no_worker_is_free(page, new_cluster):
    cluster = new_cluster({"trickle.http_port": free_port()})
    token = access_token(cluster.create_database().connect())
    web = Web(cluster.settings["trickle.http_port"]).wait_until_listening()
    session = cluster.database().connect()
    # No worker starts while the launcher is stopped.
    launcher = session.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'trickle launcher'")
    os.kill(launcher, signal.SIGSTOP)
    try:
        session.execute(
            "SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE backend_type = 'trickle worker'"
        )
        page.driver.get(f"{web.url}/#token={token}")
        page.wait_for("#outage", "No worker is free")
        page.screenshot("no_worker")
    finally:
        os.kill(launcher, signal.SIGCONT)
    page.wait_for("#verdict", "Healthy")


def test_a_refresh_that_fails_shows_on_the_table_and_on_those_built_on_it(page, web, session, shop):
    StreamTable(session, "margins", "SELECT id, 100 / amount AS margin FROM orders")
    StreamTable(session, "best_margin", "SELECT max(margin) FROM margins")
    session.execute("UPDATE orders SET amount = 0 WHERE id = 1")
    open_dashboard(page, web, session, "operator")
    page.click(".node", "best_margin")
    page.click("#details button", "Refresh")
    page.click("dialog button", "Refresh")
    page.wait_for("#action-error", "only its owner")
    page.click("dialog button", "Cancel")
    page.wait_for("#details .note", "it is built on public.margins, which cannot be refreshed")
    page.click(".node.ERROR", "margins")
    page.wait_for("[aria-label=History]", "division by zero")
    StreamTable(session, "names", "SELECT name FROM customers")
    session.execute(triggers_off("customers"))
    page.click(".node", "names")
    page.wait_for("#details .note", "DISABLE TRIGGER")
    assert "Lagnone" not in page.texts("#details dl")[0]


@contextmanager
def stopped_repair(page, web, database, session):
    open_dashboard(page, web, session, "operator")
    page.click(".node", "totals")
    page.click("#details button", "Repair")
    with WaitPoint(database, "refresh_applied") as stop:
        page.click("dialog button", "Repair")
        until(stop.stopped)
        yield stop


@pytest.mark.parametrize("way_out", ["Cancel", Keys.ESCAPE, "Leave it running"], ids=["cancel", "escape", "leave"])
def test_cancel_stops_a_repair_whose_progress_is_shown(page, web, database, session, way_out):
    table = StreamTable.totals(session)
    with stopped_repair(page, web, database, session) as stop:
        page.wait_for("#details .running", "Refresh of public.totals: step 1 of 1")
        page.screenshot("repair")
        page.press(way_out) if way_out == Keys.ESCAPE else page.click("dialog button", way_out)
        until(lambda: page.texts("dialog") == [])
        goes_on = bool(stop.stopped())
    assert goes_on == (way_out == "Leave it running")
    until(lambda: not session.rows("TABLE trickle.progress") and len(table.history("action")) == 1 + goes_on)
    assert table.shown("status") == "ACTIVE"


def test_an_action_that_was_left_running_tells_of_its_failure(page, web, database, session):
    StreamTable.totals(session)
    with stopped_repair(page, web, database, session):
        page.click("dialog button", "Leave it running")
        until(lambda: page.texts("dialog") == [])
        session.execute("SELECT pg_cancel_backend(pid) FROM trickle.progress")
        page.wait_for("#action-error", "cancel")


def test_a_sync_shows_the_cause_of_its_poison_and_of_an_outage(page, web, session, destination):
    sync = Sync(session, destination).create()
    sync.catch_up()
    destination.session.execute("ALTER TABLE item ADD CHECK (amount < 7000) NOT VALID")
    session.execute("UPDATE item SET amount = 7777 WHERE id = 1")
    open_dashboard(page, web, session, "operator")
    page.click(".node.ERROR", "out")
    page.wait_for("#details", "its destination refuses the record")
    assert "7777" not in page.texts("#details")[0]
    page.click("#details button", "Quarantine")
    page.click("dialog button", "Quarantine")
    sync.wait_for_status("ACTIVE")
    missing = f"postgresql:///missing?host={destination.cluster.folder}"
    session.execute(f"ALTER SERVER far OPTIONS (SET url '{missing}'); DELETE FROM item")
    page.wait_for(".finding", "its destination")


def test_the_view_goes_to_a_name_and_long_names_are_whole(page, web, session):
    stem = "daily_revenue_by_region_and_product_line"
    session.execute("CREATE TABLE sale (id int PRIMARY KEY)")
    for number in range(40):
        StreamTable(session, f"{stem}_{number}", "TABLE sale")
    StreamTable(session, f"all_{stem}_3", "TABLE sale")
    open_dashboard(page, web, session, "viewer")
    page.wait_for(".node", stem)
    assert page.too_narrow(".node b") == []
    page.driver.execute_script("document.getElementById('graph').scrollTop = 9999")
    page.press("/", "sale")
    assert "sale" in page.in_view(".node.found b")
    page.press(*[Keys.BACKSPACE] * 4, f"{stem}_3", Keys.ENTER)
    page.wait_for("#details pre", "sale")
    assert page.texts("#details h2") == [f"public.{stem}_3"]


def test_on_a_phone_a_tap_brings_the_details_into_view(page, web, session, shop):
    shop.alter(status="SUSPENDED")
    page.resize(375, 667)
    open_dashboard(page, web, session, "operator")
    page.wait_for(".finding", "suspended")
    page.screenshot("phone")
    assert page.too_narrow("html, header, .panel") == []
    page.click(".node", "customer_totals")
    page.wait_for("#details pre", "fold")
    page.screenshot("phone_details")
    assert page.in_view("#details h2") == ["public.customer_totals"] and page.too_narrow("html, .panel") == []
    assert page.in_view("[aria-label=Stages]")
    page.click("#details button", "Close")
    assert "customer_totals" in page.in_view(".node b")


def test_a_reload_keeps_the_choice_and_the_focus_follows_the_page(page, web, session, shop):
    shop.alter(status="SUSPENDED")
    open_dashboard(page, web, session, "operator")
    page.wait_for(".finding", "suspended")
    assert [page.press(Keys.TAB) for _ in range(2)] == ["Sign out", "customer_totals"]
    assert page.press(Keys.ENTER) == "customer_totals"
    assert page.press(Keys.TAB, Keys.TAB, "cust", Keys.TAB).startswith("customer_totals")
    page.driver.refresh()
    page.wait_for("#details pre", "fold")
    assert page.press().startswith("customer_totals") and "find=cust" in page.driver.current_url
    assert [page.press(Keys.TAB) for _ in range(4)] == ["Resume", "Refresh", "Repair", "Close"]
    assert page.press(Keys.ENTER).startswith("customer_totals") and "object" not in page.driver.current_url


def test_stages_fresh_reads_and_frozen_ranges(page, web, session):
    session.execute(
        """CREATE TABLE sale (day date NOT NULL, amount int);
        INSERT INTO sale SELECT date '2020-01-01' + n % 9, n FROM generate_series(1, 900) n"""
    )
    daily = "SELECT day, sum(amount) AS total FROM sale GROUP BY 1"
    StreamTable(session, "daily", daily, frozen="day < '2020-01-05'")
    StreamTable(session, "ranked", f"SELECT *, rank() OVER (ORDER BY total) FROM ({daily}) d", reads="FRESH")
    session.execute("INSERT INTO sale VALUES ('2020-01-08', 1); TABLE ranked")
    open_dashboard(page, web, session, "viewer")
    page.click(".node", "daily")
    page.wait_for("#details dl", "Frozenday < '2020-01-05'")
    page.click(".node", "ranked")
    page.wait_for("#details dl", "ReadsfreshFresh reads, merged0Fresh reads, by query1")
    page.screenshot("stages")
    number, rows, size, last, _ = page.texts("[aria-label=Stages] tr:nth-child(2) td")
    assert (number, rows) == ("1 fold", "9") and size.endswith("kB") and float(last.split()[0]) > 0


def test_partitions_dead_letters_and_the_progress_of_a_fill(page, web, database, session, shop):
    create_stream(session, "orders")
    group = Group.create(session, name="billing", holder="invoicer-1", partitions=2)
    session.execute("DELETE FROM orders WHERE id = 1")
    (change,) = until(group.read)
    group.call("reject_change", group.token, change.change_id, "no such customer")
    group.ack(change.stream_position)
    for role, letters in [("trickle_viewer", 0), ("postgres", 1)]:
        page.driver.get(f"{web.url}/#token={access_token(session, role)}")
        page.wait_for("#whereabouts", role)
        page.click(".node", "billing")
        page.wait_for("#details .note", "dead letters in quarantine: 1")
        page.wait_for("[aria-label=Partitions]", "1invoicer-1")
        assert page.texts("#details")[0].count("no such customer") == letters
    page.screenshot("partitions")
    page.click("#details button", "Close")
    with stopped_at(database, "refresh_applied", "SELECT trickle.create_stream_table('copy', 'TABLE orders')"):
        page.wait_for("#details .running", "Refresh of a new table: step 1 of 1, 599 rows")
