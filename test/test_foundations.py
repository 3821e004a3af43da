"""Whatever in the catalog a query's functions rest on, a change to it is noticed."""

import pytest

from support.checks import ITEMS, StreamTable
from support.live import LiveQuery


def function(name, body, arguments="", result="int", language="plpgsql"):
    body = f"BEGIN {body}; END" if language == "plpgsql" else body
    head = f"CREATE OR REPLACE FUNCTION {name}({arguments}) RETURNS {result}"
    return f"{head} IMMUTABLE LANGUAGE {language} AS $f${body}$f$;"


def rate(value, name="rate"):
    return function(name, f"RETURN {value}")


def fee(body, result="int"):
    return function("fee", body, "n int", result)


HOUSE = "CREATE TEXT SEARCH CONFIGURATION house (COPY = simple);"
STEM = "ALTER TEXT SEARCH CONFIGURATION house ALTER MAPPING FOR asciiword WITH english_stem"
WORDS = "CREATE TEXT SEARCH DICTIONARY words (TEMPLATE = simple);"
STOP = "ALTER TEXT SEARCH DICTIONARY words (STOPWORDS = english)"
FEE = "fee(amount)"
CONFIGURATION = "default_text_search_config"

# The setup, an expression over item, and a change that gives it other values.
CHANGES = {
    "helper": (rate(2) + fee("RETURN n * rate()"), FEE, rate(5)),
    "three deep": (
        rate(2) + function("middle", "SELECT rate()", language="sql") + fee("RETURN n * public.MIDDLE()"),
        FEE,
        rate(5),
    ),
    "quoted": (rate(2, '"My Rate"') + fee('RETURN n * "My Rate"()'), FEE, rate(5, '"My Rate"')),
    "dropped and made again": (rate(2) + fee("RETURN n * rate()"), FEE, "DROP FUNCTION rate;" + rate(5)),
    "swapped by name": (
        rate(2) + rate(5, "next") + fee("RETURN n * rate()"),
        FEE,
        "ALTER FUNCTION rate RENAME TO old; ALTER FUNCTION next RENAME TO rate",
    ),
    "computed name": (
        rate(2) + fee("EXECUTE 'SELECT ra' || 'te() * ' || n INTO n; RETURN n"),
        FEE,
        rate(5),
    ),
    "default argument": (
        rate(2) + function("fee", "RETURN n * r", "n int, r int DEFAULT rate()"),
        FEE,
        rate(5),
    ),
    "operator": (
        function("times", "RETURN a * b", "a int, b int")
        + "CREATE OPERATOR ** (FUNCTION = times, LEFTARG = int, RIGHTARG = int);"
        + fee("RETURN n ** 2"),
        FEE,
        function("times", "RETURN a * b + 1", "a int, b int"),
    ),
    "view": (
        "CREATE VIEW tariff AS SELECT 2 AS r;" + fee("RETURN n * (SELECT r FROM tariff)"),
        FEE,
        "CREATE OR REPLACE VIEW tariff AS SELECT 5 AS r",
    ),
    "enum": (
        "CREATE TYPE size AS ENUM ('s', 'l');" + fee("RETURN enum_first(NULL::size)::text", "text"),
        FEE,
        "ALTER TYPE size RENAME VALUE 's' TO 'small'",
    ),
    "operator on a built-in function": (
        "CREATE OPERATOR ** (FUNCTION = int4mul, LEFTARG = int, RIGHTARG = int);" + fee("RETURN n ** 3"),
        FEE,
        "DROP OPERATOR ** (int, int); CREATE OPERATOR ** (FUNCTION = int4pl, LEFTARG = int, RIGHTARG = int)",
    ),
    "columns of a view": (
        "CREATE VIEW tariff AS SELECT 2 AS r, 5 AS s;" + fee("RETURN n * (SELECT r FROM tariff)"),
        FEE,
        "ALTER VIEW tariff RENAME r TO old; ALTER VIEW tariff RENAME s TO r",
    ),
    "view by a computed name": (
        "CREATE VIEW tariff_1 AS SELECT 2 AS r;" + fee("EXECUTE format('TABLE tariff_%s', 1) INTO n; RETURN n"),
        FEE,
        "CREATE OR REPLACE VIEW tariff_1 AS SELECT 5 AS r",
    ),
    "swapped schemas": (
        "CREATE SCHEMA a CREATE VIEW tariff AS SELECT 2; CREATE SCHEMA b CREATE VIEW tariff AS SELECT 5;"
        + fee("RETURN (TABLE a.tariff)"),
        FEE,
        "ALTER SCHEMA a RENAME TO c; ALTER SCHEMA b RENAME TO a",
    ),
    "search path of a caller": (
        "CREATE SCHEMA far;"
        + rate(2, "far.rate")
        + function("middle", "RETURN rate()")
        + fee("RETURN n * middle()")
        + "ALTER FUNCTION fee SET search_path = far, public",
        FEE,
        rate(5, "far.rate"),
    ),
    "names of parameters": (
        function("less", "RETURN a - b", "a int, b int") + fee("RETURN less(n, 1)"),
        FEE,
        "DROP FUNCTION less;" + function("less", "RETURN a - b", "b int, a int"),
    ),
    "domain": (
        "CREATE DOMAIN sure AS int;" + fee("RETURN NULL::int::sure; EXCEPTION WHEN not_null_violation THEN RETURN 0"),
        FEE,
        "ALTER DOMAIN sure SET NOT NULL",
    ),
    "collation": (
        """CREATE COLLATION words (PROVIDER = icu, LOCALE = 'en');"""
        + fee("RETURN (n::text < '10' COLLATE words)::int"),
        FEE,
        "DROP COLLATION words; CREATE COLLATION words (PROVIDER = icu, LOCALE = 'en-u-kn-true')",
    ),
    "configuration": (HOUSE, "to_tsvector('house', 'the dogs ' || id)", STEM),
    "configuration in a column": (
        HOUSE + "ALTER TABLE item ADD language regconfig DEFAULT 'house'",
        "to_tsvector(language, 'the dogs')",
        STEM,
    ),
    "configuration in a body": (HOUSE + fee("RETURN to_tsvector('house', 'the dogs')", "tsvector"), FEE, STEM),
    "default configuration": (
        HOUSE + "SET default_text_search_config = 'public.house'",
        "to_tsvector('the dogs ' || id)",
        STEM,
    ),
    "dictionary": (WORDS, "ts_lexize('words', 'the' || left('', id))", STOP),
    "dictionary of a configuration": (
        HOUSE + WORDS + "ALTER TEXT SEARCH CONFIGURATION house ALTER MAPPING FOR asciiword WITH words",
        "to_tsvector('house', 'the dogs ' || id)",
        STOP,
    ),
}


@pytest.fixture(params=CHANGES)
def case(request, session):
    setup, expression, change = CHANGES[request.param]
    session.execute(ITEMS)
    session.execute(setup)
    return f"SELECT id, {expression}::text AS value FROM item", change


def test_a_stream_table_is_rebuilt_after_a_change_to_what_it_rests_on(session, other, case):
    query, change = case
    table = StreamTable(session, "fees", query)
    session.execute("DELETE FROM item WHERE id = 1")
    table.follow()
    # A session that has run the query may keep old values in the plans of its functions.
    other.execute(change)
    other.execute("SELECT set_config(%s, %s, false)", (CONFIGURATION, session.value(f"SHOW {CONFIGURATION}")))
    expected = other.contents(query)
    assert table.contents() != expected
    table.follow("REINITIALIZE")
    assert table.contents() == expected
    session.execute("DELETE FROM item WHERE id = 2")
    table.follow()


def test_a_live_query_is_reset_after_it(session, case):
    query, change = case
    subscription = LiveQuery(session, query + " ORDER BY id LIMIT 3").follow()
    assert subscription.after(change) == ["RESET"]


@pytest.mark.parametrize("name", ["helper", "dropped and made again", "configuration", "dictionary"])
def test_an_immediate_table_follows_at_once(session, name):
    setup, expression, change = CHANGES[name]
    session.execute(ITEMS + ";" + setup)
    table = StreamTable(session, "fees", f"SELECT id, {expression} AS value FROM item", refresh_mode="IMMEDIATE")
    with session.transaction():
        session.execute(change)
        table.check()


@pytest.mark.parametrize("name", ["swapped by name", "view", "swapped schemas", "domain"])
def test_and_follows_other_ddl_by_its_commit(database, session, name):
    setup, expression, change = CHANGES[name]
    session.execute(ITEMS + ";" + setup)
    table = StreamTable(session, "fees", f"SELECT id, {expression} AS value FROM item", refresh_mode="IMMEDIATE")
    session.execute(change)
    assert table.history("initiated_by, action")[-1] == ("WRITER", "REINITIALIZE")
    table.session = database.connect()
    table.check()


def test_other_changes_rebuild_nothing(session):
    session.execute(ITEMS + ";" + rate(2) + fee("RETURN n * rate()") + HOUSE)
    table = StreamTable(session, "fees", f"SELECT id, {FEE}, to_tsvector('english', note) FROM item")
    session.execute(rate(2) + rate(7, "unused") + STEM + "; CREATE TEMP TABLE rate (n int); CREATE TYPE t AS ENUM ()")
    table.follow("NO_DATA")


def test_a_setting_that_a_function_reads_is_the_owners_own(database, session):
    alter = f"ALTER DATABASE {database.name} SET app.rate = "
    session.execute(ITEMS + ";" + fee("RETURN n * current_setting('app.rate')::int") + alter + "2; SET app.rate = 9")
    table = StreamTable(session, "fees", f"SELECT {FEE} FROM item WHERE id = 1")
    assert session.rows("TABLE fees") == [(2,)]
    session.execute(alter + "5")
    assert table.refresh().action == "REINITIALIZE"
    assert session.rows("TABLE fees") == [(5,)]


def test_a_live_query_whose_function_reads_the_clock_is_polled(session):
    session.execute(ITEMS + "; CREATE FUNCTION today() RETURNS date STABLE LANGUAGE sql AS 'SELECT current_date'")
    assert "clock" in LiveQuery(session, "SELECT id, today() FROM item ORDER BY id LIMIT 3").shown("polled_for")


def test_another_version_of_a_collation_rebuilds_the_table_and_its_indexes(database, session):
    """As after an upgrade of the library, the same collation comes to have another order."""
    session.execute("CREATE COLLATION words (PROVIDER = icu, LOCALE = 'de')")
    session.execute("CREATE TABLE word (name text COLLATE words); INSERT INTO word VALUES ('ä'), ('b'), ('z')")
    table = StreamTable(session, "places", "SELECT name, rank() OVER (ORDER BY name) FROM word", key=["name"])
    locale = "colliculocale" if session.info.server_version < 170000 else "colllocale"
    session.execute(f"UPDATE pg_collation SET {locale} = 'sv', collversion = '1' WHERE collname = 'words'")
    table.session = database.connect()
    assert not table.is_current()
    table.follow("REINITIALIZE")
    table.session.execute("SET enable_seqscan = off; SET enable_sort = off")
    assert table.session.rows("SELECT name FROM places ORDER BY name") == [("b",), ("z",), ("ä",)]
