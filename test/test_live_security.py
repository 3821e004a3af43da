"""Live queries never show a subscriber rows that its own query would not."""

import pytest

from support.checks import raises
from support.live import NEWEST, TICKETS, LiveQuery
from support.waiting import Pending, WaitPoint, impatient, until

ALL = "SELECT id, tenant, title FROM ticket ORDER BY id LIMIT 50"
BY_SETTING = "tenant = nullif(current_setting('app.tenant', true), '')::int"
MEMBERS = "CREATE TABLE member (who text, tenant int, note text); GRANT SELECT ON member TO PUBLIC"


@pytest.fixture(autouse=True)
def tickets(session):
    session.execute(f"{TICKETS}; GRANT SELECT ON ticket TO PUBLIC")


def protect(session, condition):
    session.execute(f"ALTER TABLE ticket ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON ticket USING ({condition})")


def name_of(user):
    return user.value("SELECT current_user")


def tenants_of(subscription):
    return {row["tenant"] for row in subscription.rows}


@pytest.fixture
def as_tenant(database, new_user):
    """Sessions of one role, as behind a pool."""
    role = name_of(new_user())

    def connect(tenant):
        session = database.connect()
        session.execute(f"SET ROLE {role}; SET app.tenant = '{tenant}'")
        return session

    return connect


@pytest.fixture
def scoped(session):
    protect(session, BY_SETTING)
    return LiveQuery(session, ALL, scope_settings=["app.tenant"]).grant()


def test_subscribing_takes_a_grant_and_the_tables_privileges(session, new_user):
    user, query = new_user(), LiveQuery(session, NEWEST)
    with raises("42501", "live query"):
        query.subscribe(1, session=user)
    assert user.rows("TABLE trickle.live_queries") == []
    query.grant()
    session.execute("REVOKE SELECT ON ticket FROM PUBLIC; GRANT SELECT (id, rank, title, tenant) ON ticket TO PUBLIC")
    with raises("42501", "ticket"):
        query.subscribe(1, session=user)
    session.execute("GRANT SELECT (state) ON ticket TO PUBLIC")
    query.follow(1, session=user)
    with raises("42501", "must be owner"):
        user.execute("SELECT trickle.drop_live_query('q')")


def test_registering_takes_trigger_and_no_superuser(session, new_user):
    owner = new_user()
    with raises("42501", "TRIGGER"):
        LiveQuery(owner, NEWEST)
    session.execute("GRANT TRIGGER ON ticket TO PUBLIC")
    mine = LiveQuery(owner, NEWEST).grant().follow(1, session=new_user())
    assert mine.after("UPDATE ticket SET title = 'x' WHERE id = 16", session) == ["UPDATE"]


def test_scopes_never_share_and_a_write_reaches_only_its_own(scoped, as_tenant):
    one, same, two, none = (scoped.follow(session=as_tenant(tenant)) for tenant in (1, 1, 2, ""))
    assert [tenants_of(each) for each in (one, two, none)] == [{1}, {2}, set()]
    assert scoped.shown("ARRAY[subscriptions, results]") == [4, 3]
    before = scoped.requeries()
    assert one.after("INSERT INTO ticket VALUES (40, 1)") == ["ADD"] == same.kinds()
    assert scoped.requeries() - before == {"change": 1}
    assert one.after("UPDATE ticket SET tenant = 2 WHERE id = 40") == ["REMOVE"]
    assert (two.kinds(), none.kinds()) == (["ADD"], [])
    assert two.session.rows("SELECT settings FROM trickle.live_subscriptions") == [(["app.tenant=2"],)]


def test_a_setting_that_a_policy_reads_must_be_in_the_scope(session, as_tenant):
    protect(session, BY_SETTING)
    query = LiveQuery(session, ALL).grant()
    with raises("55000", "app.tenant"):
        query.subscribe(session=as_tenant(1))
    assert query.follow(session=as_tenant("")).rows == []


def test_a_function_sees_the_scope_and_nothing_else_of_the_session(session, as_tenant):
    session.execute(
        """CREATE FUNCTION may_see(int) RETURNS boolean STABLE LANGUAGE plpgsql AS $$ DECLARE who name; BEGIN
            EXECUTE 'SELECT session' || '_user' INTO who;
            RETURN $1::text IN (current_setting('app.tenant', true), current_setting('app.' || 'also', true))
                OR (SELECT rolsuper AND current_setting('role') = 'none' FROM pg_roles WHERE rolname = who);
        END $$"""
    )
    protect(session, "may_see(tenant)")
    query, user = LiveQuery(session, ALL, scope_settings=["app.tenant"]).grant(), as_tenant(1)
    user.execute("SET app.also = '2'")
    mine = query.subscribe(session=user)
    mine.kinds()
    user.execute("RESET app.also")
    assert mine.after("UPDATE ticket SET title = 'x' WHERE id < 3") == ["UPDATE"] and tenants_of(mine) == {1}


def test_a_foreign_token_is_an_error(scoped, as_tenant, new_user, cluster):
    mine = scoped.follow(session=as_tenant(1))
    stranger = new_user()
    stranger.execute("SET app.tenant = '1'")
    with cluster.scratch_database() as elsewhere:
        for mine.session in (as_tenant(2), stranger, scoped.session, elsewhere.connect()):
            with raises("TK060"):
                mine.kinds()
            with raises("TK060"):
                mine.session.execute("SELECT trickle.live_unsubscribe(%s)", (mine.token,))


def test_a_forged_token_is_an_error(session):
    mine = LiveQuery(session, NEWEST).follow(1)
    good = mine.token
    altered = [good[:i] + ("A" if good[i] != "A" else "B") + good[i + 1 :] for i in range(len(good))]
    for mine.token in [*altered, "", "A", good[:-1], good[:24], good + "A", good + "=", "é" * 9, "A" * 100_000]:
        with raises("TK060"):
            mine.kinds()


def test_the_key_can_be_rotated(session, new_user):
    query = LiveQuery(session, NEWEST)
    stale, active = query.follow(1), query.follow(1)
    with raises("42501"):
        new_user().execute("SELECT trickle.rotate_live_key()")
    for title in "ab":
        assert stale.peek() is not None
        assert active.after(f"SELECT trickle.rotate_live_key(); UPDATE ticket SET title = '{title}' WHERE id = 16") == [
            "UPDATE"
        ]
    with raises("TK060", "retired"):
        stale.kinds()
    session.execute("SELECT trickle.rotate_live_key(keep_previous => false)")
    with raises("TK060"):
        active.kinds()


@pytest.mark.parametrize(
    "privilege",
    ["EXECUTE ON FUNCTION trickle_live.q", "SELECT ON ticket", "USAGE ON SCHEMA public", "EXECUTE ON FUNCTION shout"],
)
def test_a_revoke_stops_replay_and_a_waiting_call(session, new_user, database, privilege):
    session.execute("CREATE FUNCTION shout(text) RETURNS text IMMUTABLE RETURN upper($1)")
    query = LiveQuery(session, "SELECT id, shout(title) FROM ticket ORDER BY id LIMIT 2").grant()
    user = new_user()
    behind, ahead = query.follow(session=user), query.follow(session=user)
    ahead.after("UPDATE ticket SET title = 'secret'")
    waiter = database.connect()
    waiter.execute(f"SET ROLE {name_of(user)}")
    waiting = Pending(waiter, f"SELECT event FROM trickle.live_events('{ahead.token}', '1 min')")
    until(lambda: session.value("SELECT wait_event = 'Extension' FROM pg_stat_activity WHERE pid = %s", (waiting.pid,)))
    session.execute(f"REVOKE {privilege} FROM PUBLIC")
    for call in (behind.kinds, waiting.finish):
        with raises("42501"):
            call()
    session.execute("UPDATE ticket SET title = 'more' WHERE id = 1")
    until(lambda: session.rows("SELECT FROM trickle.live_subscriptions WHERE status = 'ERROR'"))
    assert ahead.after(f"GRANT {privilege} TO PUBLIC") == ["UPDATE"]


@pytest.mark.parametrize(
    "change",
    [
        "ALTER POLICY own ON ticket USING (tenant = 1)",
        "CREATE POLICY narrow ON ticket AS RESTRICTIVE USING (tenant = 1)",
        "CREATE OR REPLACE FUNCTION allowed(int) RETURNS boolean STABLE LANGUAGE sql AS 'SELECT $1 = 1'",
        "REVOKE pg_monitor FROM {user}",
        "ALTER ROLE {user} NOINHERIT; REVOKE pg_monitor FROM {user}; GRANT pg_monitor TO {user}",
    ],
)
def test_after_a_policy_change_nothing_old_is_replayed(session, new_user, change):
    user = new_user()
    session.execute(f"GRANT pg_monitor TO {name_of(user)}")
    session.execute("CREATE FUNCTION allowed(int) RETURNS boolean STABLE LANGUAGE sql AS 'SELECT true'")
    protect(session, "allowed(tenant) AND (tenant = 1 OR pg_has_role('pg_monitor', 'USAGE'))")
    query = LiveQuery(session, ALL).grant()
    behind, ahead = query.follow(session=user), query.follow(session=user)
    ahead.after("UPDATE ticket SET title = 'secret'")
    assert behind.after(change.format(user=name_of(user))) == ["RESET"] == ahead.kinds()
    assert tenants_of(behind) == {1} and behind.after("DELETE FROM ticket WHERE id < 3") == ["REMOVE"]
    until(lambda: query.shown("results") == 1)


CHECKS = {
    "subquery": ("", "tenant IN (SELECT tenant FROM member WHERE who = current_user)"),
    "view": (
        "CREATE VIEW mine AS SELECT tenant FROM member WHERE who = current_user; GRANT SELECT ON mine TO PUBLIC",
        "tenant IN (TABLE mine)",
    ),
    "function": (
        """CREATE FUNCTION has(text, int) RETURNS boolean STABLE SECURITY DEFINER LANGUAGE plpgsql
        AS 'BEGIN RETURN EXISTS (SELECT FROM public.member WHERE who = $1 AND tenant = $2); END'""",
        "has(current_user, tenant)",
    ),
    "inlined": (
        "CREATE FUNCTION mine() RETURNS SETOF int STABLE LANGUAGE sql AS 'SELECT tenant FROM member "
        "WHERE who = current_user'",
        "tenant IN (SELECT * FROM mine())",
    ),
}


@pytest.mark.parametrize("way", CHECKS)
@pytest.mark.parametrize("comes_later", [False, True])
def test_a_table_that_a_policy_reads_is_a_dependency(session, new_user, way, comes_later):
    user = new_user()
    session.execute(f"{MEMBERS}; INSERT INTO member VALUES ('{name_of(user)}', 1); {CHECKS[way][0]}")
    query = LiveQuery(session, ALL).grant() if comes_later else None
    protect(session, CHECKS[way][1])
    query = query or LiveQuery(session, ALL).grant()
    behind, ahead = query.follow(session=user), query.follow(session=user)
    until(lambda: query.shown("tables::text") == "{ticket,member}")
    assert ahead.after(f"INSERT INTO member VALUES ('{name_of(user)}', 2)") == ["ADD"] * 6
    assert ahead.after("DELETE FROM member WHERE tenant = 2") == ["REMOVE"] * 6
    # It never got the rows of tenant 2, and may not have them now.
    assert behind.kinds() == ["RESET"] and tenants_of(behind) == {1}
    assert query.shown("polled_for") is None


@pytest.mark.parametrize("volatility, events", [("STABLE", ["ADD"] * 6), ("VOLATILE", ["RESET"])])
def test_a_policys_function_may_see_past_the_workers_snapshot(database, session, new_user, volatility, events):
    user, (function, condition) = new_user(), CHECKS["function"]
    session.execute(f"{MEMBERS}; INSERT INTO member VALUES ('{name_of(user)}', 1)")
    session.execute(f"{function}; ALTER FUNCTION has {volatility}")
    protect(session, condition)
    query = LiveQuery(session, ALL).grant()
    mine = query.follow(session=user)
    until(lambda: query.shown("tables::text") == "{ticket,member}")
    mine.after("UPDATE ticket SET title = 'settled'")
    with WaitPoint(database, "live_snapshot") as stop:
        until(stop.stopped)
        # It brings on a requery, and changes no row of the result.
        session.execute("UPDATE ticket SET title = 'unseen' WHERE tenant = 0")
        stop.let_one_pass()
        session.execute(f"INSERT INTO member VALUES ('{name_of(user)}', 2)")
    assert mine.kinds("10s") == events and tenants_of(mine) == {1, 2}
    mine.check()


def test_a_policys_table_that_cannot_be_captured_is_polled(session, new_user):
    owner = new_user()
    session.execute(f"{MEMBERS}; GRANT TRIGGER ON ticket TO PUBLIC")
    protect(session, CHECKS["subquery"][1])
    query = LiveQuery(owner, ALL, repair_interval="100ms")
    mine = query.follow()
    assert mine.after(f"INSERT INTO member VALUES ('{name_of(owner)}', 1)", session) == ["ADD"] * 6
    assert "lacks TRIGGER" in query.shown("polled_for")


def test_the_setting_role_is_the_subscribers_own(session, database, new_user):
    role, query = new_user().value("SELECT current_user"), LiveQuery(session, ALL).grant()
    protect(session, "(tenant = 1) = (current_setting('role') = 'none')")
    subscriptions = []
    for way in ("ROLE", "SESSION AUTHORIZATION"):
        user = database.connect()
        user.execute(f"SET {way} {role}")
        subscriptions.append(query.follow(session=user))
    assert subscriptions[0].rows != subscriptions[1].rows
    for number, subscription in enumerate(subscriptions):
        assert subscription.after(f"UPDATE ticket SET title = 'new {number}'", session)


def test_a_function_may_use_session_user_only_if_that_is_the_subscriber(database, session, new_user):
    user, query = new_user(), LiveQuery(session, ALL).grant()
    session.execute("CREATE FUNCTION who() RETURNS text STABLE LANGUAGE plpgsql AS 'BEGIN RETURN session_user; END'")
    protect(session, "title = who()")
    mine, name = query.subscribe(session=user), user.value("SELECT current_user")
    mine.kinds()
    assert mine.after(f"UPDATE ticket SET title = '{name}' WHERE id = 1", session) == ["ADD"]
    other = database.connect()
    other.execute(f"SET ROLE {name}")
    with raises("0A000", "session_user"):
        query.subscribe(session=other)
    session.execute(
        """CREATE OR REPLACE FUNCTION who() RETURNS text STABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN inet_client_addr(); END'"""
    )
    with raises("0A000", "inet_client_addr"):
        query.subscribe(session=user)


def test_session_user_and_writes_are_refused(session, new_user):
    user, query = new_user(), LiveQuery(session, ALL).grant()
    protect(session, "title = session_user")
    with raises("0A000", "session_user"):
        query.subscribe(session=user)
    for setting in ("session_authorization", "application_name"):
        session.execute(f"ALTER POLICY own ON ticket USING (title = current_setting('{setting}'))")
        with raises("0A000", setting):
            query.subscribe(session=user)
    session.execute(
        f"""{MEMBERS}; GRANT INSERT ON member TO PUBLIC;
        CREATE FUNCTION log() RETURNS boolean LANGUAGE sql AS 'INSERT INTO member DEFAULT VALUES RETURNING true';
        ALTER POLICY own ON ticket USING (log())"""
    )
    with raises("25006"):
        query.subscribe(session=user)


def test_the_owner_cannot_turn_it_into_something_else(session):
    mine = LiveQuery(session, ALL).follow()
    session.execute(
        """CREATE OR REPLACE FUNCTION trickle_live.q() RETURNS TABLE (id int, tenant int, title text)
        BEGIN ATOMIC SELECT '{}'::jsonb; DELETE FROM ticket RETURNING id, tenant, title; END"""
    )
    with raises("42P17"):
        mine.kinds()
    assert "not the definition" in until(lambda: mine.query.shown("last_error"))
    assert session.value("SELECT count(*) FROM ticket") == 18


def test_a_quota_bounds_the_number_also_across_open_transactions(session, as_tenant):
    query, first, second = LiveQuery(session, NEWEST).grant(), as_tenant(1), as_tenant(1)
    session.execute(f"ALTER ROLE {name_of(first)} SET trickle.max_live_subscriptions = 2")
    with raises("42501"):
        first.execute("SET trickle.max_live_subscriptions = 9")
    kept = query.subscribe(1, session=second)
    with first.transaction():
        query.subscribe(1, session=first)
        with raises("TK061", "more than 2"):
            query.subscribe(2, session=second)
    query.follow(1)
    second.execute("SELECT trickle.live_unsubscribe(%s)", (kept.token,))
    query.follow(2, session=second)


def test_a_quota_bounds_the_size(session, new_user):
    user, query = new_user(), LiveQuery(session, NEWEST).grant()
    session.execute(f"ALTER ROLE {name_of(user)} SET trickle.max_live_result = '2kB'")
    small, large = query.follow(1, session=user), query.follow(1)
    for letter in "abcdef":
        small.after(f"UPDATE ticket SET title = repeat('{letter}', 600) WHERE id = 16")
    assert 0 < user.value("SELECT replay_bytes FROM trickle.live_subscriptions") <= 2048
    large.after("UPDATE ticket SET title = repeat('x', 3000) WHERE id IN (16, 17)")
    for call in (small.kinds, lambda: query.subscribe(2, session=user)):
        with raises("TK061", "2 kB"):
            call()
    assert small.after("UPDATE ticket SET title = '' WHERE id = 16") == ["UPDATE"]


def test_the_results_of_a_dropped_role_go(session, database):
    query, role = LiveQuery(session, NEWEST).grant(), f"gone_{database.name}"
    session.execute(f"CREATE ROLE {role}; SET ROLE {role}")
    query.follow(1)
    session.execute("RESET ROLE")
    until(query.requeries)
    session.execute(f"DROP ROLE {role}")
    until(lambda: query.shown("results") == 0)


def test_a_drop_waits_for_a_subscriber_and_takes_its_result_along(session, database, other):
    LiveQuery(session, NEWEST)
    with WaitPoint(database, "live_subscribed") as stop:
        subscribing = Pending(other, "SELECT trickle.live_subscribe('q', '[1]')").wait_until_blocked(stop.holder)
        dropping = Pending(session, "SELECT trickle.drop_live_query('q')").wait_until_blocked(stop.holder)
    assert subscribing.finish() and dropping.finish() == ""
    assert session.rows("TABLE trickle_store.live_result") == []


@pytest.mark.parametrize(
    "body", ["RETURN {}", "LANGUAGE sql AS $$SELECT {}$$", "LANGUAGE plpgsql AS $$BEGIN RETURN {}; END$$"]
)
def test_a_setting_that_a_function_reads_must_be_in_the_scope_too(session, as_tenant, body):
    reading = "nullif(current_setting('app.tenant', true), '')::int"
    session.execute(f"CREATE FUNCTION mine() RETURNS int STABLE {body.format(reading)}")
    protect(session, "tenant = coalesce(mine(), 2)")
    with raises("55000", "app.tenant"):
        LiveQuery(session, ALL, name="unscoped").grant().subscribe(session=as_tenant(1))
    query = LiveQuery(session, ALL, scope_settings=["app.tenant"]).grant()
    one, unset = query.follow(session=as_tenant(1)), query.follow(session=as_tenant(""))
    assert one.after("INSERT INTO ticket VALUES (40, 1), (41, 2)") == ["ADD"] == unset.kinds()


def test_an_empty_setting_is_not_a_missing_one(session, new_user):
    protect(session, "current_setting('app.tenant', true) IS NULL OR title = current_setting('app.tenant', true)")
    user = new_user()
    mine = LiveQuery(session, ALL, scope_settings=["app.tenant"]).grant().follow(session=user)
    assert len(mine.rows) == 18 and mine.after("DELETE FROM ticket WHERE id = 1") == ["REMOVE"]
    assert mine.after("SET app.tenant = ''", user) == ["RESET"] and mine.rows == []


def test_grants_and_policies_hold_for_a_table_that_only_a_function_reads(session, new_user):
    protect(session, "true")
    session.execute("CREATE FUNCTION every_ticket() RETURNS SETOF ticket STABLE BEGIN ATOMIC TABLE ticket; END")
    query, user = LiveQuery(session, ALL.replace("ticket", "every_ticket()")).grant(), new_user()
    behind, ahead = query.follow(session=user), query.follow(session=user)
    until(lambda: query.shown("tables::text") == "{ticket}")
    ahead.after("UPDATE ticket SET title = 'secret'")
    session.execute("ALTER POLICY own ON ticket USING (tenant = 1)")
    assert behind.kinds("10s") == ["RESET"] and tenants_of(behind) == {1}
    session.execute("REVOKE SELECT ON ticket FROM PUBLIC")
    for subscription in (ahead, query.subscribe(session=user)):
        with raises("42501"):
            subscription.kinds("10s")


@pytest.mark.slow
def test_nothing_is_delivered_while_the_worker_has_yet_to_see_a_loss_of_access(session, new_user, database):
    user = new_user()
    session.execute(f"{MEMBERS}; INSERT INTO member VALUES ('{name_of(user)}', 1)")
    protect(session, CHECKS["subquery"][1])
    query = LiveQuery(session, ALL).grant()
    behind = query.follow(session=user)
    query.follow(session=user).after("UPDATE ticket SET title = 'secret'")
    with WaitPoint(database, "live_snapshot") as stop:
        until(stop.stopped)
        impatient(database).execute("DELETE FROM member")
        assert behind.kinds() == []
    assert behind.kinds("10s") == ["RESET"] and behind.rows == []


def test_a_policy_that_reads_the_wall_clock_is_polled(session):
    protect(session, "clock_timestamp() > '2000-01-01'")
    assert LiveQuery(session, ALL).shown("polled_for") == "function clock_timestamp()"
