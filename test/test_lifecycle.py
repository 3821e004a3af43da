"""Creating, altering and dropping stream tables, and that neither an error nor a drop leaves anything behind."""

import pytest

from support.checks import ITEMS, TOTALS, StreamTable, alter_unseen, inventory, raises
from support.waiting import impatient

# It stores state beside the table's rows.
TWO_STAGES = "SELECT items, count(*) FROM (SELECT count(*) AS items FROM item GROUP BY kind) k GROUP BY items"

BAD_OPTIONS = [
    ("42601", {"query": "SELEC 1"}),
    ("42P01", {"query": "TABLE nowhere"}),
    ("42703", {"query": "SELECT nothing FROM item"}),
    ("42701", {"query": "SELECT id, id FROM item"}),
    ("42P02", {"query": "SELECT $1"}),
    ("42P16", {"query": "SELECT ROW(id, kind) FROM item"}),
    ("42P22", {"query": """SELECT a || b FROM (SELECT note COLLATE "C" a, note COLLATE "POSIX" b FROM item) n"""}),
    ("0A000", {"query": ""}),
    ("0A000", {"query": "SELECT 1; SELECT 2"}),
    ("0A000", {"query": "DELETE FROM item RETURNING id"}),
    ("0A000", {"query": "SELECT id INTO copy FROM item"}),
    ("0A000", {"query": "WITH gone AS (DELETE FROM item RETURNING id) TABLE gone"}),
    ("0A000", {"query": "SELECT id FROM item FOR UPDATE"}),
    ("0A000", {"query": "TABLE scratch"}),
    ("0A000", {"query": "SELECT random() FROM item", "refresh_mode": "DIFFERENTIAL"}),
    ("22012", {"query": "SELECT 1 / kind FROM item"}),
    ("22023", {"schedule": "soon"}),
    ("22023", {"schedule": "-1s"}),
    ("22023", {"schedule": "0 0 30 2 *"}),
    ("22023", {"refresh_mode": "QUICK"}),
    ("22023", {"key": ["kind", "kind"]}),
    ("22023", {"key": [None]}),
    ("22023", {"notify_channel": "c" * 64}),
    ("42703", {"key": ["nothing"]}),
    ("23505", {"key": ["items"]}),
    ("23502", {"query": "SELECT note FROM item WHERE id = 1", "key": ["note"]}),
]
BAD_ONLY_AT_CREATION = [
    ("42P07", {"name": "item"}),
    ("42P07", {"name": "item", "if_not_exists": True}),
    ("3F000", {"name": "nowhere.totals"}),
    ("42602", {"name": "two words"}),
    ("0A000", {"name": "pg_temp.totals"}),
    ("22004", {"name": None}),
    ("22004", {"query": None}),
    ("22004", {"schedule": None}),
    ("22023", {"orchestration_mode": "OTHER"}),
]


def test_bad_creation_leaves_nothing(session):
    session.execute(f"{ITEMS}; CREATE TEMPORARY TABLE scratch (a int)")
    before = inventory(session)
    for sqlstate, options in BAD_OPTIONS + BAD_ONLY_AT_CREATION:
        print(options)
        with raises(sqlstate):
            StreamTable(session, **{"name": "totals", "query": TOTALS, **options})
        assert inventory(session) == before


def test_bad_alteration_changes_nothing(session, totals):
    session.execute("CREATE TEMPORARY TABLE scratch (a int)")
    before = inventory(session), session.rows("TABLE trickle.stream_tables")
    for sqlstate, options in [*BAD_OPTIONS, ("22023", {"status": "ERROR"})]:
        print(options)
        with raises(sqlstate):
            totals.alter(**options)
        assert (inventory(session), session.rows("TABLE trickle.stream_tables")) == before
    session.execute("INSERT INTO item VALUES (10)")
    totals.follow()


@pytest.mark.parametrize(
    "drop",
    [
        "DROP TABLE app.second, app.first",
        "DROP TABLE app.first CASCADE",
        "SELECT trickle.drop_stream_table('app.first', cascade => true)",
        "SELECT trickle.drop_stream_table('app.second'::regclass); SELECT trickle.drop_stream_table('app.first')",
        "DROP SCHEMA app CASCADE",
        "ALTER TABLE item DROP kind CASCADE",
        "SET session_replication_role = replica; DROP TABLE app.first CASCADE",
    ],
)
def test_drop_leaves_nothing(session, drop):
    session.execute(f"{ITEMS}; CREATE SCHEMA app")
    before = inventory(session)
    StreamTable(session, "app.first", TWO_STAGES)
    StreamTable(session, "app.second", "SELECT * FROM app.first JOIN item ON id = items")
    session.execute("INSERT INTO item VALUES (10)")
    session.execute(drop)
    session.execute("INSERT INTO item VALUES (11)")
    after = inventory(session)
    if "DROP kind" in drop:
        # The column's default and its NOT NULL went with it.
        for catalog in ("pg_depend", "pg_constraint"):
            assert after.pop(catalog) <= before.pop(catalog)
    assert after == before


def test_dropping_a_source_needs_cascade_and_leaves_nothing(session):
    before = inventory(session)
    StreamTable.totals(session)
    StreamTable(session, "second", TWO_STAGES)
    with raises("2BP01"):
        session.execute("DROP TABLE item")
    session.execute("BEGIN; INSERT INTO item VALUES (10); DROP TABLE item CASCADE; COMMIT")
    assert inventory(session) == before


def test_dropping_the_extension_needs_cascade_and_leaves_nothing(session):
    session.execute(f"DROP EXTENSION trickle; {ITEMS}")
    before = inventory(session)
    session.execute("CREATE EXTENSION trickle")
    StreamTable(session, "first", TWO_STAGES)
    StreamTable(session, "second", "TABLE first")
    with raises("2BP01"):
        session.execute("DROP EXTENSION trickle")
    session.execute("BEGIN; INSERT INTO item VALUES (10); DROP EXTENSION trickle CASCADE")
    session.execute("INSERT INTO item VALUES (11); COMMIT")
    assert inventory(session) == before
    assert session.rows("SELECT FROM pg_namespace WHERE nspname LIKE 'trickle%'") == []


def test_upstream_table_is_not_dropped_without_cascade(session, totals):
    StreamTable(session, "follower", "TABLE totals")
    with raises("2BP01"):
        session.execute("SELECT trickle.drop_stream_table('totals')")


def test_rolled_back_creation_leaves_nothing(session):
    session.execute(ITEMS)
    before = inventory(session)
    session.execute("BEGIN")
    StreamTable(session, "first", TWO_STAGES)
    session.execute("INSERT INTO item VALUES (10); ROLLBACK")
    session.execute("INSERT INTO item VALUES (11)")
    assert inventory(session) == before


@pytest.mark.parametrize(
    "query",
    [
        "SELECT kind, count(*) AS items, sum(amount) AS total FROM item WHERE id > 4 GROUP BY kind",
        "SELECT kind, max(note) FROM item GROUP BY kind",
        "SELECT note, id FROM item",
        TWO_STAGES,
    ],
    ids=["same_columns", "same_key", "other_key", "more_stages"],
)
def test_new_query_keeps_the_table(session, totals, query):
    oid = session.value("SELECT 'totals'::regclass::oid")
    totals.alter(query=query)
    totals.check()
    session.execute("INSERT INTO item VALUES (10, 1, 5, 'new')")
    totals.follow()
    assert session.value("SELECT 'totals'::regclass::oid") == oid


def test_new_query_keeps_what_users_added_and_readers_see_the_old_rows_until_it_commits(database, session, totals):
    session.execute(
        """CREATE INDEX by_total ON totals (total); GRANT SELECT ON totals TO pg_monitor;
           ALTER TABLE totals ENABLE ROW LEVEL SECURITY; CREATE POLICY most ON totals USING (kind > 0)"""
    )
    reader = impatient(database)
    reader.execute("SET ROLE pg_monitor")
    before = reader.contents("TABLE totals")
    with session.transaction():
        totals.alter(query=TOTALS.replace("sum(amount)", "sum(-amount)"))
        assert reader.contents("TABLE totals") == before
    assert reader.contents("TABLE totals") == session.contents(f"{totals.query} HAVING kind > 0")
    assert session.value("SELECT to_regclass('by_total') IS NOT NULL")


def test_new_query_moves_capture_and_reaches_dependants(session, totals):
    follower = StreamTable(session, "follower", "SELECT sum(total) FROM totals")
    session.execute("CREATE TABLE part AS SELECT * FROM item WHERE id < 4")
    totals.alter(query=TOTALS.replace("FROM item", "FROM part"))
    assert session.rows("SELECT source::text FROM trickle.sources ORDER BY 1") == [("part",), ("totals",)]
    follower.refresh()
    follower.check()


def test_mode_can_be_changed_back_and_forth(session, totals):
    for mode, action in [
        ("full", "FULL"),
        ("auto", "DIFFERENTIAL"),
        ("FULL", "FULL"),
        ("Differential", "DIFFERENTIAL"),
    ]:
        session.execute("UPDATE item SET amount = amount + 1")
        totals.alter(refresh_mode=mode)
        assert totals.shown("refresh_mode") == mode.upper()
        session.execute("UPDATE item SET amount = amount + 1")
        totals.follow(action)


@pytest.mark.parametrize("reads", ["totals", "follower"])
def test_cycle_is_refused(session, totals, reads):
    StreamTable(session, "follower", "TABLE totals")
    with raises("42P17"):
        totals.alter(query=f"TABLE {reads}")


def test_cycle_made_by_replacing_a_view_is_refused_at_refresh(session, totals):
    session.execute("CREATE VIEW door AS TABLE totals")
    first = StreamTable(session, "first", "TABLE door")
    StreamTable(session, "second", "TABLE first")
    session.execute("CREATE OR REPLACE VIEW door AS TABLE second")
    for upstream in (True, False):
        with raises("42P17"):
            first.refresh(upstream=upstream)


def test_renamed_and_moved_table_goes_on(session, totals):
    session.execute("CREATE SCHEMA app; ALTER TABLE totals RENAME TO sums; ALTER TABLE sums SET SCHEMA app")
    totals.name = "app.sums"
    session.execute("INSERT INTO item VALUES (10)")
    totals.follow()


def test_repair_restores_a_dropped_column(session, totals):
    alter_unseen(session, "ALTER TABLE totals DROP total")
    with raises("55000", "repair"):
        totals.refresh()
    totals.repair()
    totals.check()


def test_dropping_a_type_that_an_arrangement_stores_takes_the_table_and_spares_the_extension(session, totals):
    before = inventory(session)
    session.execute("CREATE SCHEMA app; CREATE TYPE app.mood AS ENUM ('a'); CREATE TABLE app.post (mood app.mood)")
    StreamTable(session, "moods", "SELECT count(*) FROM (SELECT DISTINCT mood, p FROM app.post p) m")
    session.execute("DROP SCHEMA app CASCADE")
    assert inventory(session) == before
