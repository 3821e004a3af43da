"""What cannot be followed through captured changes is recomputed, and never wrong."""

import pytest

from support.checks import StreamTable, raises

PARTITIONED = """CREATE TABLE source (a int) PARTITION BY RANGE (a);
                 CREATE TABLE low PARTITION OF source FOR VALUES FROM (0) TO (10)"""

# How to make the relation source, then changes to it.
SOURCES = {
    "partitioned": [
        PARTITIONED,
        "INSERT INTO low VALUES (1), (2)",
        "CREATE TABLE high AS SELECT 11 AS a; ALTER TABLE source ATTACH PARTITION high FOR VALUES FROM (10) TO (20)",
        "UPDATE source SET a = 12 WHERE a = 1",
        "TRUNCATE low",
        "ALTER TABLE source DETACH PARTITION high",
    ],
    "partition": [
        """CREATE TABLE whole (a int) PARTITION BY RANGE (a); CREATE TABLE rest PARTITION OF whole DEFAULT;
           CREATE TABLE source PARTITION OF whole FOR VALUES FROM (0) TO (10)""",
        "INSERT INTO whole VALUES (1), (2), (11)",
        "UPDATE whole SET a = 12 - a WHERE a <> 2",
        "TRUNCATE whole",
    ],
    "inherited": [
        "CREATE TABLE source (a int); CREATE TABLE child () INHERITS (source)",
        "INSERT INTO child VALUES (1)",
        "DROP TABLE child",
        "INSERT INTO source VALUES (2)",
        "CREATE TABLE late (a int); INSERT INTO late VALUES (3); ALTER TABLE late INHERIT source",
        "UPDATE late SET a = 4",
    ],
    "child": [
        "CREATE TABLE parent (b int, a int); CREATE TABLE source (a int, b int); ALTER TABLE source INHERIT parent",
        "INSERT INTO source VALUES (1, 2)",
        "UPDATE parent SET a = 3",
        "DELETE FROM parent",
    ],
    "unlogged": [
        "CREATE UNLOGGED TABLE source (a int)",
        "INSERT INTO source VALUES (1)",
        "ALTER TABLE source SET LOGGED; INSERT INTO source VALUES (2)",
        "ALTER TABLE source SET UNLOGGED; INSERT INTO source VALUES (3)",
    ],
    "materialized": [
        "CREATE TABLE base (a int); CREATE MATERIALIZED VIEW source AS TABLE base; CREATE UNIQUE INDEX ON source (a)",
        "INSERT INTO base VALUES (1); REFRESH MATERIALIZED VIEW source",
        "INSERT INTO base VALUES (2); REFRESH MATERIALIZED VIEW CONCURRENTLY source",
    ],
    "catalog": ["CREATE VIEW source AS SELECT count(*) AS a FROM pg_namespace", "CREATE SCHEMA one_more"],
    "stable_function": [
        """CREATE TABLE hidden (a int); CREATE FUNCTION peek() RETURNS SETOF int LANGUAGE plpgsql STABLE
               AS 'BEGIN RETURN QUERY TABLE hidden; END';
           CREATE VIEW source AS SELECT * FROM peek() AS a""",
        "INSERT INTO hidden VALUES (1)",
    ],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_source_is_never_followed_wrongly(session, kind):
    creation, *changes = SOURCES[kind]
    session.execute(creation)
    table = StreamTable(session, "sums", "SELECT count(*), sum(a) FROM source", refresh_mode="AUTO")
    for change in changes:
        session.execute(change)
        table.refresh()
        table.check()


def test_foreign_table_is_refreshed_in_full(cluster, session):
    file = cluster.folder / "foreign.csv"
    file.write_text("1\n")
    session.execute(
        f"""CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
            CREATE FOREIGN TABLE source (a int) SERVER files OPTIONS (filename '{file}')"""
    )
    table = StreamTable(session, "copy", "TABLE source", refresh_mode="AUTO")
    file.write_text("2\n3\n")
    assert 'foreign table "source"' in table.follow("FULL").reason


def test_notice_explain_and_reason_all_name_the_cause(session, totals):
    query = "SELECT id FROM item WHERE random() < 2"
    with raises("0A000", "random"):
        StreamTable(session, "lucky", query)
    notices = []
    session.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    table = StreamTable(session, "lucky", query, refresh_mode="AUTO")
    session.execute("DELETE FROM item WHERE id = 1")
    outcome = table.follow("FULL")
    assert (outcome.rows_inserted, outcome.rows_deleted) == (0, 1)
    for text in (*notices, outcome.reason, session.value("SELECT trickle.explain_stream_table('lucky') LIMIT 1")):
        assert "random" in text
    assert len(notices) == 1


def test_rollup_key_under_a_second_collation_gets_the_servers_answer(session, totals):
    """Before 18 the total row shows a value, where SQL has NULL."""
    key = '(chr(65 + s.n) COLLATE "POSIX")'
    query = f'SELECT lower({key} COLLATE "C") FROM (SELECT 1 AS n FROM item) s GROUP BY ROLLUP ({key})'
    table = StreamTable(session, "letters", query, refresh_mode="AUTO")
    table.check()
    session.execute("DELETE FROM item")
    table.follow("FULL")


def test_full_mode_still_knows_when_nothing_changed(session):
    totals = StreamTable.totals(session, refresh_mode="FULL")
    totals.follow("NO_DATA")
    session.execute("INSERT INTO item VALUES (10)")
    assert totals.follow("FULL").reason == "refresh mode FULL"


def test_replaced_function_causes_a_rebuild(session, totals):
    define = (
        "CREATE OR REPLACE FUNCTION scaled(a int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN a * {}; END'"
    )
    session.execute(define.format(2))
    table = StreamTable(session, "scaled", "SELECT id, scaled(amount) FROM item")
    session.execute(define.format(3))
    table.follow("REINITIALIZE")


@pytest.mark.parametrize(
    "change, action",
    [
        ("CREATE OR REPLACE FUNCTION factor() RETURNS int IMMUTABLE RETURN 3", "REINITIALIZE"),
        ("CREATE OR REPLACE AGGREGATE total(int) (sfunc = step, stype = int, initcond = 5)", "REINITIALIZE"),
        ("SELECT 1; CREATE OR REPLACE VIEW shown AS   SELECT kind, amount FROM item", "NO_DATA"),
    ],
)
def test_replaced_aggregate_and_inner_function_are_noticed_and_the_same_view_is_not(session, totals, change, action):
    session.execute(
        """CREATE FUNCTION factor() RETURNS int IMMUTABLE RETURN 2;
           CREATE FUNCTION step(int, int) RETURNS int IMMUTABLE RETURN $1 + $2 * factor();
           CREATE AGGREGATE total(int) (sfunc = step, stype = int, initcond = 0);
           CREATE VIEW shown AS SELECT kind, amount FROM item"""
    )
    table = StreamTable(session, "sums", "SELECT kind, total(amount) FROM shown GROUP BY kind")
    table.follow("NO_DATA")
    session.execute(change)
    table.follow(action)
