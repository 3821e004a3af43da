"""Materialized views that become stream tables."""

from itertools import permutations

import pytest

from support.checks import ITEMS, TOTALS, StreamTable, raises
from support.live import LiveQuery
from support.waiting import Pending, until

CONVERT = "SELECT trickle.convert_materialized_view('totals', 'manual')::text"
BELONGINGS = """
    SELECT oid, relowner, relacl::text, reloptions, obj_description(oid),
        ARRAY(SELECT ROW(attname, attacl, col_description(attrelid, attnum), attstattarget)::text FROM pg_attribute
              WHERE attrelid = c.oid AND attnum > 0),
        ARRAY(SELECT ROW(indexrelid, pg_get_indexdef(indexrelid), obj_description(indexrelid))::text FROM pg_index
              WHERE indrelid = c.oid AND indexrelid::regclass::text LIKE 'by%' ORDER BY 1)
    FROM pg_class c WHERE relname = 'totals'
"""


class Converted(StreamTable):
    def __init__(self, session, query=TOTALS):
        self.session, self.name, self.query = session, "totals", query
        assert session.value(CONVERT) == "totals"


@pytest.fixture
def view(session):
    session.execute(f"{ITEMS}; CREATE MATERIALIZED VIEW totals WITH (autovacuum_enabled = off) AS {TOTALS}")


def kind_of(session):
    return session.value("SELECT relkind FROM pg_class WHERE relname = 'totals'")


def test_it_keeps_all_that_it_had(cluster, database, session, view):
    session.execute(
        """CREATE UNIQUE INDEX by_kind ON totals (kind);
        CREATE INDEX by_size ON totals (abs(total)) WHERE items > 1;
        GRANT SELECT ON totals TO pg_monitor WITH GRANT OPTION; GRANT SELECT (kind) ON totals TO PUBLIC;
        COMMENT ON MATERIALIZED VIEW totals IS 'sums'; COMMENT ON COLUMN totals.kind IS 'of item';
        COMMENT ON INDEX by_kind IS 'for refreshes';
        ALTER MATERIALIZED VIEW totals RENAME total TO "Sum";
        ALTER MATERIALIZED VIEW totals ALTER kind SET STATISTICS 7;
        CREATE VIEW large AS SELECT kind FROM totals WHERE "Sum" > 20;
        CREATE MATERIALIZED VIEW stored AS TABLE large;
        CREATE FUNCTION largest() RETURNS totals STABLE RETURN (SELECT t FROM totals t ORDER BY "Sum" DESC LIMIT 1);
        PREPARE counted AS SELECT count(*) FROM totals; EXECUTE counted;
        INSERT INTO item VALUES (10, 5, 50)"""
    )
    before = session.rows(BELONGINGS)
    totals = Converted(session)
    totals.check()
    assert session.rows(BELONGINGS) == before

    session.execute("INSERT INTO item VALUES (11, 6, 60); DELETE FROM item WHERE kind = 0")
    totals.follow()
    session.execute("REFRESH MATERIALIZED VIEW stored")
    assert session.rows("TABLE large ORDER BY 1") == session.rows("TABLE stored ORDER BY 1") == [(5,), (6,)]
    assert session.value("SELECT (largest()).kind") == 6 and session.value("EXECUTE counted") == 4
    with raises("42809", "cannot change stream table"):
        session.execute("DELETE FROM totals")
    with raises("2BP01"):
        session.execute("DROP TABLE item")

    with cluster.scratch_database(extension=False) as copy:
        cluster.run("pg_dump", "--format=custom", "--file=converted", database.dsn)
        cluster.run("pg_restore", "--exit-on-error", f"--dbname={copy.dsn}", "converted")
        totals.session = copy.connect()
        totals.follow("REINITIALIZE")
        assert totals.session.rows('SELECT max("Sum") FROM totals') == [(60,)]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT kind FROM item",
        "SELECT id, note::varchar(5) COLLATE \"C\" AS short, 'text' AS constant FROM item ORDER BY amount DESC LIMIT 3",
        "SELECT kind FROM item UNION SELECT amount FROM item WHERE EXISTS (SELECT FROM item i WHERE i.id > item.id)",
        "WITH c AS (SELECT kind, count(*) FROM item GROUP BY 1) SELECT id, count FROM item LEFT JOIN c USING (kind)",
        "SELECT kind + 1 AS next, sum(amount) FROM item GROUP BY ROLLUP (kind + 1)",
    ],
)
@pytest.mark.parametrize("data", ["WITH DATA", "WITH NO DATA"])
def test_it_follows_its_query(session, query, data):
    session.execute(f"{ITEMS}; CREATE MATERIALIZED VIEW totals (renamed) AS {query} {data}")
    totals = Converted(session, query)
    totals.check()
    assert session.execute(totals.shown("query")).description[0].name == "renamed"
    session.execute("INSERT INTO item VALUES (10, 1, 50, 'new'); DELETE FROM item WHERE id = 2")
    totals.follow()
    session.execute("ALTER TABLE item ALTER kind TYPE bigint")
    totals.refresh()
    totals.check()
    assert session.execute("TABLE totals").description[0].name == "renamed"


def test_what_was_built_on_it_becomes_incremental(session, view):
    session.execute("CREATE VIEW large AS SELECT * FROM totals WHERE total > 12")
    above = StreamTable(session, "above", "SELECT sum(total) FROM large", refresh_mode="AUTO")
    live = LiveQuery(session, "SELECT kind, total FROM large ORDER BY kind LIMIT 5", key=["kind"]).follow()
    Converted(session)
    above.follow("REINITIALIZE")
    session.execute("UPDATE item SET amount = 50 WHERE id = 1")
    above.follow()
    live.catch_up()


def test_a_rollback_leaves_the_view_and_a_reader_never_misses_it(session, other, view):
    session.execute("BEGIN")
    Converted(session)
    session.execute("ROLLBACK; REFRESH MATERIALIZED VIEW totals; DELETE FROM item WHERE kind = 0")
    assert kind_of(session) == "m" and session.rows("TABLE trickle.sources") == []

    with session.transaction():
        Converted(session)
        reader = Pending(other, "SELECT count(*) FROM totals").wait_until_blocked(session)
    assert reader.finish() == "2"


@pytest.mark.parametrize("change", ["INSERT INTO item VALUES (10, 5)", "DELETE FROM item WHERE kind = 0"])
@pytest.mark.parametrize("how", ["", "CONCURRENTLY"])
def test_an_old_snapshot_leaves_no_stray_row(session, other, view, change, how):
    session.execute(f"CREATE UNIQUE INDEX ON totals (kind, items); {change}")
    # A source that is not captured yet would be reason enough to refuse.
    StreamTable(session, "earlier", TOTALS)
    session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    other.execute(f"REFRESH MATERIALIZED VIEW {how} totals")
    with raises("40001", "materialized view was refreshed" if how else "rewritten"):
        Converted(session)
    session.execute("ROLLBACK; BEGIN ISOLATION LEVEL REPEATABLE READ")
    totals = Converted(session)
    session.execute("COMMIT")
    totals.refresh()
    totals.check()


@pytest.mark.parametrize(
    "steps", permutations(["INSERT INTO item VALUES (10, 5)", "TABLE totals", "TRUNCATE item"], 2), ids=" / ".join
)
def test_it_deadlocks_with_no_application(session, other, view, steps):
    with other.transaction():
        other.execute(steps[0])
        conversion = Pending(session, CONVERT).wait_until_blocked(other)
        other.execute(steps[1])
    conversion.finish()
    assert session.contents("TABLE totals") == session.contents(TOTALS)


@pytest.mark.parametrize("mode", ["AUTO", "IMMEDIATE"])
def test_it_gives_way_to_whoever_refreshes_what_it_reads(session, other, mode):
    session.execute(ITEMS)
    lower = StreamTable(session, "lower", TOTALS, refresh_mode=mode)
    session.execute("CREATE MATERIALIZED VIEW totals AS SELECT sum(total) FROM lower")
    with other.transaction():
        other.execute(f"INSERT INTO item VALUES (10, 5); {lower.refresh_statement}")
        conversion = Pending(session, CONVERT).wait_until_blocked(other)
        other.execute("TABLE totals")
    conversion.finish()
    assert session.rows("TABLE totals") == session.rows("SELECT sum(amount) FROM item")


def test_it_keeps_its_place_in_the_queue_behind_a_slow_writer(session, other, view):
    waiting = "SELECT waitstart FROM pg_locks WHERE NOT granted AND pid = %s"
    pid = session.info.backend_pid
    with other.transaction():
        other.execute("DELETE FROM item WHERE id = 1")
        conversion = Pending(session, CONVERT).wait_until_blocked(other)
        start = until(lambda: other.value(waiting, (pid,)))
        until(lambda: other.value("SELECT clock_timestamp() > %s + interval '300ms'", (start,)))
        assert other.value(waiting, (pid,)) == start
        assert other.value("SELECT granted FROM pg_locks WHERE relation = 'totals'::regclass AND pid = %s", (pid,))
    conversion.finish()


def test_it_keeps_to_lock_timeout(session, other, view):
    session.execute("SET lock_timeout = '150ms'")
    with other.transaction(), raises("55P03"):
        other.execute("DELETE FROM item")
        Converted(session)


def test_it_warns_of_a_publication_that_gains_it(session, view):
    notices = []
    session.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    session.execute("CREATE PUBLICATION everything FOR TABLES IN SCHEMA public")
    Converted(session)
    assert 'publication "everything" now includes "totals"' in notices


def test_it_stays_its_owners(session, new_user):
    owner, stranger = new_user(), new_user()
    session.execute(f"{ITEMS}; GRANT SELECT ON item TO PUBLIC")
    owner.execute(f"CREATE MATERIALIZED VIEW totals AS {TOTALS}")
    with raises("42501", "must be owner"):
        stranger.execute(CONVERT)
    with raises("42501", "Grant TRIGGER"):
        session.execute(CONVERT)
    session.execute("GRANT TRIGGER ON item TO PUBLIC")
    assert Converted(session).shown("owner::text") == owner.value("SELECT current_user")


def test_refusals(session, view):
    for name, sqlstate in (("'item'", "42809"), ("'item_pkey'", "42809"), ("NULL", "22004"), ("1", "42P01")):
        with raises(sqlstate):
            session.execute(f"SELECT trickle.convert_materialized_view({name})")
    with raises("22023"):
        session.execute("SELECT trickle.convert_materialized_view('totals', 'often')")
    with raises("55006"):
        session.execute(f"{CONVERT} FROM totals")
    assert kind_of(session) == "m"
    Converted(session)
    with raises("42809", "a stream table already"):
        session.execute(CONVERT)
