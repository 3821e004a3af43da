"""ALTER COLUMN TYPE on columns that stream tables use, and new queries that change a table's own types."""

import pytest

from support.checks import TOTALS, StreamTable, inventory, raises, triggers_off


def type_of(session, table, column):
    query = "SELECT format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = %s::regclass AND attname = %s"
    return session.value(query, (table, column))


def test_dependants_are_rebuilt_down_the_chain_and_keep_what_users_gave_them(session, totals):
    top = StreamTable(session, "top", "SELECT kind, total * 2 AS twice FROM totals")
    both = StreamTable(session, "mixed", "SELECT id, amount + total AS sum FROM item JOIN totals USING (kind)")
    session.execute("CREATE INDEX by_total ON totals (total); GRANT SELECT (total) ON totals TO pg_monitor")
    session.execute("CREATE TABLE remark (kind int REFERENCES totals ON DELETE CASCADE); INSERT INTO remark VALUES (1)")
    session.execute("UPDATE item SET amount = amount + 1")
    session.execute("ALTER TABLE item ALTER amount TYPE numeric USING amount / 4.0")
    for table in (totals, top, both):
        table.check()
    assert (type_of(session, "totals", "total"), type_of(session, "top", "twice")) == ("numeric", "numeric")
    assert session.value("SELECT has_column_privilege('pg_monitor', 'totals', 'total', 'SELECT')")
    assert session.rows("SELECT to_regclass('by_total')::text, kind FROM remark") == [("by_total", 1)]
    session.execute("UPDATE item SET amount = amount + 0.5")
    both.follow()
    top.follow()


def test_table_whose_columns_stay_is_rebuilt_by_its_next_refresh(session, totals):
    large = StreamTable(session, "large", "SELECT id FROM item WHERE amount > 4")
    session.execute("ALTER TABLE item ALTER amount TYPE bigint USING amount * 2")
    large.follow("REINITIALIZE")
    session.execute("UPDATE item SET amount = 0 WHERE id = 9")
    large.follow()


@pytest.mark.parametrize(
    "query, change",
    [
        ("SELECT id FROM item WHERE note = 'a' OR note IN ('b')", "note TYPE mood USING note::mood"),
        ("SELECT id, amount * 1.5 AS more FROM item", "amount TYPE float8"),
        ("SELECT id, note FROM item", "note TYPE varchar(5)"),
        ("SELECT id, note FROM item", 'note TYPE text COLLATE "C"'),
        ("SELECT id, note FROM item", "note TYPE point USING point(kind, kind)"),
        ("SELECT id, kind FROM item", "id TYPE text, ALTER kind TYPE bigint"),
    ],
)
def test_query_means_what_its_text_now_means(session, totals, query, change):
    session.execute("DROP TABLE totals; CREATE TYPE mood AS ENUM ('a', 'b'); UPDATE item SET note = 'a' WHERE id < 4")
    table = StreamTable(session, "shown", query)
    session.execute(f"ALTER TABLE item ALTER {change}")
    table.refresh()
    table.check()
    types = [[column.type_code for column in session.execute(text).description] for text in ("TABLE shown", query)]
    assert types[0] == types[1]
    session.execute("DELETE FROM item WHERE id::int = 1")
    table.follow()


def test_after_renames_the_stored_query_is_used(session, totals):
    session.execute("ALTER TABLE item RENAME amount TO price; ALTER TABLE totals RENAME total TO worth")
    session.execute("ALTER TABLE item ALTER price TYPE bigint")
    totals.query = TOTALS.replace("amount", "price")
    totals.check()
    assert type_of(session, "totals", "worth") == "numeric"


def test_partitions_change_with_their_parent(session):
    session.execute("CREATE TABLE sale (zone int, n int) PARTITION BY LIST (zone)")
    session.execute("CREATE TABLE rest PARTITION OF sale DEFAULT; INSERT INTO sale VALUES (1, 1)")
    tables = [StreamTable(session, f"of_{name}", f"SELECT sum(n) FROM {name}") for name in ("sale", "rest")]
    session.execute("ALTER TABLE sale ALTER n TYPE numeric USING n + 0.5")
    for table in tables:
        table.check()


@pytest.mark.parametrize(
    "preparation, change, sqlstate, reason",
    [
        ("SELECT", "amount TYPE text", "0A000", 'stream table "totals" uses: function sum(text) does not exist'),
        ("CREATE VIEW shown AS TABLE totals", "amount TYPE bigint", "0A000", "view shown depends"),
        ("ALTER TABLE totals ADD CHECK (total < 99)", "amount TYPE bigint USING 99", "23514", "totals"),
    ],
)
def test_refusal_gives_the_reason_and_changes_nothing(session, totals, preparation, change, sqlstate, reason):
    session.execute(preparation)
    before = inventory(session)
    with raises(sqlstate, reason):
        session.execute(f"ALTER TABLE item ALTER {change}")
    assert inventory(session) == before
    session.execute("DELETE FROM item WHERE id = 1")
    totals.follow()
    with raises("2BP01"):
        session.execute("ALTER TABLE item DROP amount")


def test_new_query_that_changes_a_type_keeps_indexes_and_dependants(session, other, totals):
    top = StreamTable(session, "top", "SELECT max(total) FROM totals")
    session.execute("CREATE INDEX by_total ON totals (total)")
    totals.alter(query=TOTALS.replace("sum(amount)", "avg(amount)"))
    totals.check()
    top.check()
    assert other.value("SELECT to_regclass('by_total') IS NOT NULL")


@pytest.mark.parametrize(
    "statement",
    [
        "ALTER TABLE totals ADD extra int",
        "ALTER TABLE totals DROP total",
        "ALTER TABLE totals ALTER total TYPE int",
        "ALTER RULE trickle_query ON totals RENAME TO other",
        "CREATE OR REPLACE RULE trickle_query AS ON INSERT TO totals DO NOTHING",
    ],
)
def test_ddl_that_would_break_a_stream_table_is_refused(session, totals, statement):
    with raises("42809", "alter_stream_table"):
        session.execute(statement)


def test_dropping_the_rule_leaves_a_plain_table_that_can_be_followed(session, totals):
    top = StreamTable(session, "top", "SELECT max(total) FROM totals")
    session.execute("DROP RULE trickle_query ON totals; DROP TABLE item; UPDATE totals SET total = total + 1")
    top.follow("REINITIALIZE")
    session.execute("UPDATE totals SET total = total + 1")
    top.follow()
    assert session.rows("SELECT stream_table::text FROM trickle.stream_tables") == [("top",)]


def test_other_commands_in_the_statement_do_not_change_what_the_query_means(session, totals):
    everything = StreamTable(session, "everything", "SELECT * FROM item")
    with raises("2BP01"):
        session.execute("ALTER TABLE item DROP note, ADD other text, ALTER id TYPE bigint")
    session.execute("ALTER TABLE item ADD secret int, ALTER id TYPE bigint")
    everything.query = "SELECT id, kind, amount, note FROM item"
    everything.check()
    session.execute("ALTER TABLE item DROP note CASCADE, ALTER amount TYPE bigint")
    assert session.value("SELECT to_regclass('everything')") is None
    totals.check()


def test_old_type_can_be_dropped_at_once(session):
    session.execute("CREATE TYPE few AS ENUM ('a'); CREATE TYPE many AS ENUM ('a', 'b'); CREATE TABLE post (mood few)")
    moods = StreamTable(session, "moods", "SELECT count(DISTINCT mood) FROM post")
    session.execute("ALTER TABLE post ALTER mood TYPE many USING mood::text::many; DROP TYPE few")
    moods.follow("REINITIALIZE")


def test_columns_can_take_each_others_names(session, totals):
    session.execute("ALTER TABLE totals RENAME total TO worth; ALTER TABLE totals RENAME items TO total")
    session.execute(triggers_off("item"))
    totals.follow("REINITIALIZE")


@pytest.mark.every_turn
@pytest.mark.parametrize(
    "query",
    [
        "SELECT id, amount::text AS amount, note FROM item ORDER BY item.amount DESC LIMIT 1",
        "SELECT DISTINCT ON (item.amount) 0 AS amount, id, note FROM item",
        "SELECT * FROM (SELECT id, -amount AS amount, note FROM item ORDER BY item.amount LIMIT 1) s",
        "WITH s AS (SELECT id, -amount AS amount, note FROM item ORDER BY item.amount LIMIT 1) TABLE s",
    ],
)
def test_an_output_does_not_hide_the_column_that_it_is_named_after(session, query):
    session.execute("CREATE TABLE item (id int PRIMARY KEY, amount int, note text)")
    session.execute("INSERT INTO item VALUES (1, 9), (2, 100)")
    table = StreamTable(session, "largest", query)
    assert session.contents(table.shown("query")) == session.contents(query)
    session.execute("ALTER TABLE item ALTER note TYPE varchar(9), ADD extra int")
    table.check()
