"""A stream table is ACTIVE only while something keeps it fresh, and its lag is zero only if it is."""

from datetime import timedelta

import pytest

from conftest import LOGICAL
from support.checks import StreamTable, set_capture, triggers_off, triggers_on
from support.waiting import until


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings, reason",
    [
        ({"shared_preload_libraries": ""}, "not loaded"),
        ({"trickle.enabled": "off"}, "switched off"),
        ({"max_worker_processes": 0}, "max_worker_processes"),
        ({"max_worker_processes": 1, "max_logical_replication_workers": 0}, "max_worker_processes"),
    ],
)
def test_a_table_that_nothing_refreshes_is_not_active(new_cluster, settings, reason):
    session = new_cluster(settings).create_database().connect()
    totals = StreamTable.totals(session, schedule="1s")
    by_hand = StreamTable(session, "by_hand", "TABLE item")
    until(lambda: totals.shown("status") == "ERROR")
    assert reason in totals.shown("last_error")
    assert by_hand.shown("status") == "ACTIVE"


@pytest.mark.parametrize("ending", ["", f"; {triggers_on('item')}"])
def test_a_table_whose_capture_was_interrupted_is_neither_active_nor_fresh(session, totals, ending):
    sibling = StreamTable(session, "sibling", "TABLE item")
    session.execute(f"{triggers_off('item')}; DELETE FROM item WHERE id = 1" + ending)
    for mended in (sibling, totals):
        assert totals.shown("status") == "ERROR" and totals.shown("lag") > timedelta(0)
        assert session.value("SELECT severity FROM trickle.health() WHERE object = 'public.totals'") == "ERROR"
        mended.follow("REINITIALIZE")
    assert (totals.shown("status"), totals.shown("lag")) == ("ACTIVE", timedelta(0))


def test_a_rewrite_of_a_source_counts_as_lag(session, totals):
    session.execute("ALTER TABLE item ALTER note TYPE text USING 'rewritten'")
    assert totals.shown("lag") > timedelta(0)


def test_nor_is_a_table_that_is_built_on_one(session, totals):
    above = StreamTable(session, "above", "SELECT sum(total) FROM totals")
    session.execute(triggers_off("item"))
    assert above.shown("status") == "ERROR" and "built on" in above.shown("last_error")


@pytest.mark.slow
def test_a_table_whose_source_has_no_decoder_is_neither_active_nor_fresh(new_cluster):
    cluster = new_cluster(LOGICAL)
    database = cluster.create_database()
    totals = StreamTable.totals(database.connect())
    set_capture(totals.session, "WAL")
    # A clean shutdown would hand the source to triggers.
    cluster.stop("immediate")
    cluster.start({"max_worker_processes": 0})
    totals.session = database.connect()
    assert totals.shown("status") == "ERROR" and totals.shown("lag") > timedelta(0)
