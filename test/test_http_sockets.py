"""Live queries on a WebSocket."""

import struct
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import websocket

from support.live import NEWEST, TICKETS, LiveQuery
from support.sockets import Socket, sees
from support.waiting import WaitPoint, until
from support.web import access_token

OPEN = "SELECT id FROM ticket WHERE state = 'open' ORDER BY id LIMIT 1000"
BADGE = "SELECT count(*) AS n FROM ticket WHERE state = 'open'"


@pytest.fixture
def shared_cluster(http_cluster):
    return http_cluster


@pytest.fixture
def token(session):
    session.execute(TICKETS)
    LiveQuery(session, NEWEST)
    return access_token(session, "postgres")


@pytest.fixture
def socket(web):
    made = Socket(web)
    yield made
    made.close()


def of_tenant(tenant):
    return {"name": "q", "parameters": [tenant]}


def subscriptions(session):
    return session.value("SELECT count(*) FROM trickle.live_subscriptions")


def test_many_queries_come_and_go_on_one_connection(session, socket, token):
    for number in range(30):
        socket.subscribe(number, token, of_tenant(number % 3))
    assert {socket.message()["id"] for _ in range(30)} == set(range(30))
    for number in range(3, 30):
        socket.send("unsubscribe", number)
    socket.subscribe(30, token, of_tenant(1))
    assert socket.message()["id"] == 30
    session.execute("UPDATE ticket SET title = 'é' WHERE id = 16")
    assert {socket.message()["id"] for _ in range(2)} == {1, 30}
    assert socket.rows[1][0] == socket.rows[30][0] and socket.rows[1][0][0]["title"] == "é"
    until(lambda: subscriptions(session) == 4, 10)


@pytest.mark.parametrize("transport", ["socket", "events"])
def test_a_client_that_leaves_frees_its_quota_and_its_result_and_can_resume(web, session, token, transport):
    if transport == "socket":
        client = Socket(web)
        client.subscribe(1, token, of_tenant(1))
        resume_token = client.message()["results"][0]["resume_token"]
    else:
        client = web.follow("q", token, [1])
        resume_token = client.event().resume_token
    client.close()
    until(lambda: session.rows("SELECT subscriptions, results FROM trickle.live_queries") == [(0, 0)], 15)
    session.execute("DELETE FROM ticket WHERE id = 16")
    again = Socket(web)
    again.subscribe(1, token, {"name": "q", "resume_token": resume_token})
    again.message()
    assert [row["id"] for row in again.rows[1][0]] == [13, 10, 7, 4]
    again.close()


def test_a_poll_tells_when_a_write_that_changed_nothing_is_shown(database, session, socket, token):
    socket.subscribe(1, token, of_tenant(1))
    socket.message()
    until(lambda: session.value("SELECT full_requeries FROM trickle.live_queries"))
    with WaitPoint(database, "live_snapshot") as stop:
        xid = int(session.value("UPDATE ticket SET title = 'x' WHERE id = 1 RETURNING pg_current_xact_id()::text"))
        until(stop.stopped)
        socket.send("poll", 1)
        assert not sees(socket.message()["snapshot"], xid)

    def is_shown():
        socket.send("poll", 1)
        message = socket.message()
        assert "results" not in message
        return sees(message["snapshot"], xid)

    until(is_shown)


@pytest.mark.parametrize("badge", [BADGE, f"{BADGE} AND (SELECT dawdle())"], ids=["quick", "slow"])
def test_a_list_and_its_badge_never_disagree(database, session, socket, token, badge):
    session.execute(
        "CREATE FUNCTION dawdle() RETURNS bool STABLE LANGUAGE plpgsql "
        "AS 'BEGIN PERFORM pg_sleep(0.1); RETURN true; END'"
    )
    LiveQuery(session, OPEN, name="list")
    LiveQuery(session, badge, key=[], name="badge")
    is_over = Event()

    def write():
        with database.connect() as writer:
            for key in range(100, 900):
                writer.execute("INSERT INTO ticket (id, tenant) VALUES (%s, 0)", (key,))
                if is_over.wait(0.01):
                    return

    socket.subscribe(1, token, "list", "badge")
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        try:
            sizes = []
            while len(set(sizes)) < (30 if badge == BADGE else 5):
                socket.message()
                rows, (count,) = socket.rows[1]
                assert len(rows) == count["n"]
                sizes.append(len(rows))
            assert sizes == sorted(sizes) and not writing.done()
        finally:
            is_over.set()
    while socket.rows[1][1] != [{"n": session.value(BADGE)}]:
        socket.message()
    assert len(socket.rows[1][0]) == session.value(BADGE)


def test_an_error_ends_only_its_subscription_and_says_whether_to_try_again(session, socket, token):
    LiveQuery(session, "SELECT 10 / rank AS share FROM ticket WHERE id = 1", key=[], name="share")
    socket.subscribe(1, token, of_tenant(1))
    socket.subscribe(2, token, "share")
    assert [socket.message().get("error") for _ in range(2)] == [None, None]

    def error():
        message = socket.message()
        return message["status"], *(message["error"].get(name) for name in ("sqlstate", "is_transient", "query"))

    session.execute("UPDATE ticket SET rank = 0 WHERE id = 1")
    assert error() == (400, "22012", True, 0)
    for queries, expected in [
        ([of_tenant(1), "missing"], (404, "42704", False, 1)),
        ([of_tenant("x")], (400, "22P02", False, 0)),
        ([{"name": "q", "resume_token": "x"}], (400, "TK060", False, 0)),
        ([], (400, "22023", False, 0)),
    ]:
        socket.subscribe(3, token, *queries)
        assert error() == expected
    for bad in ["", "a.b.c", token[:-1]]:
        socket.subscribe(3, bad, of_tenant(1))
        assert error()[0] == 401
    socket.subscribe(3, access_token(session, "postgres", live_query="q", parameters=[1]), of_tenant(1), "share")
    assert error() == (403, "42501", False, 1)
    session.execute("DELETE FROM ticket WHERE id = 16")
    assert socket.message()["id"] == 1
    until(lambda: subscriptions(session) == 1, 10)


def test_a_subscription_ends_with_its_token(session, socket, token):
    socket.subscribe(1, access_token(session, "postgres", "1s"), of_tenant(1))
    assert [socket.message().get("status") for _ in range(2)] == [None, 401]


@pytest.mark.parametrize(
    "text", ["", "[]", "1", '{"type": "poll"}', '{"type": "other", "id": 1}', "[" * 100_000, " " * 300_000], ids=len
)
def test_what_is_no_message_closes_the_socket(web, socket, text):
    socket.socket.send(text)
    while (frame := socket.socket.recv_frame()).opcode != websocket.ABNF.OPCODE_CLOSE:
        pass
    assert struct.unpack("!H", frame.data[:2])[0] == (1009 if len(text) > 262_144 else 1008)
    assert web.get("/").status == 200


def test_a_request_that_is_no_handshake_is_told_so(web):
    assert web.get("/live").status == 426


def test_the_server_can_be_reconfigured_while_sockets_are_open(web, session, socket, token):
    socket.subscribe(1, token, of_tenant(1))
    socket.message()
    try:
        session.execute("ALTER SYSTEM SET trickle.http_max_connections = 1999")
        session.execute("SELECT pg_reload_conf()")
        with pytest.raises((EOFError, OSError, websocket.WebSocketException)):
            socket.message()
    finally:
        session.execute("ALTER SYSTEM RESET trickle.http_max_connections")
        session.execute("SELECT pg_reload_conf()")


def test_rows_do_not_go_back_when_a_query_of_a_group_is_resumed(database, session, socket, token):
    LiveQuery(session, OPEN, name="list")
    LiveQuery(session, "SELECT now() > '2000-01-01' AS is_late", key=[], name="clock", repair_interval="1h")
    socket.subscribe(1, token, "list", "clock")
    socket.message()
    # If that came after the change, the two would be in step.
    until(lambda: session.value("SELECT full_requeries FROM trickle.live_queries WHERE name = 'clock'"))
    session.execute("DELETE FROM ticket WHERE id = 1")
    while len(socket.rows[1][0]) > 17:
        socket.message()
    with WaitPoint(database, "live_snapshot") as stop:
        session.execute("DELETE FROM ticket WHERE id = 2")
        until(stop.stopped)
        while len(socket.rows[1][0]) > 16:
            socket.send("poll", 1)
            socket.message()
        socket.subscribe(2, token, socket.queries[1][0])
        until(lambda: socket.message()["id"] == 2)
        assert len(socket.rows[2][0]) == 16
