"""What is captured of a row for a stream: only what is selected, a value once, and as it looked when it was written."""

import pytest

from conftest import LOGICAL, logged_cluster
from support.checks import StreamTable, set_capture
from support.streams import Group, create_stream
from support.waiting import impatient, stopped_at, until

MEGABYTE = 1 << 20
FILES = f"""
    CREATE TABLE file (id int PRIMARY KEY, n int, doc text);
    ALTER TABLE file ALTER doc SET STORAGE EXTERNAL;
    INSERT INTO file SELECT n, 0, repeat('x', {MEGABYTE}) FROM generate_series(1, 3) n
"""


@pytest.fixture(scope="module")
def shared_cluster(results, worker_id):
    with logged_cluster(LOGICAL, results / f"captured_values.{worker_id}.log") as cluster:
        yield cluster


def shown(session, column):
    return session.value(f"SELECT {column} FROM trickle.sources")


@pytest.fixture
def narrow(session, method):
    session.execute(FILES)
    create_stream(session, "file")
    set_capture(session, method, "file")
    return Group.create(session, "SNAPSHOT", columns={"file": ["n"]})


def test_only_selected_columns_are_captured(session, narrow):
    assert shown(session, "captured_columns") == ["id", "n"]
    assert session.value("SELECT queued_bytes FROM trickle.subscriptions") < 1000
    narrow.take()
    session.execute("UPDATE file SET n = 1")
    assert [row.new for row in narrow.take()] == [{"id": n, "n": 1} for n in (1, 2, 3)]
    assert shown(session, "retained_bytes") < 1000


@pytest.mark.slow
def test_a_wider_group_gets_all_from_its_start_and_keeps_no_writer_waiting(database, session, narrow):
    session.execute("UPDATE file SET n = 1")
    with stopped_at(database, "snapshot_taken", "SELECT trickle.create_group('s', 'wide')"):
        impatient(database).execute("UPDATE file SET n = 2 WHERE id = 1")
    wide = Group(session, "wide")
    wide.lease()
    wide.follow("file")
    early = Group.create(session, "EARLIEST", "early").take()
    assert [row.column_states for row in early] == [{"doc": "NOT_PUBLISHED"}] * 3 + [{}]
    for name in ("wide", "early"):
        session.execute("SELECT trickle.drop_group('s', %s)", (name,))
    until(lambda: shown(session, "captured_columns") == ["id", "n"])


def test_a_new_key_is_captured_at_once(session, narrow):
    session.execute("ALTER TABLE file ADD code serial")
    until(lambda: shown(session, "captured_columns") == ["id", "n"])
    narrow.alter(on_schema_change="dynamic")
    session.execute("ALTER TABLE file DROP CONSTRAINT file_pkey, ADD PRIMARY KEY (code); DELETE FROM file WHERE id = 2")
    assert narrow.take()[-1].key == {"code": 2}


@pytest.mark.parametrize(
    "kind, change",
    [
        ("text", "n = 1"),
        ("text", "n = 1, doc = doc || ''"),
        ("citext", "n = 1"),
        ("ltree USING (repeat(left(doc, 200) || '.', 5100) || 'y')::ltree", "n = 1"),
        ("page USING ROW(doc)", "n = 1"),
    ],
)
def test_an_unchanged_value_is_captured_once(session, method, kind, change):
    session.execute("CREATE EXTENSION citext; CREATE EXTENSION ltree; CREATE TYPE page AS (words text)")
    session.execute(f"{FILES}; ALTER TABLE file ALTER doc TYPE {kind}")
    create_stream(session, "file")
    set_capture(session, method, "file")
    sizes = StreamTable(session, "sizes", "SELECT n, sum(length(doc::text)) FROM file GROUP BY n")
    group = Group.create(session, "SNAPSHOT")
    group.follow("file")
    session.execute(f"UPDATE file SET {change}")
    assert {tuple(row.changed_columns) for row in group.follow("file")} == {("n",)}
    assert 3 * MEGABYTE < shown(session, "retained_bytes") < 3.1 * MEGABYTE
    sizes.follow()


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, value, storage", [("text", "%s", "EXTERNAL"), ("text", "%s", "EXTENDED"), ("page", "ROW(%s)", "EXTERNAL")]
)
@pytest.mark.parametrize("change", ["UPDATE file SET n = 1", "UPDATE file SET doc = (TABLE next)", "DELETE FROM file"])
def test_a_writer_needs_at_most_three_times_the_row(database, session, kind, value, storage, change):
    size = 40 * MEGABYTE
    session.execute("CREATE TYPE page AS (words text)")
    for table, letter in (("file", "x"), ("next", "y")):
        session.execute(f"CREATE TABLE {table} (doc {kind}); ALTER TABLE {table} ALTER doc SET STORAGE {storage}")
        session.execute(f"INSERT INTO {table} VALUES ({value})" % f"repeat('{letter}', {size})")
    session.execute("ALTER TABLE file ADD n int")
    create_stream(session, "file")
    writer = database.connect()

    def kilobytes(name):
        status = open(f"/proc/{writer.info.backend_pid}/status").read()
        return int(status.split(name + ":")[1].split()[0])

    before = kilobytes("VmRSS") - kilobytes("RssShmem")
    writer.execute(change)
    assert (kilobytes("VmHWM") - kilobytes("RssShmem") - before) * 1024 < 2.5 * size


# The setup, a column's type and value, and what then changes how that value would be printed.
ENUM = "CREATE TYPE status AS ENUM ('new', 'paid')"
PAIR = "CREATE TYPE pair AS (a int, at tstzrange)"
NESTED = f"""
    {ENUM}; {PAIR}; CREATE EXTENSION ltree;
    CREATE TYPE nested AS (gone int2, s status, none int, words text, p pair[], path ltree, f float8);
    ALTER TYPE nested DROP ATTRIBUTE gone
"""
LARGE_ROW = '(paid,,%s,"{""(1,empty)""}",a.b,1.5)' % ("x" * 200_000)
AS_TEXT = "ALTER TABLE orders ALTER value TYPE text; "
LOOKS = {
    "renamed label": (ENUM, "status", "paid", "ALTER TYPE status RENAME VALUE 'paid' TO 'settled'"),
    "array of labels": (ENUM, "status[]", "{new,paid}", "ALTER TYPE status RENAME VALUE 'paid' TO 'settled'"),
    "replaced enum": (ENUM, "status", "paid", AS_TEXT + "DROP TYPE status"),
    "dropped table": (ENUM, "status", "paid", "DROP TABLE orders; DROP TYPE status"),
    "range": (
        ENUM + "; CREATE TYPE span AS RANGE (SUBTYPE = status)",
        "span",
        "[new,paid]",
        AS_TEXT + "DROP TYPE span",
    ),
    "domain": ("CREATE DOMAIN price AS numeric", "price", "1.50", AS_TEXT + "DROP DOMAIN price"),
    "renamed field": (PAIR, "pair", '(1,"[2020-01-01 00:00Z,)")', "ALTER TYPE pair RENAME ATTRIBUTE a TO b"),
    "dropped field": (PAIR, "pair", "(1,empty)", "ALTER TYPE pair DROP ATTRIBUTE a"),
    "extension": ("CREATE EXTENSION citext", "citext", "Paid", AS_TEXT + "DROP EXTENSION citext"),
    "large array": (
        ENUM,
        "status[]",
        "{" + "new,paid," * 30_000 + "NULL}",
        "ALTER TYPE status RENAME VALUE 'paid' TO 'settled'",
    ),
    "large array from zero": (
        NESTED,
        "nested[]",
        '[0:0]={"%s"}' % LARGE_ROW.replace('"', '\\"'),
        "ALTER TYPE status RENAME VALUE 'paid' TO 'settled'",
    ),
    "large row": (NESTED, "nested", LARGE_ROW, "ALTER TYPE nested RENAME ATTRIBUTE s TO t"),
    "large row dropped": (
        NESTED,
        "nested",
        LARGE_ROW,
        AS_TEXT + "DROP TYPE status, pair, nested; DROP EXTENSION ltree",
    ),
    "object": ("CREATE TABLE other ()", "regclass", "other", "ALTER TABLE other RENAME TO renamed"),
}


@pytest.mark.parametrize("name", LOOKS)
def test_an_event_never_changes(session, method, name):
    setup, kind, value, change = LOOKS[name]
    session.execute(f"{setup}; CREATE TABLE orders (id int PRIMARY KEY, value {kind}); SET TimeZone = 'Asia/Tokyo'")
    session.execute("INSERT INTO orders VALUES (0, %s)", (value,))
    create_stream(session, "orders")
    set_capture(session, method, "orders")
    group = Group.create(session, "SNAPSHOT", on_schema_change="dynamic")
    session.execute("INSERT INTO orders VALUES (1, %s)", (value,))
    session.execute("UPDATE orders SET id = 2 WHERE id = 1")
    before = group.read_all()
    session.execute("SET TimeZone = 'UTC'; SET search_path = pg_catalog")
    expected = session.value(f"SELECT to_jsonb(value{'::text' * ('zero' in name)}) FROM public.orders WHERE id = 0")
    assert [row.new["value"] for row in before if row.new] == [expected] * 3
    session.execute("RESET search_path; " + change)
    assert group.read_all()[: len(before)] == before
