"""The browser client, and the leaderboard that uses it, in Chromium."""

import os
import pty
import subprocess
import sys
from itertools import takewhile

import pytest

from browsing import IN_BROWSER, TOP, end_server
from support import ROOT
from support.demo import leaderboard_site
from support.live import NEWEST, TICKETS, LiveQuery
from support.waiting import until
from support.web import access_token

pytestmark = IN_BROWSER


@pytest.fixture
def shared_cluster(http_cluster):
    return http_cluster


def test_the_leaderboard_follows_through_a_reconnect_and_the_end_of_its_token(page, web, session, other, shop):
    def follows():
        shop.catch_up()
        expected = [
            f"{n}{name}{region}€{total:,.2f}" for n, (_, name, region, total) in enumerate(session.rows(TOP), 1)
        ]
        until(lambda: sorted(page.texts("#board div")) == sorted(expected))

    tokens = []

    def make_token():
        tokens.append(access_token(other, "postgres", live_query="leaderboard"))
        return tokens[-1]

    with leaderboard_site(make_token) as site:
        page.driver.get(f"{site}/#server={web.url}")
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
        session.execute("SELECT trickle.revoke_access_token(%s)", tokens)
        session.execute("INSERT INTO orders VALUES (0, 2, 9000)")
        follows()
        assert len(tokens) == 2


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


def run(page, script, *arguments):
    """As the body of an async function, with follow() at hand."""
    return page.driver.execute_script(
        f'return import("/trickle-live.js").then(async ({{ follow }}) => {{ {script} }})', *arguments
    )


def shown(page, expression):
    return page.driver.execute_script(f"return {expression}")


@pytest.fixture
def token(page, web, session):
    session.execute(TICKETS)
    LiveQuery(session, NEWEST)
    page.driver.get(web.url)
    return access_token(session, "postgres")


def test_the_client_is_not_open_while_its_table_is_locked(page, session, token):
    session.execute("CREATE TABLE free AS SELECT 1 AS n")
    LiveQuery(session, "SELECT sum(n) FROM free", key=[], name="free")
    with session.transaction():
        session.execute("LOCK ticket")
        run(
            page,
            'window.all = ["q?parameters=[1]", "free"].map((q) => follow(`live/${q}`, { token: arguments[0] }))',
            token,
        )
        until(lambda: shown(page, "all.map((each) => each.state)") == ["connecting", "open"])
    until(lambda: shown(page, "[all[0].state, all[0].rows.length]") == ["open", 4])


def test_eight_tabs_follow_ten_queries_each_and_closing_frees_them(page, web, session, token):
    driver, first = page.driver, page.driver.current_window_handle
    for _ in range(8):
        driver.switch_to.new_window("tab")
        driver.get(web.url)
        run(
            page,
            'window.all = Array.from("0123456789", () => follow("live/q?parameters=[1]", { token: arguments[0] }))',
            token,
        )
        until(lambda: shown(page, 'all.every((each) => each.state === "open")'))
    session.execute("UPDATE ticket SET title = 'new' WHERE id = 16")
    for tab in set(driver.window_handles) - {first}:
        driver.switch_to.window(tab)
        until(lambda: shown(page, 'all.every((each) => each.rows[0].title === "new")'))
        driver.close()
    driver.switch_to.window(first)
    until(lambda: session.value("SELECT subscriptions FROM trickle.live_queries") == 0, 10)


def test_the_client_survives_a_failing_requery_and_answers_that_are_no_tokens(page, session, token):
    LiveQuery(session, "SELECT 10 / rank AS share FROM ticket WHERE id = 1", key=[], name="share")
    run(
        page,
        """const answers = ["<html>502\\n</html>", undefined, "", arguments[0]];
        window.errors = [];
        window.live = follow("live/share", {
          token: () => answers.shift(),
          onState: (state, error) => error && errors.push(error.sqlstate),
        });""",
        token,
    )
    until(lambda: shown(page, "live.rows") == [{"share": 10}])
    session.execute("UPDATE ticket SET rank = 0 WHERE id = 1")
    until(lambda: shown(page, "errors").count("22012") >= 2)
    session.execute("UPDATE ticket SET rank = 5 WHERE id = 1")
    until(lambda: shown(page, "[live.state, live.rows]") == ["open", [{"share": 2}]])


def test_the_client_waits_for_its_own_write_and_changes_a_group_together(page, session, token):
    LiveQuery(session, "SELECT id FROM ticket ORDER BY id LIMIT 999", name="list")
    LiveQuery(session, "SELECT count(*) FROM ticket", key=[], name="badge")
    run(
        page,
        """window.seen = [];
        const onChange = () => seen.push(list.rows.length - badge.rows[0].count);
        [window.list, window.badge] = ["list", "badge"].map((name) =>
          follow(`live/${name}`, { token: arguments[0], group: "inbox", onChange }));""",
        token,
    )
    for key in range(100, 120):
        xid = session.value("INSERT INTO ticket VALUES (%s, 1) RETURNING pg_current_xact_id()::text", (key,))
        assert run(page, "await list.waitFor(arguments[0]); return list.rows.at(-1).id", xid) == key
    xid = session.value("UPDATE ticket SET note = 'unseen' WHERE id = 1 RETURNING pg_current_xact_id()::text")
    assert run(page, "await badge.waitFor(arguments[0]); return badge.shows(arguments[0])", xid)
    assert not run(page, "return badge.shows(arguments[0])", str(int(xid) + 1000))
    assert set(shown(page, "seen")) == {0}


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


def test_a_query_that_is_followed_later_never_gets_the_token_of_the_user_before(page, session, token):
    LiveQuery(session, "SELECT current_setting('app.login') AS login", [], "me", scope_settings=["app.login"])
    tokens = [access_token(session, "postgres", settings={"app.login": login}) for login in ("ada", "bea")]
    script = """const token = () => arguments[0].shift(), seen = [];
        for (const _ of "12") {
          const all = [];
          const first = (resolve) => all.push(follow("live/me", { token, onChange: ([row]) => resolve(row.login) }));
          seen.push(await Promise.all([new Promise(first), new Promise(first)]));
          all.forEach((each) => each.close());
        }
        return seen"""
    assert run(page, script, tokens) == [["ada", "ada"], ["bea", "bea"]]


def test_a_group_does_not_keep_the_token_function_of_a_query_that_has_left(page, session, token):
    script = """window.all = arguments[0].map((token) =>
        follow("live/q?parameters=[1]", { token: () => token, group: "g" }))"""
    first = access_token(session, "postgres")
    run(page, script, [first, token])
    until(lambda: shown(page, "all[1].state") == "open")
    session.execute("SELECT trickle.revoke_access_token(%s)", (first,))
    run(page, "all[0].close()")
    session.execute("DELETE FROM ticket WHERE id = 16")
    until(lambda: shown(page, "all[1].rows[0].id") == 13, 10)


@pytest.mark.parametrize("value", ['"😀".slice(0, 1)', '"\\0"', '"x".repeat(300000)', "1n"])
def test_parameters_that_cannot_be_sent_close_only_their_query(page, token, value):
    script = f"""window.all = [1, {value}].map((value) =>
        follow("live/q", {{ token: arguments[0], parameters: [value], group: "g" }}))"""
    run(page, script, token)
    until(lambda: shown(page, "all.map((each) => each.state)") == ["open", "closed"], 10)


def test_a_group_starts_afresh_at_once_when_its_resume_tokens_are_refused(page, session, token):
    script = """window.all = Array.from("0123456789", () =>
        follow("live/q?parameters=[1]", { token: arguments[0], group: "g" }))"""
    run(page, script, token)
    until(lambda: shown(page, "all[9].state") == "open")
    session.execute("SELECT trickle.rotate_live_key(false); DELETE FROM ticket WHERE id = 16")
    until(lambda: shown(page, "all[9].rows[0].id") == 13, 10)
