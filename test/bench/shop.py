"""Orders, customers and products, the four queries over them, and a repeatable stream of changes."""

import random
from dataclasses import dataclass

from support import Session

from .measure import refresh_incrementally, timed

JOINED = "orders o JOIN customers c ON c.id = o.customer_id JOIN products p ON p.id = o.product_id"
QUERIES = {
    "filter": "SELECT id, customer_id, amount FROM orders WHERE status = 'open'",
    "by_customer": "SELECT customer_id, count(*) AS orders, sum(amount) AS total FROM orders GROUP BY customer_id",
    "three_way_join": f"SELECT o.id, c.name AS customer, p.name AS product, o.amount FROM {JOINED}",
    "join_by_region": f"SELECT c.region, count(*) AS orders, sum(o.quantity * p.price) FROM {JOINED} GROUP BY c.region",
}
STATUS = "CASE WHEN random() < 0.25 THEN 'open' ELSE 'shipped' END"


def among(ids: list[int]) -> str:
    return f"id = ANY ('{{{','.join(map(str, ids))}}}'::bigint[])"


@dataclass
class Change:
    """Conditions for the orders that it changes, and the statements that do it."""

    deleted: str
    updated: str
    inserted: str
    statements: list[str]

    @property
    def sql(self) -> str:
        return ";".join(self.statements)


class Shop:
    """At scale 1 it has 2 million orders, a quarter of them open, 100,000 customers and 10,000 products."""

    def __init__(self, session: Session, scale: float) -> None:
        self.session = session
        self.orders = round(2_000_000 * scale)
        self.customers = round(100_000 * scale)
        self.products = round(10_000 * scale)
        self.last_id = 0
        self.deleted: set[int] = set()
        self.random = random.Random(1)
        session.execute(
            f"""
            SELECT setseed(0);
            CREATE TABLE customers (id int PRIMARY KEY, name text NOT NULL, region text NOT NULL);
            CREATE TABLE products (id int PRIMARY KEY, name text NOT NULL, price numeric(10, 2) NOT NULL);
            CREATE TABLE orders (
                id bigint NOT NULL, customer_id int NOT NULL, product_id int NOT NULL, quantity int NOT NULL,
                amount numeric(12, 2) NOT NULL, status text NOT NULL, placed_at timestamptz NOT NULL
            );
            INSERT INTO customers SELECT i, 'customer ' || i, 'region ' || i % 20
            FROM generate_series(1, {self.customers}) i;
            INSERT INTO products SELECT i, 'product ' || i, 1 + random() * 99
            FROM generate_series(1, {self.products}) i;
            """
        )
        self.insert(self.orders)
        session.execute(
            """
            ALTER TABLE orders ADD PRIMARY KEY (id);
            CREATE INDEX ON orders (customer_id);
            CREATE INDEX ON orders (product_id);
            """
        )

    def settle(self) -> None:
        """Does now the upkeep that loading has caused, which would otherwise start in the middle of a measurement."""
        self.session.execute("VACUUM ANALYZE")
        self.session.execute("CHECKPOINT")

    def insertion(self, ids: range) -> str:
        return f"""
            INSERT INTO orders
            SELECT i, 1 + floor(random() * {self.customers}), 1 + floor(random() * {self.products}),
                   1 + floor(random() * 5), 1 + random() * 499, {STATUS}, now()
            FROM generate_series({ids.start}, {ids.stop - 1}) i
            """

    def insert(self, count: int) -> None:
        self.session.execute(self.insertion(range(self.last_id + 1, self.last_id + 1 + count)))
        self.last_id += count

    def pick(self, count: int) -> list[int]:
        """The ids of so many different orders, from anywhere in the table."""
        ids: set[int] = set()
        while len(ids) < count:
            if (candidate := self.random.randint(1, self.last_id)) not in self.deleted:
                ids.add(candidate)
        return sorted(ids)

    def plan_change(self, count: int) -> Change:
        """Of so many orders, half are inserted, two fifths updated in a way every query sees, and a tenth deleted."""
        deleted = self.pick(count // 10)
        self.deleted.update(deleted)
        updated = self.pick(count * 2 // 5)
        inserted = range(self.last_id + 1, self.last_id + 1 + count - len(deleted) - len(updated))
        self.last_id += len(inserted)
        change = Change(among(deleted), among(updated), f"id >= {inserted.start}", [])
        if deleted:
            change.statements.append(f"DELETE FROM orders WHERE {change.deleted}")
        if updated:
            change.statements.append(
                f"UPDATE orders SET quantity = quantity + 1, amount = amount + 10, status = {STATUS}"
                f" WHERE {change.updated}"
            )
        change.statements.append(self.insertion(inserted))
        return change

    def change(self, count: int) -> None:
        self.session.execute(self.plan_change(count).sql)

    def time_refresh(self, stream_table: str, changed_orders: int) -> float:
        self.change(changed_orders)
        return timed(refresh_incrementally, self.session, stream_table)
