"""A database with every kind of stream table, for the tests that move one, and what must hold once it has moved."""

import copy
from typing import Any

from .checks import StreamTable, raises, set_capture
from .database import Database, Row, Session
from .waiting import until

ROLES = "CREATE ROLE keeper LOGIN; CREATE ROLE tenant LOGIN ROLE keeper; CREATE ROLE visitor"

SOURCES = """
    CREATE SCHEMA shop;
    CREATE SCHEMA rented AUTHORIZATION tenant;
    GRANT USAGE ON SCHEMA shop TO tenant, visitor;
    ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO visitor;

    CREATE TYPE shop.tier AS ENUM ('low', 'high');
    CREATE TABLE customer (id int PRIMARY KEY, name text NOT NULL, boss int, tier shop.tier NOT NULL);
    CREATE TABLE sale (id int PRIMARY KEY, gone int, customer int NOT NULL, amount numeric, at timestamptz);
    ALTER TABLE sale DROP gone;
    CREATE TABLE visit (day int, customer int) PARTITION BY RANGE (day);
    CREATE TABLE visit_early PARTITION OF visit FOR VALUES FROM (0) TO (10);
    CREATE TABLE visit_late PARTITION OF visit DEFAULT;
    CREATE TABLE old ("Select" int, "a ""b"", 'c'" text);
    CREATE TABLE secret (id int PRIMARY KEY, holder text);
    ALTER TABLE secret ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON secret USING (holder = 'tenant');
    GRANT SELECT, TRIGGER ON secret TO tenant;

    CREATE FUNCTION shop.doubled(numeric) RETURNS numeric IMMUTABLE RETURN $1 * 2;
    CREATE VIEW large_sale AS SELECT * FROM sale WHERE amount > 2;
    -- It needs the primary key, so a restore has a stub in its place until then.
    CREATE VIEW spending AS
        SELECT c.id, c.name, sum(s.amount) AS spent FROM customer c JOIN sale s ON s.customer = c.id GROUP BY c.id;
    INSERT INTO customer VALUES (0, 'first', NULL, 'high')
"""

# Changes the result of every query that reads a table.
WRITE = """
    INSERT INTO customer SELECT max(id) + 1, 'c' || max(id), max(id), 'low' FROM customer;
    INSERT INTO sale SELECT max(id), max(id), max(id) + 2.5, '2020-01-01 20:00Z'::timestamptz + max(id) * interval '1h'
        FROM customer;
    UPDATE sale SET amount = amount + 1;
    INSERT INTO visit SELECT day, max(id) FROM customer, (VALUES (1), (20), (20)) d (day) GROUP BY day;
    INSERT INTO old SELECT max(id), 'x' FROM customer;
    INSERT INTO secret SELECT max(id) * 2 + n, holder FROM customer, (VALUES (0, 'tenant'), (1, 'other')) h (n, holder)
        GROUP BY n, holder
"""

SCHEDULED = {"schedule": "0s"}
TABLES: dict[str, tuple[str, dict[str, Any]]] = {
    "totals": ("SELECT customer, sum(amount) AS total FROM sale GROUP BY customer", SCHEDULED),
    "chained": ("SELECT customer, doubled(total) FROM totals", {"schedule": "downstream"}),
    "counted": ("SELECT customer, count(*) FROM totals GROUP BY customer", SCHEDULED),
    "diamond": ("SELECT * FROM chained JOIN counted USING (customer)", SCHEDULED),
    "by_hand": ("SELECT id, name, tier FROM customer", {"notify_channel": "Customers, =changed"}),
    "on_manual": ("SELECT tier, count(*) FROM by_hand GROUP BY tier", SCHEDULED),
    "keyless": ("SELECT * FROM visit", {}),
    "on_view": ("SELECT id, amount FROM large_sale", {"refresh_mode": "AUTO", "key": ["id"], **SCHEDULED}),
    "on_stub": ("SELECT * FROM spending", SCHEDULED),
    "by_key": ("SELECT c.id, c.name, count(v.day) FROM customer c LEFT JOIN visit v ON c.id = customer GROUP BY 1", {}),
    "sets": ("SELECT id FROM customer UNION SELECT day FROM visit EXCEPT VALUES (2) ORDER BY 1", {}),
    "constant": ("VALUES (1, 'one'), (2, NULL)", {}),
    "bosses": (
        "WITH RECURSIVE r AS (SELECT id, 0 AS depth FROM customer WHERE boss IS NULL "
        "UNION ALL SELECT c.id, depth + 1 FROM customer c JOIN r ON c.boss = r.id) TABLE r",
        {},
    ),
    '"Odd ""Name"" .x"': (
        'SELECT old.*, new.name AS "User" FROM old JOIN customer new ON new.id = old."Select"',
        {"key": ["Select", "a \"b\", 'c'"]},
    ),
    "ranked": ("SELECT id, tier, rank() OVER (PARTITION BY tier ORDER BY id DESC) FROM customer", {}),
    "daily": ("SELECT date_trunc('day', at) AS day, sum(amount) FROM sale GROUP BY 1", SCHEDULED),
    "in_full": ("SELECT max(id) FROM customer", {"refresh_mode": "FULL"}),
    "rented.mine": ("TABLE secret", SCHEDULED),
}

ADDITIONS = """
    CREATE INDEX by_total ON totals (total);
    GRANT SELECT (customer) ON totals TO tenant;
    ALTER TABLE totals ENABLE ROW LEVEL SECURITY;
    CREATE POLICY first_only ON totals USING (customer = 1);
    CREATE TABLE remark (customer int REFERENCES by_hand);
    INSERT INTO remark VALUES (1);
    SELECT trickle.create_stream_table('paused', 'SELECT count(*) FROM sale', '5min');
    SELECT trickle.alter_stream_table('paused', status => 'SUSPENDED')
"""

OPTIONS = """
    SELECT stream_table::regclass::text, schedule, refresh_mode, is_suspended, declared_key, pinned_settings,
        notify_channel
    FROM trickle_store.definition ORDER BY 1
"""


def instance_id(database: Database) -> str:
    with database.connect() as session:
        return str(session.value("SELECT instance_id FROM trickle.instance"))


def options_in(database: Database) -> list[Row]:
    with database.connect() as session:
        return session.rows(OPTIONS)


def connect(database: Database, role: str) -> Session:
    # The scheduler has other settings, so these results depend on their being pinned.
    return database.connect(user=role, options="-c search_path=shop -c TimeZone=Asia/Tokyo")


class Shop:
    """Its cluster needs ROLES. No superuser owns any of it."""

    def __init__(self, database: Database) -> None:
        with database.connect() as session:
            session.execute(f'ALTER DATABASE "{database.name}" OWNER TO keeper')
        self.database = database
        self.session = connect(database, "keeper")
        self.session.execute(SOURCES)
        self.write()
        tenant = connect(database, "tenant")
        self.tables = {
            name: StreamTable(tenant if name == "rented.mine" else self.session, name, query, **options)
            for name, (query, options) in TABLES.items()
        }
        # In one transaction they would raise their lock on a table that is being refreshed.
        for statement in ADDITIONS.split(";"):
            self.session.execute(statement)
        self.options = options_in(database)

    def moved_to(self, database: Database, tenant: str | None = "tenant") -> "Shop":
        """The same tables in a copy. `tenant` owns the tenant's there; None if that was left behind."""
        moved = copy.copy(self)
        moved.database, moved.session = database, connect(database, "keeper")
        moved.tables = {name: copy.copy(table) for name, table in self.tables.items()}
        for table in moved.tables.values():
            table.session = moved.session
        if tenant:
            moved.tables["rented.mine"].session = connect(database, tenant)
        else:
            del moved.tables["rented.mine"]
            moved.options = [row for row in self.options if row[0] != "rented.mine"]
        return moved

    def capture_from_wal(self) -> None:
        for source in ("customer", "sale", "visit", "old", "secret"):
            set_capture(self.session, "WAL", source)
        until(lambda: self.capture_methods() == {"WAL"})

    def capture_methods(self) -> set[str]:
        return {name for (name,) in self.session.rows("SELECT capture FROM trickle.sources")} - {"REFRESH"}

    def write(self) -> None:
        self.session.execute(WRITE)

    def catch_up(self) -> dict[str, str]:
        """Refreshes the manual tables, waits for the others, and returns the action that the former took."""
        actions = {}
        for name, table in self.tables.items():
            if "schedule" not in TABLES[name][1]:
                actions[name] = table.refresh().action
                table.check()
            else:
                table.catch_up()
        return actions

    def check_writes_are_refused(self) -> None:
        for table in self.tables.values():
            with raises("42809", "cannot change stream table"):
                table.session.execute(f"DELETE FROM {table.name}")

    def check_it_follows(self) -> None:
        """Whatever it takes to catch up with one write, the next is followed differentially."""
        self.write()
        self.catch_up()
        self.write()
        self.catch_up()
        for name, table in self.tables.items():
            expected = {"constant": "NO_DATA", "in_full": "FULL"}.get(name, "DIFFERENTIAL")
            assert table.shown("ARRAY[status, last_action]") == ["ACTIVE", expected], (name, table.history("*"))
        assert options_in(self.database) == self.options
        self.check_writes_are_refused()
