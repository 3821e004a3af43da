"""The HTTP server: tokens, routes, limits and TLS."""

import json
import ssl
import subprocess

import pytest

from support.checks import ITEMS, StreamTable, raises, set_capture
from support.live import LiveQuery
from support.services import free_port
from support.sockets import Socket
from support.streams import Group, create_stream
from support.tls import Certificates
from support.waiting import WaitPoint, until
from support.web import Web, access_token

ROUTES = ["/metrics", "/api/overview", "/api/table?name=public.totals", "/live/q"]


@pytest.fixture
def shared_cluster(http_cluster):
    return http_cluster


def refusals(session, columns="action, target, details -> 'status'"):
    return session.rows(f"SELECT {columns} FROM trickle.audit_log WHERE outcome <> 'DONE' ORDER BY id")


def reconfigure(cluster, **settings):
    cluster.configure({f"trickle.http_{name}": value for name, value in settings.items()})
    cluster.database().connect().execute("SELECT pg_reload_conf()")


@pytest.mark.slow
def test_it_is_off_by_default_and_follows_its_settings(new_cluster):
    cluster, web = new_cluster(), Web(free_port())
    session = cluster.create_database().connect()
    running = "SELECT FROM pg_stat_activity WHERE backend_type = 'trickle http'"
    assert session.rows(running) == [] and session.value("SHOW trickle.http_address") == "127.0.0.1"
    reconfigure(cluster, port=web.port, address="nowhere")
    assert "not an IP address" in until(
        lambda: session.value("SELECT problem FROM trickle.health() WHERE component = 'http'")
    )
    reconfigure(cluster, address="127.0.0.1")
    assert web.wait_until_listening().get("/metrics", access_token(session)).status == 200
    session.execute(
        "SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE backend_type ~ 'trickle (http|worker)'"
    )
    assert web.wait_until_listening().get("/metrics", access_token(session)).status == 200
    reconfigure(cluster, port=0)
    until(lambda: not web.is_listening() and not session.rows(running))


def test_only_the_page_needs_no_token(web, session, totals):
    good = access_token(session)
    page = web.get("/")
    assert page.status == 200 and "default-src 'self'" in page.headers["Content-Security-Policy"]
    for token in [None, "nonsense", good[:-1] + "x", good + "0", "trk_1_x", "trk_99999999_x", f"trk_{2**40}_x"]:
        assert [web.get(route, token).status for route in ROUTES] == [401] * 4
    assert web.get(f"/metrics?access_token={good}").status == 401
    assert [web.get(route, good).status for route in [*ROUTES, "/other", "/api/action"]] == [
        200,
        200,
        200,
        404,
        404,
        405,
    ]
    assert {("GET", "/metrics", 401), ("GET", "/other", 404), ("GET", "/live/q", 404)} <= set(refusals(session))
    assert refusals(session, "actor, origin, client")[-1] == ("trickle_viewer", "HTTP", "127.0.0.1")


def test_a_token_is_stored_hashed_expires_and_can_be_revoked(web, session, cluster, database):
    kept, by_value, by_id = (access_token(session) for _ in range(3))
    stored = (
        "SELECT (SELECT string_agg(t::text, '') FROM trickle_store.access_token t) || (SELECT "
        "string_agg(a::text, '') FROM trickle.audit_log a)"
    )
    assert kept.split("_")[2] not in session.value(stored)
    session.execute("SELECT trickle.revoke_access_token(%s)", (by_value,))
    session.execute(
        "SELECT trickle.revoke_access_token(token_id) FROM trickle.access_tokens ORDER BY created_at DESC LIMIT 1"
    )
    statuses = [web.get("/metrics", token).status for token in (kept, by_value, by_id, access_token(session, ttl="0"))]
    assert statuses == [200, 401, 401, 401]
    with cluster.scratch_database() as another:
        assert web.get("/api/overview", access_token(another.connect())).json["database"] == another.name
    assert web.get("/api/overview", kept).json["database"] == database.name


def test_a_token_is_worth_no_more_than_its_maker_may_be(web, session, new_user):
    user = new_user()
    name = user.value("SELECT current_user")
    with raises("42501"):
        access_token(user)
    assert web.get("/metrics", access_token(user, name)).status == 403
    others = access_token(session)
    with raises("42501"):
        user.execute(
            "SELECT trickle.revoke_access_token(%s)",
            (session.value("SELECT max(target) FROM trickle.audit_log WHERE actor = 'postgres'"),),
        )
    session.execute(f"GRANT trickle_viewer TO {name}")
    token = access_token(user)
    assert web.get("/api/overview", token).json["role"] == "trickle_viewer"
    session.execute(f"REVOKE trickle_viewer FROM {name}")
    assert (web.get("/metrics", token).status, web.get("/metrics", others).status) == (401, 200)


def test_actions_run_as_the_role_and_are_recorded(web, session, totals):
    create_stream(session, "item")
    Group.create(session)
    viewer, operator, admin = (
        access_token(session, f"trickle_{admin_role}") for admin_role in ["viewer", "operator", "admin"]
    )
    assert web.act(viewer, "stream_table", "pause", target="public.totals").status == 403
    assert web.act(operator, "stream_table", "pause", target="public.totals").status == 200
    assert totals.shown("status") == "SUSPENDED"
    removals = [(operator, "g"), (admin, ""), (admin, "g")]
    assert [
        web.act(token, "group", "remove", target="g", stream="s", confirm=word).status for token, word in removals
    ] == [403, 400, 200]
    assert session.rows("TABLE trickle.groups") == []
    log = session.rows("SELECT actor, action, outcome FROM trickle.audit_log WHERE origin = 'HTTP' ORDER BY id")
    assert [(actor[8:], action, outcome) for actor, action, outcome in log] == [
        ("viewer", "POST", "REFUSED"),
        ("operator", "alter_stream_table", "DONE"),
        ("operator", "POST", "REFUSED"),
        ("admin", "POST", "REFUSED"),
        ("admin", "drop_group", "DONE"),
    ]


@pytest.mark.parametrize(
    "body, status",
    [
        (b"", 400),
        (b"[]", 400),
        (b"\xff\x00", 400),
        (b"[" * 16000, 400),
        (b'{"kind": "stream_table", "action": "drop"}', 400),
        (b'{"kind": "stream_table", "action": "pause", "target": "x); DROP TABLE item; --"}', 400),
        (b'{"kind": "sync", "action": "pause", "target": "none"}', 404),
        (b" " * 17000, 413),
    ],
    ids=range(8),
)
def test_a_bad_request_gets_a_reason(web, session, body, status):
    answer = web.answer(web.send("POST", "/api/action", access_token(session, "trickle_admin"), body))
    assert answer.status == status and answer.json["message"]
    assert until(lambda: refusals(session)) == [("POST", "/api/action", status)]


def test_metrics_pass_promtool_whatever_the_names(web, session, sync):
    name = '"a""b\\c\nd é"'
    StreamTable(session, name, "TABLE item", schedule="1h")
    Group.create(session, name='g"\\')
    LiveQuery(session, "TABLE item ORDER BY id LIMIT 3").follow()
    session.execute("DELETE FROM item WHERE id = 1")
    answer = web.get("/metrics", access_token(session))
    checked = subprocess.run(["promtool", "check", "metrics"], input=answer.text, text=True, capture_output=True)
    assert (checked.returncode, checked.stderr) == (0, "") and "version=0.0.4" in answer.headers["Content-Type"]
    samples = dict(line.rsplit(" ", 1) for line in answer.text.splitlines() if not line.startswith("#"))
    labels = f'database="{session.info.dbname}",stream_table={json.dumps("public." + name, ensure_ascii=False)}'
    assert float(samples[f"trickle_stream_table_lag_seconds{{{labels}}}"]) > 0
    assert samples[f'trickle_live_subscriptions{{database="{session.info.dbname}",live_query="q"}}'] == "1"
    assert sum(name.startswith("trickle_consumer_active") for name in samples) == 2


def test_slow_queries_and_slow_clients_stall_nobody_else(web, session, database, totals):
    session.execute("CREATE TABLE t (id int)")
    LiveQuery(session, "TABLE t ORDER BY id LIMIT 3")
    token = access_token(session, "postgres")
    stream = web.follow("q", token)
    assert stream.event().event == "INITIAL"
    with web.socket() as dawdler, WaitPoint(database, "refresh_locked") as stop:
        dawdler.sendall(b"GET /metrics HTTP/1.1\r\nX-Slow: ")
        body = json.dumps({"kind": "stream_table", "action": "refresh", "target": "public.totals"})
        refreshes = [web.send("POST", "/api/action", token, body) for _ in range(6)]
        until(stop.stopped)
        until(
            lambda: session.value(
                "SELECT count(*) FROM pg_stat_activity WHERE query = 'POST /api/action' AND state = 'active'"
            )
            == 2
        )
        assert web.follow("q", token).event().event == "INITIAL"
        session.execute("INSERT INTO t VALUES (1)")
        assert stream.event().event == "ADD" and web.get("/metrics", token).status == 200
    assert [web.answer(each).status for each in refreshes] == [200] * 6


@pytest.mark.slow
def test_a_locked_table_stalls_only_the_streams_that_read_it(web, session, database, totals):
    session.execute("CREATE TABLE t (id int)")
    LiveQuery(session, "TABLE t ORDER BY id LIMIT 3")
    LiveQuery(session, "TABLE item ORDER BY id LIMIT 3", name="blocked")
    token = access_token(session, "postgres")
    *blocked, free = [web.follow(name, token) for name in ["blocked"] * 30 + ["q"]]
    firsts = [stream.event() for stream in [*blocked, free]]
    assert {first.event for first in firsts} == {"INITIAL"}
    locker = database.connect()
    locker.execute("BEGIN; LOCK item; DELETE FROM item WHERE id = 1")
    blocked += [web.follow("blocked", token, Last_Event_ID=first.resume_token) for first in firsts[:10]]
    new = [web.follow("blocked", token) for _ in range(10)]
    for stream in blocked + new:
        assert stream.status == 200
        until(lambda: stream.message() == {"": "waiting"})
    assert web.follow("q", token).event().event == "INITIAL"
    session.execute("INSERT INTO t VALUES (1)")
    assert free.event().event == "ADD"
    report = web.get("/api/table?name=public.totals", token).json
    assert report["history"] and "is locked" in report["explain"][0]
    locker.execute("COMMIT")
    assert {stream.event().event for stream in blocked} == {"REMOVE"}
    assert {stream.event().event for stream in new} == {"INITIAL"} and refusals(session) == []


def test_an_action_waits_for_a_lock_longer_than_the_report_before_it_would(web, session, other, totals):
    token = access_token(session, "trickle_operator")
    assert web.get("/api/table?name=public.totals", token).status == 200
    with other.transaction():
        other.execute("SELECT trickle.refresh_stream_table('totals')")
        body = json.dumps({"kind": "stream_table", "action": "pause", "target": "public.totals"})
        pause = web.send("POST", "/api/action", token, body)
        until(
            lambda: session.rows(
                """SELECT FROM pg_locks JOIN pg_stat_activity USING (pid)
                WHERE query = 'POST /api/action' AND waitstart < now() - interval '0.2s'"""
            )
        )
    assert web.answer(pause).status == 200 and totals.shown("status") == "SUSPENDED"


@pytest.mark.parametrize(
    "change",
    [
        "ALTER ROLE {maker} NOLOGIN",
        "ALTER ROLE {maker} VALID UNTIL '2001-01-01'",
        "REVOKE {team} FROM {maker}",
    ],
)
def test_a_token_ends_with_its_makers_login(web, session, database, new_user, change):
    team, maker = (new_user().value("SELECT current_user") for _ in range(2))
    session.execute(f"ALTER ROLE {maker} LOGIN; GRANT {team} TO {maker}; GRANT trickle_viewer TO {team}")
    with database.connect(user=maker) as own:
        own.execute(f"SET ROLE {team}")
        assert web.get("/metrics", token := access_token(own)).status == 200
        session.execute(change.format(maker=maker, team=team))
        assert web.get("/metrics", token).status == 401
        if "REVOKE" not in change:
            with raises("28000", "login"):
                access_token(own)


def test_a_token_ends_with_its_makers_right_to_connect(web, session, database, new_user):
    user = new_user()
    session.execute(f"GRANT trickle_viewer TO {user.value('SELECT current_user')}")
    assert web.get("/metrics", token := access_token(user)).status == 200
    session.execute(f"REVOKE CONNECT ON DATABASE {database.name} FROM PUBLIC")
    assert web.get("/metrics", token).status == 401


@pytest.mark.slow
def test_a_request_that_never_ends_is_cut_off(web):
    with web.socket() as dawdler, pytest.raises(ConnectionError):
        dawdler.sendall(b"GET / HTTP/1.1\r\nX-Slow: ")
        until(lambda: dawdler.sendall(b"x"))


def test_headers_are_bounded(web):
    assert web.get("/", X_Large="x" * 40_000).status == 431 and web.get("/").status == 200


@pytest.mark.slow
def test_rates_and_connections_are_bounded(new_cluster):
    web = Web(free_port())
    limits = {"port": web.port, "requests_per_second": 1, "max_connections": 8}
    session = new_cluster({f"trickle.http_{k}": v for k, v in limits.items()}).create_database().connect()
    session.execute(ITEMS)
    LiveQuery(session, "TABLE item ORDER BY id LIMIT 3")
    greedy, modest = access_token(session, "postgres"), access_token(session, "postgres")
    web.wait_until_listening()
    streams = [web.follow("q", modest) for _ in range(5)]
    assert [stream.status for stream in streams] == [200] * 4 + [503]
    statuses = [web.get("/metrics", greedy).status for _ in range(20)]
    assert statuses[:10] == [200] * 10 and 429 in statuses and ("GET", "/metrics", 429) in refusals(session)
    assert {web.get("/metrics").status for _ in range(20)} == {401, 429}
    assert web.get("/metrics", access_token(session)).status == 200
    assert {web.get("/metrics", greedy + "x").status for _ in range(300)} == {401, 429}
    assert web.get("/metrics", modest).status == 200 and len(refusals(session)) < 250


@pytest.mark.slow
def test_only_a_good_token_opens_a_stream_under_a_lock_and_it_counts_as_good(new_cluster):
    web = Web(free_port())
    database = new_cluster({"trickle.http_port": web.port, "trickle.http_requests_per_second": 1}).create_database()
    session = database.connect()
    session.execute(ITEMS)
    LiveQuery(session, "TABLE item ORDER BY id LIMIT 3")
    unchecked, *tokens = [access_token(session, "postgres") for _ in range(21)]
    web.wait_until_listening()
    with session.transaction():
        session.execute("LOCK trickle_store.access_token")
        assert web.follow("q", unchecked + "x").status == 503
    with session.transaction():
        session.execute("LOCK item")
        streams = [web.follow("q", token) for token in tokens]
    assert {stream.event().event for stream in streams} == {"INITIAL"}


def test_tls(new_cluster):
    port = free_port()
    cluster = new_cluster({"trickle.http_port": port})
    certificates, session = Certificates(cluster.folder), cluster.create_database().connect()
    Web(port).wait_until_listening()
    reconfigure(cluster, certificate_file=certificates["server.crt"], key_file=certificates["client.key"])
    assert until(lambda: session.value("SELECT problem FROM trickle.health() WHERE component = 'http'"))
    reconfigure(cluster, key_file=certificates["server.key"])
    web = Web(port, ssl.create_default_context(cafile=certificates["ca.crt"])).wait_until_listening()
    session.execute(ITEMS)
    LiveQuery(session, "TABLE item ORDER BY id LIMIT 3")
    stream = web.follow("q", token := access_token(session, "postgres"))
    session.execute("DELETE FROM item WHERE id = 1")
    assert [stream.event().event for _ in range(3)] == ["INITIAL", "REMOVE", "ADD"]
    secure = Socket(web)
    secure.subscribe(1, token, "q")
    secure.message()
    session.execute("UPDATE item SET note = repeat('x', 200000)")
    secure.message()
    assert [len(row["note"]) for row in secure.rows[1][0]] == [200_000] * 3
    secure.close()
    with pytest.raises(ConnectionError):
        Web(port).get("/metrics", token)


@pytest.mark.parametrize("kind, action", [("group", "rewind"), ("group", "reseed"), ("slot", "drop")])
def test_a_rewind_and_a_slot_drop_take_an_admin_and_a_name(web, session, totals, kind, action):
    set_capture(session, "WAL")
    create_stream(session, "item")
    Group.create(session)
    slot = session.value("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()")
    operator, admin = (access_token(session, f"trickle_{admin_role}") for admin_role in ["operator", "admin"])
    assert web.get("/api/overview", operator).json["slot"]["name"] == slot
    name = slot if kind == "slot" else "g"
    assert [
        web.act(token, kind, action, target="g", stream="s", confirm=word).status
        for token, word in [(operator, name), (admin, ""), (admin, name)]
    ] == [403, 400, 200]
