"""A refresh after 100 sales change, with 500,000 sales / with 50,000, for one query of each stage.
Groups, partitions and trees grow in number, not in size. Each query has the indexes that trickle.explain advises."""

import random
from collections.abc import Iterator

from support import Cluster, Session

from .measure import ABOUT_THE_SAME, Figure, advised_table, interleave, ratio, time_refresh_after

LARGE_SALE = "SELECT FROM sales s WHERE s.customer = c.id AND s.amount > 900000000"
QUERIES = {
    "fold": "SELECT customer, count(*), avg(amount), max(amount) FROM sales GROUP BY customer",
    "outer_join": """SELECT c.id, s.id AS sale, s.amount
                     FROM customers c LEFT JOIN sales s ON s.customer = c.id AND s.amount > 800000000""",
    "semi_join": f"SELECT id, name FROM customers c WHERE EXISTS ({LARGE_SALE})",
    "anti_join": f"SELECT id, name FROM customers c WHERE NOT EXISTS ({LARGE_SALE})",
    "correlated_aggregate": "SELECT id, (SELECT sum(amount) FROM sales s WHERE s.customer = c.id) FROM customers c",
    "threshold": "SELECT id, amount FROM sales WHERE amount > (SELECT 1.5 * avg(amount) FROM sales)",
    "sliding_window": "SELECT id, amount FROM sales WHERE sold_at > now() - interval '{quarter} seconds'",
    "top_k": "SELECT id, amount FROM sales ORDER BY amount DESC, id LIMIT 100",
    "top_per_group": """SELECT * FROM (SELECT id, customer,
                            row_number() OVER (PARTITION BY customer ORDER BY amount DESC, id) AS place FROM sales) s
                        WHERE place <= 2""",
    "window": "SELECT id, sum(amount) OVER (PARTITION BY customer ORDER BY id) FROM sales",
    "ordered_aggregate": "SELECT customer, array_agg(amount ORDER BY id) FROM sales GROUP BY customer",
    "set_operation": "SELECT id FROM customers EXCEPT SELECT customer FROM sales WHERE amount > 900000000",
    "recursion": """WITH RECURSIVE chain AS (
                        SELECT id, amount AS total FROM sales WHERE follows IS NULL AND id % 40 = 0
                        UNION ALL SELECT s.id, c.total + s.amount FROM chain c JOIN sales s ON s.follows = c.id
                    ) TABLE chain""",
}


class Sales:
    """One sale a second until now. Ten go to the average customer, and each run of ten forms a binary tree."""

    def __init__(self, session: Session, size: int) -> None:
        self.session = session
        self.size = size
        self.next_id = 0
        self.random = random.Random(1)
        session.execute(
            f"""
            SELECT setseed(0);
            CREATE TABLE customers (id int PRIMARY KEY, name text NOT NULL);
            CREATE TABLE sales (
                id int PRIMARY KEY, customer int NOT NULL, follows int, amount numeric NOT NULL,
                sold_at timestamptz NOT NULL
            );
            -- The server's own answers, against which the tables are checked, take hours without it.
            CREATE INDEX ON sales (customer);
            INSERT INTO customers SELECT i, 'customer ' || i FROM generate_series(0, {size // 10 - 1}) i;
            """
        )
        self.insert(size)
        session.execute("VACUUM ANALYZE")

    def insert(self, count: int) -> None:
        first, self.next_id = self.next_id, self.next_id + count
        self.session.execute(
            f"""
            INSERT INTO sales
            SELECT i, floor(random() * {self.size // 10}), i / 10 * 10 + (nullif(i % 10, 0) - 1) / 2,
                   floor(random() * 1e9), now() - ({self.next_id} - i) * interval '1 second'
            FROM generate_series({first}, {self.next_id - 1}) i
            """
        )

    def time_refresh(self) -> float:
        """Of the 100 changes, 50 are inserts, 40 updates and 10 deletes. A few of the last two find their row gone."""
        ids = self.random.sample(range(self.next_id), 50)
        self.insert(50)
        return time_refresh_after(
            self.session,
            f"""UPDATE sales SET amount = floor(random() * 1e9) WHERE id = ANY (ARRAY{ids[:40]});
                DELETE FROM sales WHERE id = ANY (ARRAY{ids[40:]})""",
        )


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    large, small = (Sales(cluster.create_database().connect(), round(size * scale)) for size in (500_000, 50_000))
    for name, query in QUERIES.items():
        with (
            advised_table(large.session, query.format(quarter=large.size // 4)),
            advised_table(small.session, query.format(quarter=small.size // 4)),
        ):
            times = interleave(15, large.time_refresh, small.time_refresh)
        yield ratio(name, *times, at_most=ABOUT_THE_SAME)
