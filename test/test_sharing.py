"""Stream tables that have a stage in common keep it once."""

import pytest

from conftest import LOGICAL, logged_cluster
from support.checks import StreamTable, raises, set_capture, triggers_off, triggers_on
from support.streams import Group, create_stream
from support.waiting import Pending, stopped_at

SHOP = """
    CREATE TABLE customer (id int PRIMARY KEY, region int NOT NULL);
    CREATE TABLE sale (id int PRIMARY KEY, customer int NOT NULL, amount int NOT NULL);
    INSERT INTO customer SELECT n, n % 20 FROM generate_series(0, 99) n;
    INSERT INTO sale SELECT n, n % 100, n % 13 + 1 FROM generate_series(1, 10000) n;
    ANALYZE
"""
CHANGE = "UPDATE sale SET amount = amount + 1 WHERE id % 97 = 0; UPDATE customer SET region = region + 1 WHERE id = 3"


@pytest.fixture(scope="module")
def shared_cluster(results, worker_id):
    with logged_cluster(LOGICAL, results / f"sharing.{worker_id}.log") as cluster:
        yield cluster


def above(limit, total="sum(amount)"):
    return f"""SELECT region, count(*), {total} AS total FROM sale s JOIN customer c ON c.id = s.customer
               GROUP BY region HAVING {total} > {limit}"""


def subscribers(session):
    """Of each shared arrangement."""
    query = """SELECT (subscribers ->> 'STREAM_TABLE')::int FROM trickle.arrangements
               WHERE relation = stream_table AND stream_table NOT IN (SELECT stream_table FROM trickle.stream_tables)"""
    return sorted(count for (count,) in session.rows(query))


def arrangements(session):
    return session.value("SELECT count(*) FROM pg_class WHERE relname ~ '^arrangement_\\d' AND relkind = 'r'")


def share(session, count=3, total="sum(amount)", **options):
    tables = [StreamTable(session, f"above_{n}", above(n * 1750, total), **options) for n in range(count)]
    # The first had nobody to share with when it was made.
    tables[0].refresh()
    return tables


@pytest.fixture
def tables(session):
    session.execute(SHOP)
    return share(session)


def test_ten_tables_have_one_arrangement_and_do_its_work_once(session):
    session.execute(SHOP)
    tables = share(session, 10)
    assert subscribers(session) == [10]
    assert arrangements(session) == 1
    session.execute("INSERT INTO sale VALUES (0, 1, 50000)")
    for table in tables:
        table.follow()
        assert table.history("changes_read")[-1] == (1,)
    assert session.rows("SELECT changes_in FROM trickle.arrangements WHERE kind = 'fold'") == [(1,)]


def test_explain_shows_it(session):
    session.execute(SHOP)
    query = "SELECT n, {}(customer) FROM (SELECT customer, count(*) AS n FROM sale GROUP BY 1) c GROUP BY n"
    StreamTable(session, "first", query.format("max"))
    StreamTable(session, "second", query.format("min"))
    text = session.value("SELECT string_agg(line, E'\\n') FROM trickle.explain_stream_table('second') line")
    own, shared = text.split("Shared with other stream tables")
    assert "public.sale" in shared and "public.sale" not in own and "CREATE INDEX ON trickle" not in text


def test_each_is_refreshed_in_its_own_time(session, tables, method):
    set_capture(session, method, "sale")
    for table in tables:
        table.refresh()
    waiting = tables[2].contents()
    for turn in (0, 1, 1, 0):
        session.execute(CHANGE)
        tables[turn].follow()
    assert tables[2].contents() == waiting
    tables[2].follow()


def test_the_first_joins_in_a_refresh_that_follows_changes(session):
    session.execute(SHOP)
    first, second = (StreamTable(session, f"above_{n}", above(n)) for n in range(2))
    assert subscribers(session) == [1]
    for _ in range(2):
        session.execute(CHANGE)
        first.follow()
    second.follow()
    assert subscribers(session) == [2]


def test_one_that_joins_late_brings_it_up_to_date(session, tables):
    session.execute(CHANGE)
    late = StreamTable(session, "late", above(7))
    late.follow("NO_DATA")
    session.execute(CHANGE)
    for table in (late, *tables):
        table.follow()
    assert subscribers(session) == [4]


def test_within_one_transaction_that_rolls_back_in_part(session):
    session.execute(f"{SHOP}; BEGIN")
    tables = share(session)
    for end in ("ROLLBACK TO s", "RELEASE s", "COMMIT"):
        session.execute(f"{CHANGE}; SAVEPOINT s; {CHANGE}")
        tables[1].follow()
        session.execute(f"{end}; {CHANGE}")
        tables[0].follow()
    tables[2].follow()
    assert subscribers(session) == [3]


@pytest.mark.parametrize(
    "event",
    [
        "TRUNCATE sale; INSERT INTO sale VALUES (1, 1, 9000)",
        "ALTER TABLE sale ALTER amount TYPE bigint USING amount * 2",
        f"{triggers_off('sale')}; DELETE FROM sale WHERE id < 900; {triggers_on('sale')}",
        "SELECT trickle.repair_stream_table('above_1')",
        "SELECT trickle.refresh_stream_table('above_1', force_full => true)",
    ],
    ids=["truncate", "retype", "lost_capture", "repair", "full"],
)
def test_it_outlasts(session, tables, event):
    session.execute(f"{CHANGE}")
    session.execute(event)
    for table in tables * 2:
        table.refresh()
        table.check()
    session.execute(CHANGE + "; INSERT INTO sale VALUES (0, 1, 1)")
    for table in tables:
        table.follow()
    assert subscribers(session) == [3]


def test_repair_distrusts_it(session, tables):
    shared = session.value("SELECT relation::text FROM trickle.arrangements WHERE kind = 'fold'")
    session.execute(f"UPDATE {shared} SET c3 = 0")
    tables[0].repair()
    tables[0].check()


def test_a_replaced_function_is_another_stage(session):
    define = (
        "CREATE OR REPLACE FUNCTION net(a int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN a * {}; END'"
    )
    session.execute(f"{SHOP}; {define.format(1)}")
    tables = share(session, total="sum(net(amount))")
    session.execute(define.format(2))
    for table in tables:
        table.follow("REINITIALIZE")
    tables[0].refresh()
    assert subscribers(session) == [3]


def test_a_stage_that_fails_where_the_query_does_not(session):
    session.execute(SHOP)
    query = """SELECT c.id, t.share FROM customer c JOIN (SELECT customer, sum(100 / amount) AS share FROM sale
               GROUP BY customer) t ON t.customer = c.id WHERE c.id = {}"""
    tables = [StreamTable(session, f"one_{n}", query.format(n)) for n in range(3)]
    tables[0].refresh()
    assert subscribers(session) == [3]
    session.execute("INSERT INTO sale VALUES (0, 50, 0), (-1, 1, 1)")
    for table in tables:
        table.refresh()
        table.check()
    assert subscribers(session) == []


def test_other_owners_and_settings_share_nothing(session, new_user):
    session.execute(f"{SHOP}; GRANT SELECT, TRIGGER ON sale, customer TO public")
    StreamTable(session, "own", above(0))
    StreamTable(new_user(), "others", above(1))
    StreamTable(session, "at_once", above(2), refresh_mode="IMMEDIATE")
    session.execute("SET timezone = 'Asia/Tokyo'")
    StreamTable(session, "abroad", above(3))
    assert subscribers(session) == []


def test_a_new_owner_leaves_it(session, new_user):
    session.execute(f"{SHOP}; GRANT SELECT, TRIGGER ON sale, customer TO public")
    user = new_user()
    tables = share(user)
    session.execute("ALTER TABLE above_0 OWNER TO CURRENT_USER")
    assert subscribers(session) == [2]
    session.execute(f"{CHANGE}; ALTER TABLE above_0 OWNER TO {user.value('SELECT current_user')}")
    tables[1].follow()
    tables[0].follow("REINITIALIZE")


@pytest.mark.parametrize(
    "end", ["DROP TABLE above_0, above_1; DROP TABLE above_2", "DROP TABLE sale CASCADE", "DROP SCHEMA public CASCADE"]
)
def test_it_goes_with_its_last_subscriber(session, tables, end):
    session.execute(end)
    assert arrangements(session) == 0
    assert not session.rows("TABLE trickle.sources")


def test_another_query_or_mode_leaves_it(session, tables):
    tables[0].alter(query=above(0, "max(amount)"))
    tables[1].alter(refresh_mode="IMMEDIATE")
    assert subscribers(session) == [1]
    session.execute(CHANGE)
    tables[0].follow()
    tables[1].check()
    tables[2].follow()


def test_refreshes_take_turns_and_do_not_deadlock(database, session, other, tables):
    session.execute(f"{CHANGE}")
    session.execute("BEGIN")
    tables[0].follow()
    waiting = Pending(other, tables[1].refresh_statement).wait_until_blocked(session)
    tables[1].follow()
    session.execute("COMMIT")
    assert waiting.finish() == "NO_DATA"


def test_one_that_is_made_during_a_refresh_does_not_wait(database, session, tables):
    session.execute(f"{CHANGE}; SET trickle.wait_points = off")
    with stopped_at(database, "refresh_applied", tables[0].refresh_statement):
        late = StreamTable(session, "late", above(7))
    session.execute(CHANGE)
    late.follow()
    assert subscribers(session) == [4]


def test_an_old_snapshot_cannot_turn_it_back(session, other, tables):
    session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    other.execute(CHANGE)
    other.refresh("above_1")
    with raises("40001"):
        tables[0].refresh()
    session.execute("ROLLBACK; BEGIN ISOLATION LEVEL REPEATABLE READ")
    tables[0].follow()
    session.execute("COMMIT")


def test_an_old_snapshot_does_not_see_it_rebuilt(session, other, tables):
    session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    other.execute("SELECT trickle.repair_stream_table('above_1')")
    session.execute(CHANGE)
    with raises("40001"):
        tables[0].refresh()


def test_one_that_is_made_after_the_snapshot_is_not_joined(database, session):
    session.execute(f"{SHOP}; SET trickle.wait_points = off")
    StreamTable(session, "first", above(0))
    session.execute("BEGIN")
    StreamTable(session, "second", above(1))
    with stopped_at(
        database,
        "refresh_snapshot",
        f"SELECT trickle.create_stream_table('third', '{above(2)}', 'manual', 'DIFFERENTIAL')",
    ):
        session.execute("COMMIT")
    assert session.contents("TABLE third") == session.contents(above(2))
    session.refresh("third")
    assert subscribers(session) == [2]


def test_joining_it_does_not_deadlock_those_that_wait(database, session):
    session.execute(SHOP)
    first, _ = (StreamTable(session, f"above_{n}", above(n)) for n in range(2))
    both = StreamTable(
        session, "both_above", "SELECT region FROM above_0 JOIN above_1 USING (region)", initialize=False
    )
    session.execute("BEGIN")
    first.refresh()
    waiting = [
        Pending(database.connect(), each.refresh_statement).wait_until_blocked(session) for each in (first, both)
    ]
    session.execute("COMMIT")
    for pending in waiting:
        pending.finish()
    both.check()


def test_a_stream_of_a_table_that_shares(session, tables):
    create_stream(session, "above_1")
    group = Group.create(session, "SNAPSHOT")
    for _ in range(2):
        group.follow("above_1")
        session.execute(CHANGE)
        tables[0].follow()
        tables[1].follow()


def test_on_a_schedule(session):
    session.execute(SHOP)
    tables = share(session, schedule="0s")
    for _ in range(3):
        session.execute(CHANGE)
        for table in tables:
            table.catch_up()
    assert not session.rows("SELECT FROM trickle.health() WHERE severity <> 'OK'")
