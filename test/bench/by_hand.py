"""The shop's queries, each maintained by one prepared MERGE: the practical floor for SQL.

It reads a typed table of the changed orders. Filling and emptying that table, and planning, are not timed.
"""

from support import Session

from .measure import timed
from .shop import QUERIES, Change

# The latest image of each changed order has `is_latest`. That of a deleted one has a weight of -1.
JOINED = "changes o JOIN customers c ON c.id = o.customer_id JOIN products p ON p.id = o.product_id"
MERGES = {
    "filter": """
        USING (SELECT *, weight > 0 AND status = 'open' AS stays FROM changes WHERE is_latest) d ON v.id = d.id
        WHEN MATCHED AND stays THEN UPDATE SET customer_id = d.customer_id, amount = d.amount
        WHEN MATCHED THEN DELETE
        WHEN NOT MATCHED AND stays THEN INSERT VALUES (d.id, d.customer_id, d.amount)""",
    "by_customer": """
        USING (SELECT customer_id, sum(weight) AS orders, sum(weight * amount) AS total FROM changes GROUP BY 1) d
        ON v.customer_id = d.customer_id
        WHEN MATCHED AND v.orders + d.orders = 0 THEN DELETE
        WHEN MATCHED THEN UPDATE SET orders = v.orders + d.orders, total = v.total + d.total
        WHEN NOT MATCHED THEN INSERT VALUES (d.customer_id, d.orders, d.total)""",
    "three_way_join": f"""
        USING (SELECT o.id, c.name AS customer, p.name AS product, o.amount, weight FROM {JOINED} WHERE is_latest) d
        ON v.id = d.id
        WHEN MATCHED AND weight < 0 THEN DELETE
        WHEN MATCHED THEN UPDATE SET customer = d.customer, product = d.product, amount = d.amount
        WHEN NOT MATCHED THEN INSERT VALUES (d.id, d.customer, d.product, d.amount)""",
    "join_by_region": f"""
        USING (SELECT c.region, sum(weight) AS orders, sum(weight * o.quantity * p.price) FROM {JOINED} GROUP BY 1) d
        ON v.region = d.region
        WHEN MATCHED AND v.orders + d.orders = 0 THEN DELETE
        WHEN MATCHED THEN UPDATE SET orders = v.orders + d.orders, sum = v.sum + d.sum
        WHEN NOT MATCHED THEN INSERT VALUES (d.region, d.orders, d.sum)""",
}
KEYS = {"filter": "id", "by_customer": "customer_id", "three_way_join": "id", "join_by_region": "region"}


def create(session: Session, name: str) -> None:
    session.execute(
        f"""
        CREATE TABLE {name} AS {QUERIES[name]};
        ALTER TABLE {name} ADD PRIMARY KEY ({KEYS[name]});
        CREATE TABLE changes (weight int, is_latest boolean, LIKE orders);
        PREPARE maintain AS MERGE INTO {name} v {MERGES[name]};
        """
    )


def time_change(session: Session, change: Change) -> float:
    """Makes the change, and times the MERGE that follows it."""
    session.execute(
        f"""
        TRUNCATE changes;
        INSERT INTO changes SELECT -1, true, * FROM orders WHERE {change.deleted};
        INSERT INTO changes SELECT -1, false, * FROM orders WHERE {change.updated};
        """
    )
    session.execute(change.sql)
    session.execute(
        f"""
        INSERT INTO changes SELECT 1, true, * FROM orders WHERE {change.updated};
        INSERT INTO changes SELECT 1, true, * FROM orders WHERE {change.inserted};
        ANALYZE changes;
        EXPLAIN EXECUTE maintain;
        """
    )
    return timed(session.execute, "EXECUTE maintain")
