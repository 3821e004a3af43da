"""A lookup in a FRESH table / in its stored rows. A whole read / the query.
Then 16 clients that each write and read their own total, on a FRESH table / with a hand-written trigger."""

import re
from collections.abc import Iterator
from functools import partial

from support import Cluster, Database, Session

from .measure import Figure, interleave, ratio, timed
from .tpcb import pgbench

SETTINGS = {"synchronous_commit": "off"}
ROWS = 2_000_000
PENDING = 100
TOP = """SELECT * FROM (SELECT client, id, amount, rank() OVER (PARTITION BY client ORDER BY amount DESC, id)
         FROM sale) s WHERE rank <= 3"""
# The query, and the column that it is looked up by.
TABLES = {
    "filter": ("SELECT id, amount FROM sale WHERE amount < 100", "id"),
    "join": ("SELECT s.id, region, amount FROM sale s JOIN client c ON c.id = client WHERE amount < 100", "id"),
    "fold": ("SELECT client, count(*), sum(amount) FROM sale GROUP BY 1", "client"),
    "top-k": (TOP, "client"),
}
BY_HAND = """
    CREATE TABLE totals (account int PRIMARY KEY, total bigint NOT NULL);
    CREATE FUNCTION add_up() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO totals VALUES (NEW.account, NEW.amount)
        ON CONFLICT (account) DO UPDATE SET total = totals.total + NEW.amount;
        RETURN NULL;
    END $$;
    CREATE TRIGGER add_up AFTER INSERT ON payment FOR EACH ROW EXECUTE FUNCTION add_up()"""
FRESH = """SELECT trickle.create_stream_table('totals', 'SELECT account, sum(amount) AS total FROM payment GROUP BY 1',
                                              '5ms', reads => 'FRESH')"""
WRITE_AND_READ = """BEGIN; INSERT INTO payment VALUES ({key}, 1);
                    SELECT total FROM totals WHERE account = {key}; COMMIT;"""


def time_script(cluster: Cluster, database: Database, script: str, *options: str) -> float:
    file = cluster.folder / "script.sql"
    file.write_text(script.replace("; ", ";\n"))
    report = pgbench(cluster, database, "--no-vacuum", "--protocol=prepared", f"--file={file}", *options)
    return 1 / float(re.findall(r"tps = ([\d.]+)", report)[0])


def change(session: Session, rows: int, count: int, transactions: int) -> None:
    for turn in range(transactions):
        numbers = f"generate_series(1, {count // transactions}) n"
        ids = f"SELECT 1 + (n * 7919::bigint + {turn} * 104729) % {rows} FROM {numbers}"
        session.execute(f"UPDATE sale SET amount = (amount + 37) % 1000 WHERE id IN ({ids})")


def lookups(cluster: Cluster, rows: int) -> Iterator[Figure]:
    database = cluster.create_database()
    session = database.connect()
    session.execute(
        f"""CREATE TABLE client AS SELECT n AS id, n % 50 AS region FROM generate_series(0, {rows // 100}) n;
            CREATE TABLE sale AS SELECT n AS id, n / 100 AS client, abs(hashint4(n)) % 1000 AS amount
            FROM generate_series(1, {rows}) n;
            ALTER TABLE client ADD PRIMARY KEY (id);
            ALTER TABLE sale ADD PRIMARY KEY (id), ALTER client SET NOT NULL, ALTER amount SET NOT NULL"""
    )
    session.execute("VACUUM ANALYZE")
    for name, (query, column) in TABLES.items():
        session.execute("SELECT trickle.create_stream_table('shown', %s, 'manual')", (query,))
        session.execute("CREATE INDEX ON shown (client)" if name == "top-k" else "")
        script = f"\\set key random(1, {rows // 100})\nSELECT * FROM shown WHERE {column} = :key;"

        def time_lookup(reads: str) -> float:
            session.execute("SELECT trickle.alter_stream_table('shown', reads => %s)", (reads,))
            return time_script(cluster, database, script, "--transactions=4000")

        for pending, target in ((0, 1.5), (PENDING, 10)):
            change(session, rows, pending, pending)
            times = interleave(3, partial(time_lookup, "FRESH"), partial(time_lookup, "STORED"))
            yield ratio(f"{name}, {rows:.0e}, {pending}", *times, at_most=target)
        session.execute("SELECT trickle.alter_stream_table('shown', reads => 'FRESH')")
        if rows <= ROWS:
            yield from whole_reads(session, name, query, rows)
        session.execute("DROP TABLE shown")
    cluster.drop_database(database)


def whole_reads(session: Session, name: str, query: str, rows: int) -> Iterator[Figure]:
    """The worst ratio, as the backlog grows to a tenth of the rows."""
    reads = [f"SELECT count(*), sum(hashtext(q::text)) FROM ({each}) q" for each in ("TABLE shown", query)]
    found = []
    for count in (rows // 1000, rows // 100, rows // 10):
        change(session, rows, count, 10)
        assert session.rows(reads[0]) == session.rows(reads[1])
        found.append(interleave(3, *(partial(timed, session.execute, read) for read in reads)))
    yield ratio(f"{name}, whole", *max(found, key=lambda times: times[0] / times[1]), at_most=1.3)


def writers(cluster: Cluster) -> Iterator[Figure]:
    databases = [cluster.create_database() for _ in range(2)]
    for database, setup in zip(databases, (FRESH, BY_HAND)):
        database.connect().execute(
            f"""CREATE TABLE payment (account int NOT NULL, amount int NOT NULL);
                INSERT INTO payment SELECT 100 + n % 1000, 1 FROM generate_series(1, 100000) n; {setup}"""
        )
    for commit in ("on", "off"):
        for database in databases:
            database.connect().execute(f"ALTER DATABASE {database.name} SET synchronous_commit = {commit}")
        for label, key, target in (("own keys", ":client_id", 0.8), ("a hot key", "0", 1)):
            script, options = WRITE_AND_READ.format(key=key), ("--client=16", "--jobs=2", "--time=3")
            fresh, by_hand = interleave(
                3, *(partial(time_script, cluster, each, script, *options) for each in databases)
            )
            rates = f"{1 / fresh:.0f} / {1 / by_hand:.0f} a second"
            yield Figure(
                f"{label}, commit {commit}", by_hand / fresh, rates, at_least=target if commit == "on" else None
            )
    for database in databases:
        cluster.drop_database(database)


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    yield from writers(cluster)
    for rows in (ROWS, 10 * ROWS):
        yield from lookups(cluster, round(rows * scale))
