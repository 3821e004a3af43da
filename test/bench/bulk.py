"""A statement that writes 100,000 rows, and its commit, with every column captured / without capture."""

from collections.abc import Iterator
from functools import partial

from support import Cluster, Session

from .measure import Figure, check_contents, interleave, ratio, timed

TABLE = "CREATE TABLE items (id bigint PRIMARY KEY, kind int NOT NULL, amount numeric(12, 2) NOT NULL, note text)"
QUERY = "SELECT kind, sum(id) AS ids, sum(amount) AS total, sum(length(note)) AS size FROM items GROUP BY kind"
TARGETS = {"INSERT": 1.4, "COPY": 1.4, "UPDATE": 1.4, "DELETE": None}


class Writer:
    def __init__(self, session: Session, rows: int, captured: bool) -> None:
        self.session = session
        self.captured = captured
        source = f"SELECT i, i % 100, i % 1000 / 4.0, 'note on item ' || i FROM generate_series(1, {rows}) i"
        self.statements = {
            "INSERT": f"INSERT INTO items {source}",
            "UPDATE": "UPDATE items SET amount = amount + 1",
            "DELETE": "DELETE FROM items",
        }
        with session.cursor().copy(f"COPY ({source}) TO STDOUT") as copy:
            self.text = b"".join(bytes(line) for line in copy)
        session.execute(TABLE)
        if captured:
            session.create_stream_table("totals", QUERY)

    def write(self, operation: str) -> None:
        if operation == "COPY":
            with self.session.cursor().copy("COPY items FROM STDIN") as copy:
                copy.write(self.text)
        else:
            self.session.execute(self.statements[operation])

    def catch_up(self) -> None:
        if self.captured:
            self.session.refresh("totals")
            check_contents(self.session, "totals", QUERY)

    def trial(self, operation: str) -> float:
        self.session.execute("TRUNCATE items")
        if operation in ("UPDATE", "DELETE"):
            self.write("INSERT")
        self.catch_up()
        # On both sides, or the check above would set the hint bits of only one.
        self.session.execute("VACUUM items")
        seconds = timed(self.write, operation)
        self.catch_up()
        return seconds


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    captured, plain = (
        Writer(cluster.create_database(extension=capture).connect(), round(100_000 * scale), capture)
        for capture in (True, False)
    )
    for operation, target in TARGETS.items():
        times = interleave(7, partial(captured.trial, operation), partial(plain.trial, operation))
        yield ratio(operation, *times, at_most=target)
