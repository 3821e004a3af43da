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
