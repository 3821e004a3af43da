"""Live queries: what is accepted, the events, and resuming."""

import time

import pytest
from psycopg.types.json import Jsonb

from support.checks import StreamTable, inventory, raises, retained
from support.live import NEWEST, TICKETS, LiveQuery
from support.waiting import Pending, WaitPoint, has_task, impatient, until


@pytest.fixture(autouse=True)
def tickets(session):
    session.execute(TICKETS)


@pytest.fixture
def newest(session):
    return LiveQuery(session, NEWEST)


@pytest.mark.parametrize(
    "query, key, sqlstate, words",
    [
        ("SELECT id FROM ticket ORDER BY id LIMIT 5", [], "0A000", "needs a key"),
        ("SELECT id FROM ticket ORDER BY id LIMIT 5", ["ID"], "42703", "not a column"),
        ("SELECT id FROM ticket ORDER BY id LIMIT 5", ["id", "id"], "0A000", "twice"),
        ("SELECT id FROM ticket LIMIT 5", ["id"], "0A000", "ORDER BY"),
        ("SELECT id, rank FROM ticket ORDER BY rank LIMIT 5", ["id"], "0A000", '"id" is not in its ORDER BY'),
        ("SELECT id FROM ticket ORDER BY id", ["id"], "0A000", "bounded LIMIT"),
        ("SELECT id FROM ticket ORDER BY id LIMIT ALL", ["id"], "0A000", "bounded LIMIT"),
        ("SELECT id FROM ticket ORDER BY id LIMIT 10001", ["id"], "0A000", "at most 10000"),
        ("SELECT id FROM ticket ORDER BY id LIMIT $1", ["id"], "0A000", "max_limit"),
        ("SELECT id FROM ticket ORDER BY id LIMIT (SELECT 1)", ["id"], "0A000", "bounded LIMIT"),
        ("SELECT id FROM ticket ORDER BY id FETCH FIRST 2 ROWS WITH TIES", ["id"], "0A000", "bounded LIMIT"),
        ("SELECT id FROM ticket ORDER BY random(), id LIMIT 5", ["id"], "0A000", "random()"),
        ("SELECT id FROM ticket TABLESAMPLE system (5) ORDER BY id LIMIT 5", ["id"], "0A000", "TABLESAMPLE"),
        ("SELECT id FROM ticket ORDER BY id LIMIT 5 FOR SHARE", ["id"], "0A000", "lock rows"),
        ("WITH d AS (DELETE FROM ticket RETURNING id) TABLE d ORDER BY id LIMIT 5", ["id"], "0A000", "change"),
        ("DELETE FROM ticket", ["id"], "0A000", "single SELECT"),
        ("SELECT id, rank AS id FROM ticket ORDER BY 1 LIMIT 5", ["id"], "42701", "two columns"),
        ("SELECT id FROM ticket WHERE id = $2 ORDER BY id LIMIT 5", ["id"], "42P18", "$1"),
        ("SELECT id FROM ticket WHERE nope ORDER BY id LIMIT 5", ["id"], "42703", "nope"),
    ],
)
def test_a_query_is_refused_with_the_reason(session, query, key, sqlstate, words):
    with raises(sqlstate, words):
        LiveQuery(session, query, key)


@pytest.mark.parametrize(
    "options, words",
    [
        ({"ttl": "1s"}, "idle_timeout, max_limit"),
        ({"scope_settings": ["role"]}, "scope_settings"),
        ({"scope_settings": "app.tenant"}, "array"),
        ({"token_ttl": "soon"}, "token_ttl"),
        ({"max_limit": 20000}, "at most"),
    ],
)
def test_bad_options_are_refused(session, options, words):
    with raises("22023", words):
        LiveQuery(session, NEWEST, **options)


def test_each_kind_of_event(newest):
    mine = newest.follow(1)
    assert [row["id"] for row in mine.rows] == [16, 13, 10, 7]
    assert mine.after("UPDATE ticket SET title = 'new' WHERE id = 13") == ["UPDATE"]
    assert mine.after("UPDATE ticket SET rank = 50 WHERE id = 7") == ["REORDER", "UPDATE"]
    assert mine.after("INSERT INTO ticket VALUES (20, 1, 'open', 14)") == ["REMOVE", "ADD"]
    assert mine.after("UPDATE ticket SET state = 'closed' WHERE id = 16") == ["REMOVE", "ADD"]
    assert mine.after("UPDATE ticket SET title = 'unseen' WHERE id = 1") == []
    assert mine.after("TRUNCATE ticket") == ["REMOVE"] * 4
    assert newest.follow(1).rows == []


def test_a_row_can_move_with_no_visible_change(session):
    mine = LiveQuery(session, "SELECT id FROM ticket ORDER BY rank, id LIMIT 9").follow()
    assert mine.after("UPDATE ticket SET rank = 7 WHERE id = 1") == ["REORDER"]


def test_a_call_returns_what_was_committed_before_it(newest, session):
    mine = newest.follow(1)
    for rank in range(20, 40):
        session.execute("UPDATE ticket SET rank = %s WHERE id = 16", (rank,))
        assert mine.kinds() == ["UPDATE"]


def test_a_call_waits_for_an_event_and_holds_up_no_ddl(newest, database, session):
    mine = newest.follow(1)
    waiting = Pending(database.connect(), f"SELECT event FROM trickle.live_events('{mine.token}', '1 min')")
    until(lambda: session.value("SELECT wait_event = 'Extension' FROM pg_stat_activity WHERE pid = %s", (waiting.pid,)))
    impatient(database).execute("ALTER TABLE ticket ADD extra int; UPDATE ticket SET title = 'other' WHERE id = 2")
    assert mine.kinds("50ms") == [] and not waiting.is_done()
    session.execute("UPDATE ticket SET title = 'mine' WHERE id = 16")
    assert waiting.finish() == "UPDATE"


@pytest.mark.parametrize(
    "query, key",
    [
        (
            "SELECT t.id, u.name FROM ticket t JOIN tenant u ON u.id = t.tenant WHERE u.id = $1 ORDER BY 2, 1 LIMIT 5",
            "id",
        ),
        ("SELECT state, count(*), sum(rank) FROM ticket WHERE tenant = $1 GROUP BY 1 ORDER BY 3, 1 LIMIT 5", "state"),
        ("SELECT id, rank() OVER (ORDER BY rank) FROM ticket WHERE tenant <> $1 ORDER BY id LIMIT 5 OFFSET 1", "id"),
        ("SELECT id, name FROM named WHERE tenant = $1 ORDER BY id DESC LIMIT 5", "id"),
        ("SELECT id FROM ticket WHERE tenant = $1 UNION SELECT -id FROM tenant ORDER BY id LIMIT 5", "id"),
        ("SELECT state, total FROM totals WHERE tenant = $1 ORDER BY total, state LIMIT 5", "state"),
    ],
)
def test_joins_aggregates_views_and_stream_tables(session, query, key):
    session.execute(
        """CREATE TABLE tenant (id int PRIMARY KEY, name text); INSERT INTO tenant VALUES (1, 'a'), (2, 'b');
        CREATE VIEW named AS SELECT t.*, u.name FROM ticket t LEFT JOIN tenant u ON u.id = t.tenant"""
    )
    totals = StreamTable(session, "totals", "SELECT tenant, state, sum(rank) AS total FROM ticket GROUP BY 1, 2")
    mine = LiveQuery(session, query, [key]).follow(1)
    for change in [
        "UPDATE tenant SET name = 'z' WHERE id = 1",
        "UPDATE ticket SET state = 'closed', rank = -rank WHERE id IN (1, 2, 16)",
        "INSERT INTO ticket VALUES (0, 1), (30, 1), (-1, 2)",
        "DELETE FROM tenant WHERE id = 1",
        "DELETE FROM ticket WHERE id < 5",
    ]:
        session.execute(f"{change}; {totals.refresh_statement}")
        mine.kinds()
        mine.check()
    assert mine.sequence > 2


def test_parameters_are_typed(session):
    query = LiveQuery(
        session,
        """SELECT id, $1::date AS day, $2::jsonb AS doc, $3::text[] AS tags FROM ticket
        WHERE title = $4 OR id = ANY ($5) ORDER BY id LIMIT $6""",
        max_limit=3,
    )
    mine = query.subscribe("2026-02-03", {"a": [1]}, ["x,y", None], "t1' OR true --", [4, 5, 6], 2)
    mine.kinds()
    assert mine.rows == [{"id": n, "day": "2026-02-03", "doc": {"a": [1]}, "tags": ["x,y", None]} for n in (4, 5)]
    for parameters, sqlstate in [
        ([None] * 5, "22023"),
        (["never", None, None, None, None, 1], "22007"),
        ([None] * 5 + [4], "22023"),
        ([None] * 6, "22023"),
        ([None, None, None, "x" * 5000, None, 1], "54000"),
    ]:
        with raises(sqlstate):
            query.subscribe(*parameters)
    with raises("22023", "takes 6 parameters"):
        session.execute("SELECT trickle.live_subscribe('q', '{}')")


def test_subscribing_and_reading_in_one_statement(newest, session):
    assert session.rows("SELECT event, sequence FROM trickle.live_events(trickle.live_subscribe('q', '[2]'))") == [
        ("INITIAL", 1)
    ]


def test_no_change_falls_between_the_initial_result_and_the_first_diff(newest, session, other):
    witness = newest.follow(2)
    with other.transaction():
        mine = newest.follow(1, session=other)
        # The worker reads past this change, and acknowledges it, before it can know of the subscription.
        witness.after("UPDATE ticket SET title = 'between'")
        until(lambda: retained(session, "ticket") == 0)
    assert mine.kinds() == ["UPDATE"] * 4
    mine.check()


def test_a_burst_is_one_diff(newest, database):
    mine, writer = newest.follow(1), impatient(database)
    before = newest.requeries()
    with WaitPoint(database, "live_snapshot") as stop:
        until(stop.stopped)
        for rank in range(100):
            writer.execute("UPDATE ticket SET rank = %s WHERE id = 16", (100 + rank,))
    assert mine.kinds() == ["UPDATE"] and mine.rows[0]["rank"] == 199
    assert newest.requeries() - before == {"change": 1}


def test_events_are_stored_before_the_feed_is_acknowledged(newest, database, session):
    mine = newest.follow(1)
    with WaitPoint(database, "live_requeried") as stop:
        session.execute("UPDATE ticket SET title = 'kept' WHERE id = 16")
        (worker,) = until(stop.stopped)
        session.execute("SELECT pg_terminate_backend(%s, 10000)", (worker,))
        assert retained(session, "ticket") == 1
        assert session.value("SELECT queued_changes FROM trickle.subscriptions WHERE kind = 'LIVE'") == 1
    assert mine.kinds("10s") == ["UPDATE"]
    until(lambda: retained(session, "ticket") == 0)


def test_any_token_resumes_in_another_session(newest, database):
    mine = newest.follow(1)
    start, rows = mine.token, list(mine.rows)
    for change in ["rank = 90 WHERE id = 1", "rank = -rank", "title = 'x'"]:
        newest.session.execute(f"UPDATE ticket SET {change}")
        events = mine.peek()
    assert [event.is_last for event in events].count(True) == 3
    mine.session = database.connect()
    for done in range(len(events)):
        mine.token, mine.sequence, mine.rows = start, 1, list(rows)
        for event in events[:done]:
            mine.apply(event)
        assert mine.kinds() == [event.event for event in events[done:]]
        mine.check()


def test_equal_identities_share_their_work(newest, session):
    same = [newest.follow(1), newest.follow("1"), newest.follow(" 01")]
    newest.follow(2)
    assert newest.shown("ARRAY[subscriptions, results]") == [4, 2]
    before = newest.requeries()
    session.execute("UPDATE ticket SET title = 'x' WHERE id = 16")
    assert [each.kinds() for each in same] == [["UPDATE"]] * 3
    assert newest.requeries() - before == {"change": 1}
    for each in same:
        assert newest.shown("results") == 2
        session.execute("SELECT trickle.live_unsubscribe(%s)", (each.token,))
    until(lambda: newest.shown("ARRAY[subscriptions, results]") == [1, 1])
    assert same[0].kinds() == ["RESET"]


def test_subscribers_that_overlap_end_up_sharing(newest, session, other):
    with other.transaction():
        first = newest.follow(1, session=other)
        second = newest.follow(1)
    until(lambda: newest.shown("results") == 1)
    session.execute("UPDATE ticket SET title = 'x'")
    first.catch_up()
    second.catch_up()


def test_past_the_replay_comes_a_reset(session):
    query = LiveQuery(session, NEWEST, replay_events=3)
    slow, slower, quick = (query.follow(1) for _ in range(3))
    for number in range(4):
        quick.after(f"UPDATE ticket SET title = '{number}' WHERE id = 16")
        assert number > 0 or slow.kinds() == ["UPDATE"]
    assert slow.kinds() == ["UPDATE"] * 3 and slower.kinds() == ["RESET"]
    slower.check()
    assert session.value("SELECT max(replay_events) FROM trickle.live_subscriptions") == 3
    assert slower.after("UPDATE ticket SET title = 'more than the replay holds'") == ["UPDATE"] * 4


def test_an_expired_token_gives_a_reset(session):
    mine = LiveQuery(session, NEWEST, token_ttl="1ms").subscribe(1)
    assert until(lambda: [event.event for event in mine.peek()] == ["RESET"])
    mine.kinds()
    mine.check()


@pytest.mark.slow
def test_idle_subscriptions_expire(session, database):
    query = LiveQuery(session, NEWEST, idle_timeout="1s")
    idle, busy, patient = query.follow(0), query.follow(1), query.follow(2)
    waiting = Pending(database.connect(), f"SELECT event FROM trickle.live_events('{patient.token}', '1 min')")
    end = time.monotonic() + 2
    until(lambda: busy.kinds() or (query.shown("results") == 2 and time.monotonic() > end))
    assert busy.after("UPDATE ticket SET title = 'x'") == ["UPDATE"] * 4
    assert waiting.finish() == "UPDATE" and idle.kinds() == ["RESET"]
    idle.check()


def test_a_duplicate_key_is_an_error_until_it_goes(session):
    query = LiveQuery(session, "SELECT title, rank FROM ticket WHERE tenant = $1 ORDER BY title LIMIT 9", ["title"])
    mine, others = query.follow(1), query.follow(2)
    assert others.after("UPDATE ticket SET title = 'same' WHERE id IN (1, 2, 4)") == ["REMOVE", "ADD"]
    with raises("TK062", '{"title":"same"}'):
        mine.kinds()
    assert session.rows("SELECT parameters FROM trickle.live_subscriptions WHERE status = 'ERROR'") == [(["1"],)]
    assert mine.after("DELETE FROM ticket WHERE id = 4") == ["REMOVE", "REMOVE", "ADD"]


def test_a_slow_requery_times_out_and_the_others_go_on(session):
    session.execute("CREATE FUNCTION nap(int) RETURNS int STABLE LANGUAGE sql AS 'SELECT $1 FROM pg_sleep($1 / 100)'")
    query = LiveQuery(session, "SELECT id, nap(rank) FROM ticket WHERE tenant = $1 ORDER BY id LIMIT 2", timeout="1s")
    slow, quick = query.follow(1), query.follow(2)
    assert quick.after("UPDATE ticket SET rank = CASE id WHEN 1 THEN 6000 ELSE 50 END WHERE id < 3") == ["UPDATE"]
    with raises("TK063", "1000 ms"):
        slow.kinds("10s")


def test_the_clock_is_polled(session):
    notices = []
    session.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    session.execute("CREATE TABLE offer (id int, ends timestamptz)")
    query = LiveQuery(session, "SELECT id FROM offer WHERE ends > now() ORDER BY id LIMIT 5")
    assert "every second, because it depends on the clock" in notices[0] and query.shown("polled_for") == "the clock"
    session.execute("INSERT INTO offer VALUES (1, now() + '1s'), (2, 'infinity')")
    mine = query.subscribe()
    until(lambda: mine.kinds("1s") and mine.rows == [{"id": 2}])
    assert query.requeries()["periodic repair"] > 0


def test_names_stay_names(session):
    name = 'a "b"; --'
    session.execute(
        "SELECT trickle.create_live_query(%s, %s, '{\"x y\"}')", (name, 'SELECT 1 AS "x y" ORDER BY 1 LIMIT 1')
    )
    assert session.value("SELECT data FROM trickle.live_events(trickle.live_subscribe(%s))", (name,)) == [{"x y": 1}]
    session.execute("SELECT trickle.drop_live_query(%s)", (name,))
    assert session.rows("TABLE trickle.live_queries") == []


def test_it_can_be_called_once_as_a_function(newest, session):
    assert session.rows("SELECT id FROM trickle_live.q(1)") == [(16,), (13,), (10,), (7,)]


@pytest.mark.parametrize("drop", ["SELECT trickle.drop_live_query('q')", "DROP FUNCTION trickle_live.q"])
def test_dropping_leaves_nothing(session, drop):
    before = inventory(session)
    mine = LiveQuery(session, NEWEST).follow(1)
    mine.after("UPDATE ticket SET title = 'x'")
    with raises("42710"):
        LiveQuery(session, NEWEST)
    session.execute("SELECT trickle.create_live_query('q', %s, '{id}', %s, true)", (NEWEST, Jsonb({})))
    session.execute(drop)
    assert inventory(session) == before
    with raises("42704"):
        mine.kinds()
    with raises("42704"):
        session.execute("SELECT trickle.drop_live_query('q')")
    session.execute("SELECT trickle.drop_live_query('q', true)")
    until(lambda: not has_task(session, "live"))

    mine.query = LiveQuery(session, NEWEST.replace("LIMIT 4", "LIMIT 2"))
    assert mine.kinds() == ["RESET"] and mine.after("DELETE FROM ticket WHERE id = 16") == ["REMOVE", "ADD"]


def test_unsubscribing_ends_a_call_that_waits(newest, database, session):
    mine = newest.follow(1)
    waiting = Pending(database.connect(), f"SELECT event FROM trickle.live_events('{mine.token}', '1 min')")
    until(lambda: session.value("SELECT wait_event = 'Extension' FROM pg_stat_activity WHERE pid = %s", (waiting.pid,)))
    session.execute("SELECT trickle.live_unsubscribe(%s)", (mine.token,))
    assert waiting.finish() is None and newest.shown("subscriptions") == 0


def test_a_live_query_counts_among_a_stream_tables_subscribers(session, totals):
    LiveQuery(session, "SELECT kind, total FROM totals ORDER BY kind LIMIT 5", key=["kind"]).follow()
    query = "SELECT subscribers FROM trickle.arrangements WHERE relation = 'totals'::regclass"
    assert session.value(query)["LIVE"] == 1
