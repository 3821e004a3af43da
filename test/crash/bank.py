"""A database of accounts with stream tables on it, and what must be true of it whatever has happened."""

from support.checks import StreamTable, capture_of, set_capture
from support.waiting import until

ACCOUNTS, BRANCHES, OPENING_BALANCE = 60, 6, 1000
SOURCES = ["account", "branch", "ledger"]

SCHEMA = f"""
    CREATE TABLE branch (id int PRIMARY KEY, region int);
    CREATE TABLE account (id int PRIMARY KEY, branch int, balance int, note text);
    CREATE TABLE ledger (account int, amount int, memo text);
    INSERT INTO branch SELECT n, n % 3 FROM generate_series(0, {BRANCHES - 1}) n;
    INSERT INTO account SELECT n, n % {BRANCHES}, {OPENING_BALANCE} FROM generate_series(0, {ACCOUNTS - 1}) n
"""
# Name, schedule, query. A sum never gets over a change that was lost or repeated, where a copy might.
TABLES = [
    ("located", "0s", "SELECT a.id, b.region, a.balance FROM account a JOIN branch b ON b.id = a.branch"),
    ("by_region", "50ms", "SELECT region, sum(balance) AS balance FROM located GROUP BY region"),
    ("by_branch", "manual", "SELECT branch, sum(balance) AS balance FROM account GROUP BY branch"),
    ("turnover", "100ms", "SELECT account, count(*), sum(amount), sum(length(memo)) AS memos FROM ledger GROUP BY 1"),
]
# Both are read fresh, the second through a chain.
FRESH = {
    "fresh_branches": "SELECT branch, sum(balance) AS balance FROM account GROUP BY branch",
    "fresh_regions": "SELECT region, sum(balance) AS balance FROM located GROUP BY region",
}
DISAGREEMENT = f"""
    (TABLE fresh_branches EXCEPT ALL {FRESH["fresh_branches"]}) UNION ALL
    (SELECT region, sum(balance) FROM fresh_branches JOIN branch ON id = branch GROUP BY 1
     EXCEPT ALL TABLE fresh_regions)"""
BALANCED = ["located", "by_region", "by_branch"]
# Changes every account, but not the total.
SHIFT = "UPDATE account SET balance = balance + 1 - id % 2 * 2"


class Bank:
    def __init__(self, cluster):
        self.cluster = cluster
        self.database = cluster.create_database()
        self.session = self.database.connect()
        # The server's small cap makes the buffers rotate; the owner's own keeps its tables from being cut off.
        owner = f"{self.database.name}_owner"
        self.session.execute(f"CREATE ROLE {owner} SUPERUSER; ALTER ROLE {owner} SET trickle.max_retention = '1GB'")
        self.session.execute(f"SET ROLE {owner}")
        self.session.execute(SCHEMA)
        self.tables = [StreamTable(self.session, name, query, schedule=schedule) for name, schedule, query in TABLES]
        for name, query in FRESH.items():
            self.tables.append(StreamTable(self.session, name, query, schedule="200ms", reads="FRESH"))

    def reconnect(self):
        self.database.close()
        self.session = self.database.connect()
        for table in self.tables:
            table.session = self.session

    def capture_by(self, method):
        for source in SOURCES:
            set_capture(self.session, method, source)
        self.wait_for_capture()

    def wait_for_capture(self):
        """Until each switch that was asked for is made, and there is a slot only if it has a use."""
        until(lambda: not self.session.rows("SELECT FROM trickle.sources WHERE capture <> requested_capture"))
        uses_wal = any(capture_of(self.session, source) == "WAL" for source in SOURCES)
        until(lambda: self.session.value("SELECT count(*) FROM pg_replication_slots") == uses_wal)

    def audit(self, session):
        """What holds at every moment."""
        assert session.rows(DISAGREEMENT) == []
        for name in [*BALANCED, *FRESH]:
            assert session.value(f"SELECT sum(balance) FROM {name}") == ACCOUNTS * OPENING_BALANCE, name
        # A rebuild or a FULL would cover up a lost change. The error of a manual refresh has gone to its caller.
        surprises = session.rows(
            """SELECT stream_table::text, action, reason, error FROM trickle.refresh_history
               WHERE error IS NOT NULL AND initiated_by <> 'MANUAL' OR reason <> 'first fill'"""
        )
        assert not surprises, surprises

    def check(self):
        """What holds while nobody writes. The scheduler's tables are left to it, which shows that it has come back."""
        for table in self.tables:
            if table.shown("schedule") == "manual":
                table.refresh()
            else:
                assert self.session.value("SELECT trickle.wait_until_fresh(%s, '30s')", (table.name,)), table.name
            table.check()
        self.audit(self.session)

    def decide_prepared(self, dice):
        for (name,) in self.session.rows("SELECT gid FROM pg_prepared_xacts ORDER BY gid"):
            self.session.execute(f"{dice.choice(['COMMIT', 'COMMIT', 'ROLLBACK'])} PREPARED '{name}'")

    def check_recovery(self, dice):
        self.reconnect()
        self.check()
        self.decide_prepared(dice)
        self.session.execute(f"{SHIFT}; INSERT INTO ledger VALUES (0, 1)")
        self.check()
        self.wait_for_capture()
