"""Captured changes and cursors last exactly as long as the transactions that wrote them."""

import pytest

from support.checks import TOTALS, StreamTable
from support.waiting import Pending, WaitPoint


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_pending_changes_survive(new_cluster, end):
    cluster = new_cluster({"trickle.enabled": "off"})
    database = cluster.create_database()
    session = database.connect()
    totals = StreamTable.totals(session)
    scheduled = StreamTable(session, "scheduled", TOTALS, schedule="0s")
    session.execute("INSERT INTO item VALUES (10)")
    totals.follow()
    database.connect().execute("BEGIN; INSERT INTO item SELECT generate_series(100, 40000)")
    session.execute("BEGIN; INSERT INTO item VALUES (11); PREPARE TRANSACTION 'in doubt'")
    session.execute("UPDATE item SET amount = 7 WHERE id < 5")

    with WaitPoint(database, "refresh_finalized"):
        Pending(database.connect(), f"BEGIN; {totals.refresh_statement}").wait_until_blocked(session)
        # This commit puts the unfinished refresh's WAL on disk too.
        session.execute("DELETE FROM item WHERE id = 9")
        getattr(cluster, end)()
    cluster.start({"trickle.enabled": "on"})

    session = totals.session = scheduled.session = database.connect()
    totals.follow()
    scheduled.catch_up()
    session.execute("COMMIT PREPARED 'in doubt'")
    totals.follow()
    scheduled.catch_up()
    assert {action for (action,) in scheduled.history("action")[1:]} == {"DIFFERENTIAL"}
