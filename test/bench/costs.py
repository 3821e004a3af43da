"""Each query of test/costs at 200,000 rows, against a materialized view with the same indexes: a refresh after its
change, and again at a tenth of the size; creation; size on disk; and a refresh in AUTO after a tenth, and then all, of
its largest source has been put back."""

import statistics
from collections.abc import Iterator

from support import Cluster, Session
from support.costs import FILES, CostCase

from .measure import ABOUT_THE_SAME, Figure, check_contents, ratio, timed

SETTINGS = {"synchronous_commit": "off", "autovacuum": "off", "jit": "off", "max_parallel_workers_per_gather": "0"}
ROUNDS = 7
SIZES = """SELECT (SELECT sum(bytes) FROM trickle.arrangements WHERE relation <> stream_table)::float8,
                  pg_total_relation_size('kept'), pg_total_relation_size('plain')"""


def create(session: Session, case: CostCase) -> float:
    case.prepare(session)
    seconds = timed(session.create_stream_table, "kept", case.query, "manual", "AUTO")
    session.execute("VACUUM ANALYZE")
    return seconds


def create_view(session: Session, case: CostCase) -> float:
    indexes = session.rows("SELECT replace(indexdef, 'kept', 'plain') FROM pg_indexes WHERE tablename = 'kept'")
    statements = [f"CREATE MATERIALIZED VIEW plain AS {case.query}", *(index for (index,) in indexes)]
    return timed(session.execute, ";".join(statements))


def time_changes(session: Session, case: CostCase) -> float:
    times = []
    for round in range(1, ROUNDS + 1):
        session.execute(case.change(round))
        times.append(timed(session.refresh, "kept"))
    return statistics.median(times[1:])


def time_return(session: Session, share: float) -> float:
    """Of a share of the largest source's rows."""
    source = session.value("SELECT source::text FROM trickle.sources ORDER BY pg_relation_size(source) DESC LIMIT 1")
    session.execute(
        f"""CREATE TEMPORARY TABLE gone AS
            WITH rows AS (DELETE FROM {source} WHERE random() < {share} RETURNING *) TABLE rows"""
    )
    session.refresh("kept")
    session.execute("VACUUM")
    session.execute(f"INSERT INTO {source} TABLE gone; DROP TABLE gone; ANALYZE {source}")
    return timed(session.refresh, "kept")


def run(cluster: Cluster, scale: float) -> Iterator[Figure]:
    for path in FILES:
        name, rows = path.stem, round(200_000 * scale)
        with cluster.scratch_database() as database, database.connect() as session:
            create(session, case := CostCase.read(path, rows // 10))
            small = time_changes(session, case)
        with cluster.scratch_database() as database, database.connect() as session:
            creation, plain = create(session, case := CostCase.read(path, rows)), create_view(session, case)
            state, table, view = session.rows(SIZES)[0]
            refresh = time_changes(session, case)
            again = min(timed(session.execute, "REFRESH MATERIALIZED VIEW plain") for _ in range(2))
            yield ratio(f"{name}, faster by", again, refresh, at_least=20 if again > 0.05 else None)
            yield ratio(f"{name}, at ten times the rows", refresh, small, at_most=ABOUT_THE_SAME)
            yield ratio(f"{name}, creation", creation, plain, at_most=3)
            if path.parent.name == "windows":
                yield Figure(f"{name}, size", (state + table) / view, f"{view / 1e6:.1f} MB as a view", at_most=2.5)
            for share in (0.1, 1):
                yield ratio(f"{name}, {share:.0%} return", time_return(session, share), again, at_most=1.3)
            check_contents(session, "kept", case.query)
