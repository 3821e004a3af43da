"""Reconciling on a schedule."""

import pytest

from support.checks import raises
from support.streams import create_stream
from support.syncs import Sync
from support.waiting import WaitPoint, until


@pytest.fixture
def both(session, destination):
    session.execute("CREATE TABLE tag (id int PRIMARY KEY); INSERT INTO tag SELECT generate_series(1, 9)")
    create_stream(session, "item", "tag", name="both")
    sync = Sync(session, destination).create("both")
    sync.catch_up()
    sync.catch_up("TABLE tag", "tag")
    return sync


def test_drift_in_any_table_reaches_health_and_leaves_it_when_mended(session, destination, both):
    destination.session.execute("DELETE FROM item WHERE id = 1; UPDATE tag SET id = 0 WHERE id = 1")
    both.alter(reconcile_every="10ms")
    until(lambda: session.rows("SELECT FROM trickle.health() WHERE problem ~ 'last comparison: 3$'"))
    both.reconcile(repair=True)
    both.wait_for("last_difference_count = 0")


def test_sync_goes_on_while_it_is_compared_and_its_changes_are_no_drift(database, session, both):
    with WaitPoint(database, "sync_scanned") as stop:
        both.alter(reconcile_every="1d")
        until(stop.stopped)
        session.execute("DELETE FROM item WHERE id = 1; UPDATE item SET kind = 77; INSERT INTO item VALUES (0)")
        both.catch_up()
    both.wait_for("last_reconciled_at IS NOT NULL")
    assert both.shown("last_difference_count") == 0


def test_comparison_that_outlasts_the_resume_window_is_put_off(database, session, both):
    session.execute("SELECT trickle.alter_stream('both', options => %s)", ('{"resume_window": "0"}',))
    with WaitPoint(database, "sync_scanned") as stop:
        both.alter(reconcile_every="1d")
        until(stop.stopped)
        session.execute("DELETE FROM item WHERE id = 1")
        both.catch_up()
        until(
            lambda: session.value(
                "SELECT retained_after_position = head_position FROM trickle.streams WHERE stream::text ~ 'both'"
            )
        )
    until(lambda: session.rows("SELECT FROM trickle.health() WHERE problem ~ 'put off'"))
    assert both.shown("last_difference_count") is None


def test_period_has_to_be_a_time(both):
    with raises("22023"):
        both.alter(reconcile_every="nightly")


@pytest.mark.only_for("nats")
def test_log_cannot_be_reconciled(session, nats):
    with raises("0A000"):
        Sync(session, nats).create(reconcile_every="1d")
    with raises("0A000"):
        Sync(session, nats).create().alter(reconcile_every="1d")
