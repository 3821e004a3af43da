"""The soak's tables, and what its writers and its DDL do to them. Keys come from fixed ranges, so sizes level off."""

from random import Random

import psycopg

from support import Session
from support.checks import set_capture

CUSTOMERS, PRODUCTS, ORDERS = 60, 30, 2000

BY_PRODUCT = "SELECT product, count(*), max(amount) FROM orders GROUP BY product"
SOURCES = f"""
    CREATE TABLE customer (id int PRIMARY KEY, region int NOT NULL, boss int, name text);
    CREATE TABLE product (id int PRIMARY KEY, category int NOT NULL, price int NOT NULL);
    CREATE TABLE orders (id int PRIMARY KEY, customer int, product int, amount int NOT NULL, note text)
        PARTITION BY RANGE (id);
    CREATE TABLE old_orders PARTITION OF orders FOR VALUES FROM (0) TO (100);
    CREATE TABLE new_orders PARTITION OF orders FOR VALUES FROM (100) TO (MAXVALUE);
    CREATE TABLE knows (id int PRIMARY KEY, who int NOT NULL, whom int NOT NULL);
    CREATE TABLE payment (id int PRIMARY KEY, account int NOT NULL, amount numeric NOT NULL);
    CREATE TABLE refund (id int PRIMARY KEY, amount int NOT NULL);
    INSERT INTO customer SELECT n, n % 5, nullif(n / 2, 0), 'c' || n FROM generate_series(1, {CUSTOMERS}) n;
    INSERT INTO product SELECT n, n % 4, n FROM generate_series(1, {PRODUCTS}) n;
    INSERT INTO orders SELECT n, n % {CUSTOMERS}, n % {PRODUCTS}, n % 90 FROM generate_series(1, {ORDERS}) n;
    CREATE VIEW large_orders AS SELECT id, customer, amount FROM orders WHERE amount > 50;
    SELECT trickle.create_property_graph('CREATE PROPERTY GRAPH social VERTEX TABLES (customer PROPERTIES (id, region))
        EDGE TABLES (knows SOURCE KEY (who) REFERENCES customer DESTINATION KEY (whom) REFERENCES customer
            NO PROPERTIES)');
    CREATE MATERIALIZED VIEW by_product AS {BY_PRODUCT};
    SELECT trickle.convert_materialized_view('by_product', '200ms');
    CREATE PUBLICATION catalogue FOR TABLE product;
    CREATE ROLE clerk; GRANT SELECT, TRIGGER ON refund TO clerk; GRANT CREATE ON SCHEMA public TO clerk;
    ALTER TABLE refund ENABLE ROW LEVEL SECURITY;
    CREATE POLICY small ON refund USING (amount < 1000);
    SET ROLE clerk;
    SELECT trickle.create_stream_table('small_refunds', 'SELECT id, amount FROM refund', '100ms');
    RESET ROLE
"""

# Each has its query, schedule and refresh mode.
STREAM_TABLES = {
    "by_customer": (
        "SELECT c.id, c.region, count(o.id) AS orders, sum(o.amount) AS spent "
        "FROM customer c LEFT JOIN orders o ON o.customer = c.id GROUP BY c.id",
        "0s",
        "DIFFERENTIAL",
    ),
    "by_region": ("SELECT region, sum(spent) AS spent FROM by_customer GROUP BY region", "downstream", "AUTO"),
    "shares": (
        "SELECT id, c.spent, r.spent AS of_all FROM by_customer c JOIN by_region r USING (region)",
        "1s",
        "AUTO",
    ),
    "priced": ("SELECT o.id, amount * price AS total FROM orders o JOIN product p ON p.id = product", "100ms", "AUTO"),
    "top": ("SELECT id, total FROM priced ORDER BY total DESC, id LIMIT 10", "0s", "DIFFERENTIAL"),
    "ranked": ("SELECT id, rank() OVER (PARTITION BY customer ORDER BY amount) FROM large_orders", "500ms", "AUTO"),
    "unsold": ("SELECT id FROM product EXCEPT SELECT product FROM by_product WHERE count > 60", "* * * * * *", "AUTO"),
    "depths": (
        "WITH RECURSIVE r AS (SELECT id, 0 AS depth FROM customer WHERE boss IS NULL "
        "UNION ALL SELECT c.id, depth + 1 FROM customer c JOIN r ON c.boss = r.id) TABLE r",
        "0s",
        "DIFFERENTIAL",
    ),
    "reach": (
        "SELECT * FROM GRAPH_TABLE (social MATCH (a)-[]->{1,2}(b) COLUMNS (a.id AS who, b.region))",
        "200ms",
        "AUTO",
    ),
    "regions": ("SELECT DISTINCT region FROM customer", "1s", "FULL"),
    "balances": ("SELECT account, sum(amount) AS balance FROM payment GROUP BY account", "1s", "IMMEDIATE"),
}
EXTERNAL = "SELECT region, product, sum(amount) AS sold FROM orders o JOIN customer c ON c.id = customer GROUP BY 1, 2"
# What each scheduled table must hold, as it was asked for.
TRUTHS = {
    **{name: query for name, (query, _, _) in STREAM_TABLES.items()},
    "by_product": BY_PRODUCT,
    "small_refunds": "SELECT id, amount FROM refund WHERE amount < 1000",
}
REDEFINED = ["top", "passing"]


def create(session: Session) -> None:
    session.execute(SOURCES)
    for name, (query, schedule, mode) in STREAM_TABLES.items():
        session.create_stream_table(name, query, schedule, mode)
    session.execute("SELECT trickle.create_stream_table('sold', %s, orchestration_mode => 'EXTERNAL')", (EXTERNAL,))
    set_capture(session, "WAL", "orders")


def change(dice: Random) -> str:
    order, customer, product = dice.randrange(ORDERS), dice.randint(1, CUSTOMERS), dice.randint(1, PRODUCTS)
    number, small = dice.randrange(100), dice.randrange(5)
    # Now and then one that is stored out of line.
    note = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 200) n)" if number == 0 else f"'n{number}'"
    upsert = "ON CONFLICT (id) DO UPDATE SET"
    weights = {
        f"INSERT INTO orders VALUES ({order}, {customer}, {product}, {number}, {note}) {upsert} amount = {number}": 30,
        f"UPDATE orders SET customer = nullif({customer}, 1), product = {product} WHERE id = {order}": 10,
        f"DELETE FROM orders WHERE id = {order}": 6,
        f"UPDATE orders SET amount = (amount + 7) % 100 WHERE id BETWEEN {order} AND {order + 300}": 0.3,
        f"INSERT INTO orders SELECT n, n % {CUSTOMERS}, n % {PRODUCTS}, n % 90 "
        f"FROM generate_series({order}, {min(order + 300, ORDERS)}) n ON CONFLICT DO NOTHING": 0.5,
        f"INSERT INTO customer VALUES ({customer}, {small}, nullif({dice.randrange(customer)}, 0), 'c{number}') "
        f"{upsert} region = excluded.region, boss = excluded.boss": 5,
        f"DELETE FROM customer WHERE id = {customer}": 0.5,
        f"UPDATE product SET price = {number} WHERE id = {product}": 1,
        f"INSERT INTO knows VALUES ({number}, {customer}, {product}) {upsert} who = {customer}, whom = {product}": 4,
        f"DELETE FROM knows WHERE id = {number}": 1,
        f"INSERT INTO payment VALUES ({number}, {small}, {order}.5) {upsert} account = {small}, amount = {order}": 3,
        f"INSERT INTO refund VALUES ({number}, {order}) {upsert} amount = {order}": 2,
    }
    return dice.choices(list(weights), list(weights.values()))[0]


def write(session: Session, dice: Random) -> None:
    session.execute(f"BEGIN; SET LOCAL synchronous_commit = {dice.choice(['on', 'off'])}")
    for _ in range(dice.randint(1, 4)):
        session.execute(f"SAVEPOINT a; {change(dice)}; {'ROLLBACK TO' if dice.random() < 0.1 else 'RELEASE'} a")
    end = "COMMIT" if dice.random() < 0.95 else "ROLLBACK"
    if dice.random() < 0.1:
        name = f"'{dice.getrandbits(64)}'"
        session.execute(f"PREPARE TRANSACTION {name}")
        end += f" PREPARED {name}"
    session.execute(end)


def alteration(session: Session, dice: Random) -> str:
    table = dice.choice(["customer", "product", "orders", "knows", "payment", "refund"])
    followed = dice.choice(list(STREAM_TABLES))
    is_attached = session.value("SELECT relispartition FROM pg_class WHERE relname = 'old_orders'")
    # A partition needs its parent's columns to come back.
    widened = table if is_attached else "customer"
    weights = {
        f"ALTER TABLE {widened} ADD IF NOT EXISTS extra int {dice.choice(['', '', 'DEFAULT 1'])}": 2,
        f"ALTER TABLE {widened} DROP IF EXISTS extra": 2,
        f"CREATE INDEX IF NOT EXISTS more_{table} ON {table} ((id % 7))": 1,
        f"DROP INDEX IF EXISTS more_{table}": 1,
        f"ALTER TABLE product ALTER price TYPE {dice.choice(['int', 'bigint'])} USING (price + 1) % 100": 1,
        "ALTER TABLE orders DETACH PARTITION old_orders": 1 if is_attached else 0,
        "ALTER TABLE orders ATTACH PARTITION old_orders FOR VALUES FROM (0) TO (100)": 0 if is_attached else 8,
        "CREATE OR REPLACE VIEW large_orders AS "
        f"SELECT id, customer, amount FROM orders WHERE amount > {dice.randint(40, 60)}": 1,
        f"TRUNCATE {dice.choice(['orders', 'old_orders', 'knows', 'payment'])}": 0.5,
        f"VACUUM FULL {dice.choice([table, followed])}": 0.5,
        f"SELECT trickle.set_capture('{dice.choice(['orders', 'customer', 'knows'])}', "
        f"'{dice.choice(['TRIGGER', 'WAL'])}')": 3,
        "SELECT trickle.create_stream_table('passing', 'SELECT note, count(*) FROM orders GROUP BY 1', '0s', "
        f"initialize => {dice.random() < 0.5}, if_not_exists => true)": 1,
        "DROP TABLE IF EXISTS passing": 1,
        "SELECT trickle.alter_stream_table('top', "
        f"'SELECT id, total FROM priced ORDER BY total DESC, id LIMIT {dice.randint(5, 20)}')": 1,
        f"SELECT trickle.repair_stream_table('{followed}')": 0.5,
        f"SET LOCAL trickle.change_buffer_durability = {dice.choice(['logged', 'unlogged'])}; "
        "SELECT trickle.repair_stream_table('small_refunds')": 1,
        "SELECT trickle.rebuild_sync(name) FROM trickle.syncs "
        f"WHERE name = '{dice.choice(['postgres', 'redis', 'nats', 'opensearch', 'webhook', 'kafka'])}'": 1,
    }
    return dice.choices(list(weights), list(weights.values()))[0]


def alter(session: Session, dice: Random) -> None:
    statement = alteration(session, dice)
    # The log is all that there is to read after a failure.
    session.execute("SET log_statement = 'all'")
    session.execute(statement)
    session.execute("RESET log_statement")


def verify(session: Session, dice: Random) -> None:
    name = dice.choice(list(TRUTHS))
    try:
        assert session.rows("SELECT * FROM trickle.verify_stream_table(%s)", (name,)) == [(0, 0)], name
    except psycopg.Error as error:
        # A crash has emptied its unlogged buffer, and it has yet to be rebuilt.
        if error.sqlstate != "TK001" or name != "small_refunds":
            raise


def read_fresh(session: Session, dice: Random) -> None:
    """In one statement with the query, which reads any other stream tables fresh too."""
    name = dice.choice([each for each in TRUTHS if each not in REDEFINED])
    query = session.value("SELECT trickle.graph_sql(%s)", (TRUTHS[name],))
    shown, asked = (f"SELECT ROW(q.*)::text FROM ({rows}) q" for rows in (f"TABLE {name}", query))
    with session.transaction():
        session.execute("SET LOCAL trickle.reads = fresh")
        difference = session.rows(f"({shown} EXCEPT ALL {asked}) UNION ALL ({asked} EXCEPT ALL {shown})")
    assert not difference, (name, difference[:3])
