"""Queries with PostGIS, which the server for 15 has, and with pgvector, which that for 18 has."""

import pytest

from support import churn
from support.checks import StreamTable

NEAREST = """SELECT t.id, q.id AS found FROM trade t,
             LATERAL (SELECT id FROM quote ORDER BY shape {} t.shape, id LIMIT 2) q""".format


def add_shapes(session, type, value):
    for table, rows in (("quote", 150), ("trade", 300)):
        churn.create(session, table, rows)
        session.execute(f"ALTER TABLE {table} ADD shape {type} GENERATED ALWAYS AS ({value}) STORED")


@pytest.mark.slow
@pytest.mark.needs_extension("postgis")
@pytest.mark.parametrize("type", ["geometry", "geography"])
def test_postgis_lookups_joins_and_aggregates(session, type):
    session.execute("CREATE EXTENSION postgis")
    add_shapes(session, type, f"ST_Point(place[0], place[1] - 50, 4326)::{type}")
    radius = 5 if type == "geometry" else 500_000
    queries = [
        NEAREST("<->"),
        f"SELECT t.id, count(q.id) FROM trade t LEFT JOIN quote q ON ST_DWithin(t.shape, q.shape, {radius}) GROUP BY 1",
        """SELECT part, ST_Extent(shape::geometry)::text, ST_NPoints(ST_Union(shape::geometry)),
                  ST_MakeLine(shape::geometry ORDER BY id) FROM quote GROUP BY part""",
    ]
    session.execute("CREATE INDEX ON quote USING gist (shape); CREATE INDEX ON trade USING gist (shape)")
    for number, query in enumerate(queries):
        assert not [line for (line,) in session.rows("SELECT trickle.explain(%s)", (query,)) if "warning" in line]
        churn.follow(StreamTable(session, f"spatial{number}", query), "quote", "trade", rounds=4)


@pytest.mark.slow
@pytest.mark.needs_extension("vector")
def test_pgvector_lookups_and_aggregates(session):
    session.execute("CREATE EXTENSION vector")
    add_shapes(session, "vector(3)", "ARRAY[round(place[0]), round(place[1]), 1]::vector")
    queries = [NEAREST("<->"), NEAREST("<=>"), "SELECT part, avg(shape), sum(shape) FROM quote GROUP BY part"]
    for number, query in enumerate(queries):
        churn.follow(StreamTable(session, f"similar{number}", query), "quote", "trade", rounds=4)
