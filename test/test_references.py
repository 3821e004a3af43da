"""No refresh deletes a row whose key stays, so what refers to a stream table keeps its rows."""

import pytest

from support.checks import StreamTable, raises

USERS = """
    CREATE TABLE u (id int PRIMARY KEY, email text NOT NULL, score int);
    INSERT INTO u SELECT n, 'e' || n, n FROM generate_series(1, 20) n
"""


def refer(session, column="id", kind="bigint"):
    session.execute(f"CREATE TABLE note (ref {kind} REFERENCES copy ({column}) ON DELETE CASCADE ON UPDATE CASCADE)")
    session.execute(f"INSERT INTO note SELECT {column} FROM copy")


def notes(session):
    return session.value("SELECT count(*) FROM note")


@pytest.fixture
def copy(session):
    session.execute(USERS)
    table = StreamTable(session, "copy", "SELECT id, email, score FROM u")
    session.execute("CREATE UNIQUE INDEX ON copy (email)")
    refer(session)
    return table


@pytest.mark.parametrize("force_full", [False, True])
def test_unique_values_change_and_swap_in_place(session, copy, force_full):
    session.execute("UPDATE u SET email = 'new' WHERE id = 1")
    session.execute("UPDATE u SET email = 'e' || (5 - id) WHERE id IN (2, 3)")
    session.execute("DELETE FROM u WHERE id = 5; UPDATE u SET email = 'e5' WHERE id = 4")
    copy.follow("FULL" if force_full else "DIFFERENTIAL", force_full=force_full)
    assert notes(session) == 19


@pytest.mark.parametrize("force_full", [False, True])
def test_cascades_on_two_keys_keep_each_rows_children(session, copy, force_full):
    session.execute(
        "CREATE TABLE mail (id int, email text REFERENCES copy (email) ON DELETE CASCADE ON UPDATE CASCADE)"
    )
    session.execute("INSERT INTO mail SELECT id, email FROM copy")
    session.execute("DELETE FROM u WHERE id = 9; UPDATE u SET email = 'e' || (id + 1) WHERE id < 9")
    copy.refresh(force_full=force_full)
    assert session.contents("TABLE mail") == session.contents("SELECT id, email FROM u")
    session.execute("UPDATE u SET email = 'e' || (23 - id) WHERE id IN (11, 12)")
    with raises("23505", "takes a value"):
        copy.refresh(force_full=force_full)
    session.execute("UPDATE u SET email = 'third' WHERE id = 12")
    copy.refresh(force_full=force_full)
    session.execute("UPDATE u SET email = 'e11' WHERE id = 12")
    copy.refresh(force_full=force_full)
    assert session.contents("TABLE mail") == session.contents("SELECT id, email FROM u")


@pytest.mark.parametrize("query", ["TABLE u", "SELECT id + 0 AS id, email, score FROM u"])
@pytest.mark.parametrize("change", ["UPDATE u SET score = score + 1", "UPDATE u SET score = score - 1"])
def test_values_that_shift_from_row_to_row_take_their_children_along(session, query, change):
    session.execute(USERS)
    copy = StreamTable(session, "copy", query)
    for column, kind in (("score", "int"), ("email", "text")):
        session.execute(
            f"""CREATE UNIQUE INDEX ON copy ({column});
            CREATE TABLE {column} (id int, ref {kind} REFERENCES copy ({column}) ON DELETE CASCADE ON UPDATE CASCADE);
            INSERT INTO {column} SELECT id, {column} FROM copy"""
        )
    session.execute(change)
    copy.follow()
    for column in ("score", "email"):
        assert session.contents(f"TABLE {column}") == session.contents(f"SELECT id, {column} FROM u")


def test_a_row_that_takes_a_deleted_rows_value_keeps_its_own_children(session):
    session.execute(USERS)
    copy = StreamTable(session, "copy", "TABLE u")
    session.execute("CREATE UNIQUE INDEX ON copy (email)")
    refer(session, "email", "text")
    session.execute("ALTER TABLE note ADD id int; UPDATE note SET id = substr(ref, 2)::int")
    session.execute("DELETE FROM u WHERE id = 2; UPDATE u SET email = 'e2' WHERE id = 1")
    copy.follow()
    assert session.contents("TABLE note") == session.contents("SELECT email, id FROM u")


def test_a_collision_that_stays_is_still_refused(session, copy):
    session.execute("ALTER TABLE copy ADD EXCLUDE USING hash (score WITH =)")
    for change, sqlstate in (("email = 'e2'", "23505"), ("email = 'e1', score = 2", "23P01")):
        session.execute(f"UPDATE u SET {change} WHERE id = 1")
        with raises(sqlstate):
            copy.refresh()
    session.execute("UPDATE u SET score = 1 WHERE id = 2")
    copy.follow()
    assert notes(session) == 20


def test_a_key_that_only_the_user_knows_of(session):
    session.execute(USERS + "; ALTER TABLE u DROP CONSTRAINT u_pkey")
    copy = StreamTable(session, "copy", "TABLE u")
    session.execute("CREATE UNIQUE INDEX ON copy (email)")
    refer(session, "email", "text")
    session.execute("UPDATE u SET id = -id, score = NULL; DELETE FROM u WHERE id = -1; INSERT INTO u VALUES (0, 'x')")
    copy.follow()
    assert notes(session) == 19


def test_a_referenced_key_stays_while_the_primary_key_changes(session):
    session.execute(USERS)
    copy = StreamTable(session, "copy", "TABLE u")
    session.execute("CREATE UNIQUE INDEX ON copy (email)")
    refer(session, "email", "text")
    session.execute("UPDATE u SET id = id + 100")
    copy.follow()
    assert notes(session) == 20


def test_a_key_that_is_written_another_way(session):
    session.execute("CREATE TABLE price (id numeric PRIMARY KEY); INSERT INTO price VALUES (1.0), (2.0)")
    copy = StreamTable(session, "copy", "TABLE price", key=["id"])
    refer(session, kind="numeric")
    session.execute("UPDATE price SET id = id * 1.00")
    copy.follow()
    assert notes(session) == 2


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE u ALTER id TYPE bigint",
        "ALTER TABLE u ALTER score TYPE text",
        "ALTER TABLE u ALTER score TYPE date USING current_date",
        "CREATE DOMAIN day AS date NOT NULL; ALTER TABLE u ALTER score TYPE day USING current_date",
        "ALTER TABLE u ALTER email TYPE varchar(3) USING substr(email, 2)",
        "CREATE DOMAIN flag AS boolean NOT NULL;"
        "SELECT trickle.alter_stream_table('copy', 'SELECT id, email, score, true::flag FROM u')",
        "SELECT trickle.alter_stream_table('copy', 'SELECT id, email || ''!'' AS email FROM u')",
        "SELECT trickle.repair_stream_table('copy')",
        "VACUUM FULL u",
    ],
)
def test_rebuilds_and_changes_of_type(session, copy, change):
    session.execute(change)
    copy.refresh()
    assert session.rows("SELECT * FROM trickle.verify_stream_table('copy')") == [(0, 0)]
    assert notes(session) == 20


def test_a_new_key_and_a_lost_index(session):
    session.execute(USERS)
    copy = StreamTable(session, "copy", "SELECT id + 0 AS id, email FROM u")
    session.execute("CREATE UNIQUE INDEX ON copy (id)")
    refer(session)
    session.execute("UPDATE u SET email = email || '!'")
    index = session.value("SELECT indexname FROM pg_indexes WHERE tablename = 'copy' AND indexdef LIKE '%row_hash%'")
    session.execute(f"DROP INDEX {index}")
    copy.follow("REINITIALIZE")
    session.execute("UPDATE u SET email = email || '?'")
    copy.alter(key=["email"])
    copy.check()
    assert notes(session) == 20


def test_a_change_of_type_that_would_empty_the_table_is_refused(session, copy):
    session.execute("ALTER TABLE copy ALTER score SET NOT NULL")
    with raises("0A000", "cannot be converted"):
        session.execute("ALTER TABLE u ALTER score TYPE date USING current_date")
    assert notes(session) == 20


def test_groups_are_updated_in_place(session):
    session.execute(USERS + "; ALTER TABLE u ALTER score SET NOT NULL")
    copy = StreamTable(session, "copy", "SELECT id, count(*), sum(score) FROM u GROUP BY id")
    session.execute("CREATE UNIQUE INDEX ON copy (sum)")
    refer(session)
    session.execute("UPDATE u SET score = 21 - score")
    copy.follow()
    assert notes(session) == 20


@pytest.mark.parametrize("query", ["TABLE u", "SELECT id, email, row_number() OVER (ORDER BY id) AS score FROM u"])
def test_a_new_row_does_not_inherit_from_one_whose_unique_values_it_takes(session, query):
    session.execute(USERS)
    copy = StreamTable(session, "copy", query)
    session.execute("CREATE UNIQUE INDEX ON copy (email); CREATE UNIQUE INDEX ON copy (score)")
    session.execute("CREATE UNIQUE INDEX ON copy (id)")
    refer(session)
    session.execute("DELETE FROM u WHERE id = 20; INSERT INTO u VALUES (99, 'e20', 20)")
    copy.follow()
    assert session.value("SELECT max(ref) FROM note") == 19


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE u SET id = -id; UPDATE u SET id = 1 - id",
        "UPDATE u SET email = 'e' || (3 - id) WHERE id < 3",
        "ALTER TABLE u ALTER id TYPE uuid USING md5(id::text)::uuid",
    ],
)
def test_a_referenced_value_keeps_its_rows_whichever_row_has_it(session, change):
    session.execute(USERS)
    copy = StreamTable(session, "copy", "TABLE u")
    session.execute("CREATE UNIQUE INDEX ON copy (email)")
    refer(session, "email", "text")
    session.execute(change)
    copy.refresh()
    copy.check()
    assert session.contents("TABLE note") == session.contents("SELECT email FROM u")
    session.execute("UPDATE u SET email = 'new' WHERE email = 'e7'")
    copy.follow()
    assert session.contents("TABLE note") == session.contents("SELECT email FROM u")


@pytest.mark.parametrize(
    "wide, narrow, outsider", [("bigint", "int", "5000000000"), ("varchar(20)", "varchar(1)", "1-old")]
)
def test_a_narrower_key_deletes_only_the_rows_that_it_cannot_have(session, wide, narrow, outsider):
    session.execute(f"CREATE TABLE u (id {wide} PRIMARY KEY); INSERT INTO u VALUES ('1'), ('2'), ('{outsider}')")
    copy = StreamTable(session, "copy", "TABLE u")
    refer(session, kind=wide)
    session.execute(f"DELETE FROM u WHERE id = '{outsider}'; ALTER TABLE u ALTER id TYPE {narrow}")
    copy.check()
    assert notes(session) == 2
