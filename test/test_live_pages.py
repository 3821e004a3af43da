"""What a page needs of live queries: counts, memberships, its own writes, and a share of the worker and the quota."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg.rows import namedtuple_row

from support.checks import raises
from support.live import NEWEST, TICKETS, LiveQuery
from support.waiting import WaitPoint, until

MEMBERS = f"""{TICKETS}; CREATE TABLE member (login text, tenant int, PRIMARY KEY (login, tenant));
    INSERT INTO member VALUES ('ada', 0), ('bea', 1), ('bea', 2);
    CREATE FUNCTION me() RETURNS text STABLE RETURN current_setting('app.login');
    CREATE FUNCTION mine() RETURNS SETOF int STABLE SECURITY DEFINER LANGUAGE sql
        AS 'SELECT tenant FROM public.member WHERE login = public.me()';
    GRANT SELECT ON ticket, member TO PUBLIC; ALTER TABLE ticket ENABLE ROW LEVEL SECURITY"""
POLICIES = [
    "tenant IN (SELECT tenant FROM member WHERE login = me())",
    "tenant = ANY (ARRAY(SELECT tenant FROM member WHERE login = (SELECT me())))",
    "EXISTS (SELECT FROM member m WHERE m.tenant = ticket.tenant AND m.login = me())",
    "tenant IN (SELECT mine())",
]
ALL = "SELECT id, title FROM ticket ORDER BY id LIMIT 100"


@pytest.mark.parametrize(
    "query",
    [
        "SELECT count(*) AS n, max(title) FROM ticket WHERE tenant = $1",
        "SELECT title FROM ticket WHERE id = $1",
        "SELECT title FROM ticket WHERE tenant = $1 ORDER BY rank LIMIT 1",
        "SELECT tenant, count(*) AS n, max(title) FROM ticket WHERE tenant = $1 GROUP BY tenant",
        "SELECT a.title, b.title AS other FROM ticket a LEFT JOIN ticket b ON b.id = a.rank + 1 WHERE a.id = $1",
        "SELECT title FROM titles WHERE id = $1",
        "SELECT (SELECT title FROM ticket WHERE id = $1) AS title",
    ],
)
def test_a_query_of_at_most_one_row_needs_no_key_order_or_limit(session, query):
    session.execute(f"{TICKETS}; CREATE VIEW titles AS SELECT id, title FROM ticket")
    session.execute("SELECT trickle.create_live_query('bare', %s)", (query,))
    mine = LiveQuery(session, query, key=[]).follow(1)
    assert mine.after("UPDATE ticket SET title = 'z' WHERE id = 1") == ["UPDATE"]
    assert mine.after("DELETE FROM ticket") in (["REMOVE"], ["UPDATE"])


@pytest.mark.parametrize(
    "query",
    [
        "SELECT title FROM ticket WHERE tenant = $1",
        "SELECT title FROM ticket WHERE id = $1 OR id = 2",
        "SELECT count(*) FROM ticket GROUP BY tenant",
        "SELECT b.title FROM ticket a JOIN ticket b ON a.tenant = b.tenant WHERE a.id = $1",
        "SELECT a.title FROM ticket a LEFT JOIN ticket b ON a.id = 1 AND b.id = 1",
        "SELECT generate_series(1, id) FROM ticket WHERE id = $1",
        "SELECT n FROM generate_series(1, 2) n",
    ],
)
def test_a_query_that_may_give_more_needs_them(session, query):
    session.execute(TICKETS)
    with raises("0A000"):
        LiveQuery(session, query, key=[])


def test_a_query_that_comes_to_give_more_fails(session):
    session.execute(TICKETS)
    mine = LiveQuery(session, "SELECT title FROM ticket WHERE id = 1", key=[]).follow()
    session.execute("ALTER TABLE ticket DROP CONSTRAINT ticket_pkey; INSERT INTO ticket VALUES (1, 1)")
    with pytest.raises(Exception, match="more than one row"):
        mine.kinds("10s")


@pytest.mark.parametrize("policy", POLICIES)
def test_a_membership_policy_routes_a_write_to_its_tenant(session, new_user, policy):
    session.execute(f"{MEMBERS}; CREATE POLICY own ON ticket USING ({policy})")
    query = LiveQuery(session, ALL, scope_settings=["app.login"]).grant()
    users = {login: new_user() for login in ("ada", "bea", "cy")}
    for login, user in users.items():
        user.execute(f"SET app.login = '{login}'")
    ada, bea, cy = (query.follow(session=user) for user in users.values())

    def requeries_for(statement):
        until(lambda: query.shown("'member'::regclass = ANY (tables)"))
        session.execute("UPDATE ticket SET title = title || '.'")
        for each in (ada, bea, cy):
            each.catch_up()
        until(lambda: all(progress(each).event == "CURRENT" for each in (ada, bea, cy)))
        before = query.requeries().total()
        session.execute(statement)
        for each in (ada, bea, cy):
            each.catch_up()
        return query.requeries().total() - before

    assert requeries_for("UPDATE ticket SET title = 'x' WHERE id = 2") == 1
    requeries_for("INSERT INTO member VALUES ('cy', 2), ('ada', 2); DELETE FROM member WHERE login = 'bea'")
    assert requeries_for("UPDATE ticket SET title = 'y' WHERE id = 2") == 2
    assert requeries_for("UPDATE ticket SET title = 'y' WHERE id = 1") == 0
    requeries_for("INSERT INTO member VALUES ('cy', 7); INSERT INTO ticket VALUES (70, 7)")
    assert requeries_for("INSERT INTO ticket VALUES (71, 7)") == 1


def progress(subscription):
    subscription.kinds()
    cursor = subscription.session.cursor(row_factory=namedtuple_row)
    rows = cursor.execute("SELECT * FROM trickle.live_events(%s, with_progress => true)", (subscription.token,))
    return rows.fetchall()[-1]


def test_a_call_tells_whether_the_result_shows_a_write(database, session):
    session.execute(TICKETS)
    mine = LiveQuery(session, NEWEST).follow(1)

    def write(key):
        return session.value("UPDATE ticket SET title = 'x' WHERE id = %s RETURNING pg_current_xact_id()", (key,))

    def shows(event, xid):
        return session.value("SELECT pg_visible_in_snapshot(%s::xid8, %s::pg_snapshot)", (xid, event.snapshot))

    xid = write(16)
    (event,) = mine.peek("10s")
    assert shows(event, xid)
    with WaitPoint(database, "live_snapshot") as stop:
        xid = write(1)
        until(stop.stopped)
        behind = progress(mine)
        assert (behind.event, shows(behind, xid)) == ("BEHIND", False)
    current = until(lambda: (event := progress(mine)).event == "CURRENT" and event)
    assert shows(current, xid) and (current.sequence, current.resume_token) == (mine.sequence, mine.token)


def test_a_slow_query_delays_no_other(session):
    session.execute(
        f"""{TICKETS}; CREATE TABLE gate AS SELECT 0.1 AS seconds;
        CREATE FUNCTION dawdle(numeric) RETURNS bool STABLE LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep($1); RETURN true; END'"""
    )
    quick = LiveQuery(session, NEWEST).follow(1)
    slow = LiveQuery(
        session, "SELECT max(seconds) FROM gate WHERE dawdle(seconds)", [], "slow", timeout="5min"
    ).follow()
    session.execute("UPDATE gate SET seconds = 200")
    is_asleep = """SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()
        AND xact_start < clock_timestamp() - interval '0.2s'"""
    ((sleeper,),) = until(lambda: session.rows(is_asleep))
    assert quick.after("DELETE FROM ticket WHERE id = 16") == ["REMOVE", "ADD"]
    assert session.rows(is_asleep) == [(sleeper,)]
    session.execute("UPDATE gate SET seconds = 0.05; SELECT pg_terminate_backend(%s)" % sleeper)
    slow.catch_up()


def test_one_user_cannot_use_up_a_roles_quota(session, new_user):
    session.execute(f"{MEMBERS}; CREATE POLICY own ON ticket USING (tenant IN (SELECT mine()))")
    query, app = LiveQuery(session, ALL, scope_settings=["app.login"]).grant(), new_user()
    session.execute(f"ALTER ROLE {app.value('SELECT current_user')} SET trickle.max_live_subscriptions = 20")
    for login, share in [("ada", 10), ("bea", 5)]:
        app.execute(f"SET app.login = '{login}'")
        for _ in range(share):
            query.subscribe(session=app)
        with raises("TK061"):
            query.subscribe(session=app)


@pytest.mark.parametrize("seed", range(4))
def test_random_memberships_and_writes_keep_every_result_exact(session, new_user, seed):
    dice = random.Random(seed)
    session.execute(f"{MEMBERS}; CREATE POLICY own ON ticket USING ({POLICIES[seed]})")
    queries = [
        ALL,
        "SELECT a.id, count(*) FROM ticket a JOIN ticket b USING (tenant) WHERE a.rank IN (1, 2) GROUP BY 1",
        "SELECT id FROM ticket t WHERE NOT EXISTS (SELECT FROM member m WHERE m.tenant = t.rank AND login = 'cy')",
        "SELECT id FROM ticket WHERE rank = (SELECT max(tenant) FROM member)",
        "SELECT t.id, m.login FROM ticket t LEFT JOIN member m ON m.tenant = t.tenant AND m.login IN ('cy')",
        "SELECT id FROM ticket WHERE rank IN (SELECT rank + 1 FROM ticket WHERE state = 'done')",
    ]
    made = [
        LiveQuery(
            session,
            query if query == ALL else f"{query} ORDER BY 1 LIMIT 99",
            name=f"q{n}",
            scope_settings=["app.login"],
        ).grant()
        for n, query in enumerate(queries)
    ]
    followed = []
    for login in ("ada", "bea"):
        (user := new_user()).execute(f"SET app.login = '{login}'")
        followed += [query.follow(session=user) for query in made]
    for _ in range(20):
        for _ in range(dice.randint(1, 2)):
            key, number, login = dice.randint(1, 18), dice.randrange(4), dice.choice(["ada", "bea", "cy"])
            changes = [
                f"INSERT INTO member VALUES ('{login}', {number}) ON CONFLICT DO NOTHING",
                f"DELETE FROM member WHERE login = '{login}' AND tenant = {number}",
                f"UPDATE ticket SET tenant = {number} WHERE id = {key}",
                f"UPDATE ticket SET rank = {number} WHERE id % 6 = {key % 6}",
                f"UPDATE ticket SET state = 'done' WHERE id = {key}",
            ]
            session.execute(dice.choice(changes))
        for each in followed:
            until(lambda: progress(each).event == "CURRENT")
            each.kinds()
            each.check()


def test_each_diff_is_the_result_at_its_snapshot(database, session):
    session.execute("CREATE TABLE note (id int PRIMARY KEY, xid xid8 DEFAULT pg_current_xact_id())")
    mine = LiveQuery(session, "SELECT id FROM note WHERE id % 3 > 0 ORDER BY id LIMIT 999").follow()

    def write(first):
        with database.connect() as writer:
            for key in range(first, 400, 2):
                with writer.transaction():
                    writer.execute("INSERT INTO note VALUES (%s)", (key,))

    seen = []
    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, first) for first in (0, 1)]
        while not all(writer.done() for writer in writers) or len(mine.rows) < 266:
            for event in mine.peek("10ms"):
                mine.apply(event)
                seen += [(event.snapshot, [(row["id"],) for row in mine.rows])] if event.is_last else []
    visible = "SELECT id FROM note WHERE id %% 3 > 0 AND pg_visible_in_snapshot(xid, %s::pg_snapshot) ORDER BY id"
    assert len(seen) > 1 and all(session.rows(visible, (snapshot,)) == rows for snapshot, rows in seen)


PARTITIONED = """CREATE TABLE note (id int, n int) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF note FOR VALUES FROM (0) TO (10); INSERT INTO note VALUES (1, 1);
    CREATE TABLE high (LIKE note); INSERT INTO high VALUES (11, 1)"""


@pytest.mark.parametrize(
    "change",
    [
        "TRUNCATE note",
        "DROP TABLE low",
        "ALTER TABLE note DETACH PARTITION low",
        "ALTER TABLE note ATTACH PARTITION high DEFAULT",
        "CREATE TABLE rest PARTITION OF note DEFAULT; INSERT INTO note VALUES (20, 1)",
        "ALTER TABLE note ALTER n TYPE int USING n + 1",
    ],
)
def test_a_result_is_not_current_until_it_shows_what_ddl_has_done(session, change):
    session.execute(PARTITIONED)
    mine = LiveQuery(session, "SELECT id, n FROM note ORDER BY id LIMIT 9").follow()
    until(lambda: progress(mine).event == "CURRENT")
    session.execute(change)
    check_when_current(mine)


def check_when_current(subscription):
    cursor = subscription.session.cursor(row_factory=namedtuple_row)

    def is_current():
        query = "SELECT * FROM trickle.live_events(%s, with_progress => true)"
        *events, last = cursor.execute(query, (subscription.token,)).fetchall()
        for event in events:
            subscription.apply(event)
        return last.event == "CURRENT"

    until(is_current)
    subscription.check()


def test_a_result_is_not_current_while_a_functions_table_is_not_followed_yet(session):
    session.execute(MEMBERS)
    query = LiveQuery(
        session, "SELECT count(*) FROM ticket WHERE tenant IN (SELECT mine())", [], scope_settings=["app.login"]
    )
    session.execute("SET app.login = 'cy'")
    mine = query.follow()
    for step in range(30):
        session.execute("DELETE FROM member" if step % 2 else "INSERT INTO member VALUES ('cy', 1)")
        check_when_current(mine)


def test_a_subquery_that_is_dear_by_itself_does_not_fail_a_cheap_query(session):
    session.execute(
        f"""{TICKETS}; CREATE TABLE remark AS SELECT n AS ticket, 'x' AS body FROM generate_series(1, 50000) n;
        CREATE INDEX ON remark (ticket); ANALYZE remark;
        CREATE FUNCTION is_rude(text) RETURNS bool STABLE LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(0.001); RETURN $1 = ''!''; END'"""
    )
    mine = LiveQuery(
        session,
        """SELECT id FROM ticket t WHERE rank < 3 AND EXISTS (SELECT FROM remark WHERE ticket = t.id AND is_rude(body))
        ORDER BY id LIMIT 9""",
        timeout="1s",
    ).follow()
    assert mine.after("UPDATE remark SET body = '!' WHERE ticket = 1") == ["ADD"]


def test_a_subquery_that_gives_any_one_of_its_rows_chooses_no_route(session):
    session.execute(f"{TICKETS}; CREATE TABLE seat (tenant int, seen int); INSERT INTO seat VALUES (1), (2)")
    query = "SELECT id, title FROM ticket WHERE tenant = (SELECT tenant FROM seat LIMIT 1) ORDER BY id LIMIT 9"
    mine = LiveQuery(session, query).follow()
    check_when_current(mine)
    session.execute("UPDATE seat SET seen = 1 WHERE tenant = 1")
    mine.after("UPDATE ticket SET title = 'x' WHERE id = 1")
    mine.after("UPDATE ticket SET title = 'x' WHERE id = 2")


@pytest.mark.parametrize(
    "own, other",
    [("varchar(9)", "text"), ("text", "varchar(9)"), ("bigint", "smallint"), ("numeric", "int"), ("char(3)", "char(5)")]
    + [("small", "small"), ("digit", "digit"), ("float8", "float4")],
)
@pytest.mark.parametrize(
    "policy", ["k IN (SELECT k FROM grant_of)", "EXISTS (SELECT FROM grant_of g WHERE g.k = thing.k)"], ids=len
)
def test_a_policy_finds_the_same_rows_with_its_values_looked_up_first(session, new_user, own, other, policy):
    session.execute(
        f"""CREATE DOMAIN small AS int; CREATE TYPE digit AS ENUM ('1', '2', '3');
        CREATE TABLE thing (id serial PRIMARY KEY, k {own}); CREATE TABLE grant_of (k {other});
        INSERT INTO thing (k) VALUES ('1'), ('2'), ('3'), ('1'), (NULL); CREATE INDEX ON thing (k);
        ALTER TABLE thing ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON thing USING ({policy});
        GRANT SELECT ON thing, grant_of TO PUBLIC"""
    )
    mine = LiveQuery(session, "SELECT id FROM thing ORDER BY id LIMIT 9").grant().follow(session=new_user())
    for values, count in [("(NULL)", 0), ("('1'), ('1')", 2), ("('3')", 3)]:
        mine.after(f"INSERT INTO grant_of VALUES {values}")
        assert len(mine.rows) == count
