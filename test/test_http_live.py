"""Live queries as server-sent events."""

import socket
from pathlib import Path

import pytest
import websocket

from support.checks import raises
from support.live import NEWEST, TICKETS, LiveQuery
from support.services import LOOPBACK, free_port
from support.sockets import Socket
from support.waiting import until
from support.web import EventStream, Web, access_token

RETITLE = "UPDATE ticket SET title = title || '+' WHERE id = 16"


@pytest.fixture
def shared_cluster(http_cluster):
    return http_cluster


@pytest.fixture
def app(session, new_user):
    """The name of a role whose rows a policy narrows to a state."""
    session.execute(
        f"""{TICKETS}; GRANT SELECT ON ticket TO PUBLIC; ALTER TABLE ticket ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON ticket USING (coalesce(note, 'a') = current_setting('app.team'))"""
    )
    for name in ["q", "another"]:
        LiveQuery(session, NEWEST, name=name, scope_settings=["app.team"]).grant()
    return new_user().value("SELECT current_user")


def for_team(session, app, team="a", **scope):
    return access_token(session, app, settings={"app.team": team}, **scope)


@pytest.mark.slow
def test_events_arrive_and_resume(web, session, app):
    token = for_team(session, app)
    stream = web.follow("q", token, [1])
    assert stream.response.headers["Content-Type"] == "text/event-stream"
    initial = stream.event()
    assert (initial.event, initial.sequence, [row["id"] for row in initial.data]) == ("INITIAL", 1, [16, 13, 10, 7])
    session.execute("UPDATE ticket SET title = E'two\\n\\nlines: é' WHERE id = 16")
    update = stream.event()
    assert (update.event, update.key, update.row_index, update.data["title"]) == (
        "UPDATE",
        {"id": 16},
        0,
        "two\n\nlines: é",
    )
    stream.close()
    session.execute("DELETE FROM ticket WHERE id = 13")
    stream = web.follow("q", token, Last_Event_ID=update.resume_token)
    assert [(event.event, event.sequence, event.is_last) for event in (stream.event(), stream.event())] == [
        ("REMOVE", 3, False),
        ("ADD", 4, True),
    ]
    assert stream.message() == {"": "keep-alive"}


def test_a_scope_pins_the_query_the_parameters_and_the_settings(web, session, app):
    session.execute("UPDATE ticket SET note = 'b' WHERE id = 16; GRANT trickle_viewer TO " + app)
    pinned = for_team(session, app, "b", live_query="q", parameters=[1])
    assert [row["id"] for row in web.follow("q", pinned).event().data] == [16]
    assert [
        web.follow(*asked).status for asked in [("q", pinned, ["1"]), ("q", pinned, [2]), ("another", pinned, [1])]
    ] == [200, 403, 403]
    assert web.get("/metrics", pinned).status == 403
    for name, team, parameter in [("q", "a", 1), ("q", "b", 2), ("another", "b", 1)]:
        foreign = web.follow(name, for_team(session, app, team), [parameter]).event().resume_token
        assert web.get("/live/q", pinned, Last_Event_ID=foreign).json["sqlstate"] == "TK060"
    assert web.follow("q", access_token(session, app), [1]).event().data == []


def test_a_stream_that_opens_under_a_lock_is_told_of_any_other_fault(web, session, other):
    session.execute(
        f"""{TICKETS}; CREATE FUNCTION fails(int) RETURNS int STABLE LANGUAGE plpgsql
            AS $$ BEGIN RAISE 'no room' USING errcode = '53400'; END $$"""
    )
    LiveQuery(session, "SELECT id FROM ticket WHERE id > fails(id + $1) ORDER BY id LIMIT 3")
    token = access_token(session, "postgres")
    with other.transaction():
        other.execute("LOCK ticket")
        stream = web.follow("q", token, [1])
    assert (stream.status, stream.event().sqlstate) == (200, "53400")
    assert session.rows("SELECT action FROM trickle.audit_log WHERE origin = 'HTTP'") == [("GET",)]


def test_a_stream_that_opens_under_a_lock_is_still_held_to_its_scope(web, session, other, app):
    pinned = for_team(session, app, "b", live_query="q", parameters=[1])
    foreign = web.follow("q", for_team(session, app, "b"), [2]).event().resume_token
    with other.transaction():
        other.execute("LOCK trickle_store.live_key")
        stream = web.follow("q", pinned, Last_Event_ID=foreign)
        until(lambda: stream.message() == {"": "waiting"})
    assert stream.event().sqlstate == "TK060"


@pytest.mark.parametrize(
    "scope, sqlstate",
    [
        ({"query": "q"}, "22023"),
        ({"live_query": None}, "22023"),
        ({"live_query": "missing"}, "42704"),
        ({"parameters": [1]}, "22023"),
        ({"live_query": "q", "parameters": 1}, "22023"),
        ({"live_query": "q", "settings": {"role": "postgres"}}, "22023"),
    ],
)
def test_a_bad_scope_is_refused(session, app, scope, sqlstate):
    with raises(sqlstate):
        access_token(session, app, **scope)


def test_bad_parameters_are_refused(web, session, app):
    token = for_team(session, app)
    for arguments in ["", "?parameters=[", "?parameters=[%22x%22]", "?parameters=%ff"]:
        assert web.get(f"/live/q{arguments}", token).status == 400


@pytest.mark.parametrize(
    "change, sqlstate",
    [("SELECT trickle.revoke_access_token('{token}')", "28000"), ("REVOKE SELECT ON ticket FROM PUBLIC", "42501")],
)
def test_a_revoke_ends_an_open_stream(web, session, app, change, sqlstate):
    stream = web.follow("q", token := for_team(session, app), [1])
    stream.event()
    session.execute(f"{change.format(token=token)}; {RETITLE}")
    failure = stream.event()
    assert (failure.event, failure.sqlstate, stream.message()) == ("FAILED", sqlstate, {})


def test_a_stream_outlives_its_handler_and_follows_a_new_policy(web, session, app):
    stream = web.follow("q", for_team(session, app), [1])
    stream.event()
    session.execute(
        "SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE backend_type = 'trickle worker'"
    )
    session.execute(f"ALTER POLICY own ON ticket USING (id = 16); {RETITLE}")
    reset = stream.event()
    assert (reset.event, reset.data) == ("RESET", [{"id": 16, "rank": 16, "title": "t16+"}])


def is_established(own_port, other_port):
    """That end of a connection on loopback."""
    return f":{own_port:04X} 0100007F:{other_port:04X} 01 " in Path("/proc/net/tcp").read_text()


@pytest.mark.slow
def test_a_slow_client_is_cut_off_and_resumes(web, session, app):
    token = for_team(session, app)
    slow, quick = web.follow("q", token, [1]), web.follow("q", token, [1])
    slow.connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    last = slow.event()
    assert is_established(web.port, slow.connection.sock.getsockname()[1])
    session.execute("UPDATE ticket SET title = repeat('x', 200000) WHERE tenant = 1")
    assert [quick.event().event for _ in range(5)] == ["INITIAL"] + ["UPDATE"] * 4
    until(lambda: not is_established(web.port, slow.connection.sock.getsockname()[1]))
    resumed = web.follow("q", token, Last_Event_ID=last.resume_token)
    assert [resumed.event().sequence for _ in range(4)] == [2, 3, 4, 5]


@pytest.mark.slow
def test_cors_is_for_listed_origins_and_live_queries_only(new_cluster):
    web, friend = Web(free_port()), f"http://{LOOPBACK}:1"
    cluster = new_cluster(
        {"trickle.http_port": web.port, "trickle.http_cors_origins": f"https://app.example, {friend}"}
    )
    session = cluster.create_database().connect()
    session.execute(TICKETS)
    LiveQuery(session, NEWEST)
    token, header = access_token(session, "postgres"), "Access-Control-Allow-Origin"
    asked = web.wait_until_listening().answer(web.send("OPTIONS", "/live/q", None, Origin=friend))
    assert (asked.status, asked.headers[header]) == (204, friend) and "Last-Event-ID" in asked.headers[
        "Access-Control-Allow-Headers"
    ]
    for origin, allowed in [(friend, friend), (friend + "0", None)]:
        assert (
            EventStream(web.send("GET", "/live/q?parameters=[1]", token, Origin=origin)).response.headers[header]
            == allowed
        )
    assert web.get("/live/q", Origin=friend).headers[header] == friend
    assert web.get("/metrics", token, Origin=friend).headers[header] is None
    Socket(web, origin=friend).close()
    with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
        Socket(web, origin=friend + "0")
