"""A small change touches about as many blocks at ten times the rows."""

import pytest

from support.checks import StreamTable
from support.costs import FILES, CostCase

ROUNDS = 5


def blocks_of_refreshes(session, case):
    case.prepare(session)
    table = StreamTable(session, "kept", case.query, refresh_mode="AUTO")
    session.execute("VACUUM ANALYZE")
    blocks = []
    for round in range(1, ROUNDS + 1):
        session.execute(case.change(round))
        plan = session.value(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {table.refresh_statement}")[0]["Plan"]
        blocks.append(plan["Shared Hit Blocks"] + plan["Shared Read Blocks"])
        assert table.shown("last_action") == "DIFFERENTIAL"
    table.check()
    assert not [line for (line,) in session.rows("SELECT trickle.explain_stream_table('kept')") if "warning" in line]
    # The first round may have the circuit tuned anew, and the second then fills the caches.
    return sum(blocks[2:])


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_refresh_costs_what_its_change_does(cluster, path):
    blocks = []
    for rows in (12_000, 120_000):
        with cluster.scratch_database() as database, database.connect() as session:
            blocks.append(blocks_of_refreshes(session, CostCase.read(path, rows)))
    assert blocks[1] <= 1.6 * blocks[0]
