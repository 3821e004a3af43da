"""A library written in C can use include/trickle.h. The numbers here are the ABI, and may never change."""

import pytest

from support.checks import StreamTable, raises
from support.examples import compile_module

FORCE_FULL, SKIP_UPSTREAM = 1, 2
NO_DATA, DIFFERENTIAL, FULL = 0, 1, 2


@pytest.fixture(scope="module")
def library(shared_cluster):
    return compile_module(shared_cluster, "client")


@pytest.fixture
def refresh(session, library):
    session.execute(f"CREATE FUNCTION client_refresh(regclass, int) RETURNS text LANGUAGE c AS '{library}'")
    call = "SELECT client_refresh(%s, %s)"
    return lambda table, flags: tuple(map(int, session.value(call, (table, flags)).split()))


def test_version(session, library):
    session.execute(f"CREATE FUNCTION client_version_matches() RETURNS boolean LANGUAGE c AS '{library}'")
    assert session.value("SELECT client_version_matches()")


def test_refresh_with_each_flag(session, totals, refresh):
    follower = StreamTable(session, "follower", "TABLE totals")
    session.execute("INSERT INTO item VALUES (10, 0), (11, 7)")
    assert refresh("follower", SKIP_UPSTREAM)[1:] == (NO_DATA, 0, 0)
    assert refresh("follower", 0) == (*follower.history("refresh_id")[-1], DIFFERENTIAL, 2, 1)
    assert refresh("follower", FORCE_FULL)[1:] == (FULL, 0, 0)
    totals.check()


def test_failures_are_server_errors(totals, refresh):
    with raises("22023"):
        refresh("totals", 0x80000)
    with raises("42809"):
        refresh("item", 0)
