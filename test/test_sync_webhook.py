"""trickle_webhook, against an HTTP server that verifies each request by the specification's own library."""

import shutil
import time
from email.utils import formatdate

import pytest

from support.checks import ITEMS, raises
from support.destinations import running, webhook_secret
from support.services import LOOPBACK
from support.streams import create_stream
from support.syncs import CHANGES, Sync, create_server, prepare
from support.tls import Certificates, https_front
from support.waiting import until

pytestmark = pytest.mark.only_for("webhook")


@pytest.fixture(scope="module")
def endpoint():
    with running("webhook") as made:
        yield made


@pytest.fixture
def destination(endpoint, session):
    return prepare(session, endpoint)


def ids_in(request):
    """Of the rows, by transaction."""
    return [[change["key"]["id"] for change in each["changes"]] for each in request["data"]["transactions"]]


def backlog(session, sync, *statements):
    """Makes one batch of these transactions. Returns how many requests have come before it."""
    sync.pause()
    for statement in statements:
        session.execute(statement)
    sync.wait_for(f"queued_transactions = {len(statements)}")
    before = len(sync.destination.requests())
    sync.alter("ACTIVE")
    return before


def test_it_passes_the_kit(session, destination):
    results = session.rows("SELECT test, passed, detail FROM trickle.check_destination('far')")
    assert len(results) >= 7 and [each for each in results if not each[1]] == []
    assert {request["status"] for request in destination.requests()} == {204}


def test_a_request_has_whole_transactions_with_old_and_new_rows(session, sync, destination):
    note = 'é😀"\\\n'
    before = backlog(
        session,
        sync,
        f"INSERT INTO item VALUES (10, 1, 1, '{note}'); UPDATE item SET amount = 7 WHERE id = 1",
        "UPDATE item SET id = 20 WHERE id = 2",
    )
    sync.catch_up()
    snapshot, (request,) = destination.requests()[0], destination.requests()[before:]
    (whole,) = snapshot["data"]["transactions"]
    assert whole["is_snapshot"] and [change["op"] for change in whole["changes"]] == ["TRUNCATE"] + ["INSERT"] * 9
    first, second = request["data"]["transactions"]
    assert ids_in(request) == [[10, 1], [2, 20]] and first["is_last"] and second["is_last"]
    assert first["xid"] < second["xid"] and request["timestamp"] == second["committed_at"]
    assert session.value("SELECT now() - %s::timestamptz BETWEEN '0' AND '1 min'", (request["timestamp"],))
    assert [(c["op"], c.get("old", {}).get("amount"), c.get("new", {}).get("amount")) for c in first["changes"]] == [
        ("INSERT", None, 1),
        ("UPDATE", 1, 7),
    ]
    assert second["changes"][0]["old"] == {"id": 2, "kind": 2, "amount": 2, "note": None}
    assert "." not in request["headers"]["webhook-id"] and request["path"] == "/hook/?from=trickle"


def test_it_follows_truncates_rebuilds_and_tables_with_no_key(session, destination):
    session.execute("ALTER TABLE item DROP CONSTRAINT item_pkey")
    sync = Sync(session, destination).create()
    for change in (CHANGES, "TRUNCATE item; INSERT INTO item VALUES (2), (3)"):
        session.execute(change)
        sync.catch_up()
    sync.rebuild(transform="SELECT id")
    sync.catch_up("SELECT id FROM item")


@pytest.mark.parametrize("status", [500, 404, 0])
def test_a_retry_keeps_its_id_while_the_backlog_grows(session, sync, destination, status):
    sync.alter(timeout="5s" if status else "300ms")
    destination.rule(status=status)
    session.execute("INSERT INTO item VALUES (10)")
    sync.wait_for(f"status = 'RETRYING' AND last_error ~ '{status or 'in time'}'")
    session.execute("INSERT INTO item VALUES (11)")
    sync.wait_for("queued_transactions = 2")
    destination.rule()
    sync.catch_up()
    _, *tries, last = destination.requests()
    assert len({(each["headers"]["webhook-id"], each["body"]) for each in tries}) == 1
    assert [tries[0]["status"], tries[-1]["status"]] == [status, 204]
    assert (ids_in(tries[0]), ids_in(last)) == ([[10]], [[11]])
    assert last["headers"]["webhook-id"] != tries[0]["headers"]["webhook-id"]


@pytest.mark.slow
@pytest.mark.parametrize("is_date", [False, True])
def test_retry_after_is_heeded_and_the_retry_has_a_new_time(session, sync, destination, is_date):
    destination.rule(status=429, headers={"Retry-After": formatdate(time.time() + 5, usegmt=True) if is_date else "3"})
    session.execute(CHANGES)
    sync.wait_for_status("RETRYING")
    destination.rule()
    sync.catch_up()
    _, refused, taken = destination.requests()
    assert taken["at"] - refused["at"] >= 2.5
    assert int(taken["headers"]["webhook-timestamp"]) > int(refused["headers"]["webhook-timestamp"])


def test_a_new_worker_keeps_the_wait_and_the_id(session, sync, destination):
    destination.rule(status=429, headers={"Retry-After": "3"})
    session.execute(CHANGES)
    sync.wait_for_status("RETRYING")
    destination.rule()
    session.execute("INSERT INTO item VALUES (100)")
    session.execute(
        """SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity
        WHERE backend_type = 'trickle worker' AND datname = current_database()"""
    )
    sync.catch_up()
    _, refused, taken, _ = destination.requests()
    assert taken["at"] - refused["at"] >= 2.5
    assert taken["headers"]["webhook-id"] == refused["headers"]["webhook-id"]


def test_a_command_ends_a_long_wait(session, sync, destination):
    destination.rule(status=503, headers={"Retry-After": "9" * 15})
    session.execute(CHANGES)
    sync.wait_for_status("RETRYING")
    destination.rule()
    sync.pause()
    sync.alter("ACTIVE")
    sync.catch_up()
    assert [request["status"] for request in destination.requests()] == [204, 503, 204]


def test_a_redirect_is_not_followed(session, sync, destination):
    destination.rule(status=307, headers={"Location": f"http://{LOOPBACK}:{destination.port}/elsewhere"})
    session.execute(CHANGES)
    sync.wait_for("status = 'RETRYING' AND last_error ~ '307, and redirects are not followed'")
    assert {request["path"] for request in destination.requests()} == {"/hook/?from=trickle"}


@pytest.mark.parametrize("status, why", [(410, "no more"), pytest.param(502, "pause_after", marks=pytest.mark.slow)])
def test_an_endpoint_that_is_gone_or_keeps_failing_is_paused_and_loses_nothing(session, sync, destination, status, why):
    session.execute("ALTER SERVER far OPTIONS (pause_after '1')")
    destination.rule(status=status)
    session.execute(CHANGES)
    sync.wait_for(f"status = 'PAUSED' AND poison_change_id IS NULL AND last_error ~ '{why}'")
    destination.rule()
    sync.alter("ACTIVE")
    sync.catch_up()
    assert sync.reseeds() == (0, None)


@pytest.mark.parametrize("status", [400, 422])
def test_a_refusal_of_content_is_traced_to_its_record(session, sync, destination, status):
    destination.rule(status=status, when="bad", text=f"no\nthanks, {destination.secret}")
    middle = "INSERT INTO item (id, note) VALUES (11, ''), (12, 'bad'), (13, '')"
    backlog(session, sync, "INSERT INTO item VALUES (10)", middle, "INSERT INTO item VALUES (14)")
    sync.wait_for_status("PAUSED")
    change, error = sync.shown("poison_change_id, last_error")
    assert f"HTTP status {status}: no thanks, ***" in error and destination.secret[6:] not in error
    assert max(row["id"] for row in destination.rows("item", "out")) == 10
    sync.resolve(change, "QUARANTINE")
    sync.catch_up("SELECT * FROM item WHERE id <> 12")
    destination.rule()
    sync.resolve(change, "REPLAY")
    sync.catch_up()
    assert destination.requests()[-1]["data"]["is_replay"]


def test_an_answer_that_quotes_a_login_or_part_of_a_secret_shows_neither(session, destination):
    login = "user 'me', password 'correct horse', previous_secret 'whsec_" + "abcdefgh/ijklmno" * 2 + "'"
    session.execute(f"ALTER USER MAPPING FOR PUBLIC SERVER far OPTIONS ({login})")
    sync = Sync(session, destination).create()
    sync.catch_up()
    quoted = [destination.requests()[0]["headers"]["authorization"], destination.secret[6:], "abcdefgh\\/ijklmnoa"]
    destination.rule(status=400, text=", ".join(quoted))
    session.execute(CHANGES)
    sync.wait_for_status("PAUSED")
    assert sync.shown("last_error").replace("*", "") == "HTTP status 400: Basic , , \\"


@pytest.mark.parametrize("is_told", [False, True])
def test_a_change_is_no_poison_for_the_size_of_its_old_row(session, sync, destination, is_told):
    session.execute("UPDATE item SET note = repeat('x', 4000) WHERE id < 3")
    sync.catch_up()
    destination.rule(max_size=3000)
    if is_told:
        session.execute("ALTER SERVER far OPTIONS (max_request_size '3000')")
    session.execute("UPDATE item SET note = '' WHERE id IN (1, 3); DELETE FROM item WHERE id = 2")
    sync.catch_up(seconds=10)
    assert {change["key"]["id"]: "old" in change for change in destination.changes("out")[-3:]} == {
        1: False,
        2: False,
        3: True,
    }


def test_a_path_is_called_as_it_is_written(session, destination):
    path = "/@team/a,b/../c%2F?to=me@here"
    session.execute(f"ALTER SERVER far OPTIONS (SET url 'http://{LOOPBACK}:{destination.port}{path}')")
    Sync(session, destination).create().catch_up()
    assert {request["path"] for request in destination.requests()} == {path}


def test_a_transaction_whose_last_record_is_quarantined_still_ends(session, sync, destination):
    sync.alter(on_error="quarantine")
    destination.rule(status=422, when="bad")
    session.execute("INSERT INTO item (id, note) VALUES (10, ''), (11, ''), (12, 'bad')")
    sync.catch_up("SELECT * FROM item WHERE id <> 12")
    assert len(sync.quarantined()) == 1


@pytest.mark.parametrize("is_told", [False, True])
def test_a_batch_that_is_too_large_is_split_between_transactions(session, sync, destination, is_told):
    destination.rule(max_size=3000)
    if is_told:
        session.execute("ALTER SERVER far OPTIONS (max_request_size '3000')")
    small = [f"INSERT INTO item SELECT generate_series({n}, {n} + 2)" for n in range(10, 40, 3)]
    before = backlog(session, sync, *small, "INSERT INTO item SELECT generate_series(100, 150)")
    sync.catch_up()
    requests = destination.requests()[before:]
    assert {request["status"] for request in requests} == ({204} if is_told else {204, 413})
    taken = [ids for request in requests if request["status"] == 204 for ids in ids_in(request)]
    assert taken[:10] == [[n, n + 1, n + 2] for n in range(10, 40, 3)] and sum(taken[10:], []) == [*range(100, 151)]
    session.execute("INSERT INTO item (id, note) VALUES (200, repeat('x', 3000))")
    sync.wait_for(f"poison_change_id IS NOT NULL AND last_error ~ '{'max_request_size' if is_told else 413}'")


@pytest.mark.slow
def test_a_transaction_of_several_batches_goes_on_where_it_broke(session, sync, destination):
    destination.rule(status=500, when='"key": {"id": 40000}')
    session.execute("INSERT INTO item SELECT generate_series(10, 40000)")
    sync.wait_for_status("RETRYING")
    destination.rule()
    sync.catch_up()
    _, *parts = (request for request in destination.requests() if request["status"] == 204)
    assert len(parts) > 1 and [key for part in parts for key in ids_in(part)[0]] == [*range(10, 40001)]


def test_a_secret_is_rotated_with_no_request_refused(session, sync, destination):
    old, new = destination.secret, webhook_secret(64)
    mapping = "ALTER USER MAPPING FOR PUBLIC SERVER far OPTIONS"
    session.execute(f"{mapping} (SET secret '{new}', ADD previous_secret '{old}')")
    for step, secret in [(CHANGES, old), (CHANGES, new), (f"{mapping} (DROP previous_secret); {CHANGES}", new)]:
        destination.rule(secret=secret)
        session.execute(step)
        sync.catch_up()
    signed = [(each["status"], len(each["headers"]["webhook-signature"].split())) for each in destination.requests()]
    assert signed == [(204, 1), (204, 2), (204, 2), (204, 1)]
    destination.rule(secret=old)
    session.execute(CHANGES)
    sync.wait_for("status = 'RETRYING' AND last_error ~ '401'")


@pytest.mark.slow
def test_a_worker_that_ends_before_the_answer_sends_the_request_again(session, sync, destination):
    destination.rule(status=0)
    session.execute(CHANGES)
    until(lambda: len(destination.requests()) == 2)
    destination.rule()
    assert session.value("SELECT pg_terminate_backend(%s, 5000)", sync.workers())
    sync.catch_up()
    _, unanswered, again = destination.requests()
    assert unanswered["headers"]["webhook-id"] == again["headers"]["webhook-id"]


def test_it_waits_for_an_endpoint_that_is_down(session, sync, destination):
    destination.crash()
    try:
        session.execute(CHANGES)
        sync.wait_for("status = 'RETRYING' AND last_error ~ 'connect'")
    finally:
        destination.start()
    sync.catch_up()


def test_tls_is_verified_and_a_login_is_sent(cluster, session, endpoint):
    files = Certificates(cluster.folder)
    endpoint.wipe()
    with https_front(files, endpoint.port, {"Bearer sesame"}) as port:
        login = {"secret": endpoint.secret, "token": "sesame"}
        create_server(session, "webhook", {"url": f"https://localhost:{port}/", **login})
        session.execute(ITEMS)
        create_stream(session, "item")
        sync = Sync(session, endpoint).create()
        sync.wait_for("last_error ~ 'SSL certificate problem'")
        session.execute(f"ALTER SERVER far OPTIONS (ca_file '{files['ca.crt']}', SET url 'https://{LOOPBACK}:{port}/')")
        sync.wait_for("last_error ~ 'subject name'")
        assert endpoint.requests() == []
        session.execute(f"ALTER SERVER far OPTIONS (SET url 'https://localhost:{port}/')")
        sync.catch_up()
        sync.pause()
    shutil.rmtree(files.folder)


def test_bad_options_are_refused(session, destination, new_user):
    logins = ["http://me:pw@localhost/", "http://me:p/w@localhost/", "http:///me:pw@localhost/"]
    for url in ("file:///x", "ftp://localhost/", *logins, "http://localhost/?a b", "localhost"):
        with raises("HV024", "https://host/path"):
            session.execute(f"ALTER SERVER far OPTIONS (SET url '{url}')")
    for option in ("max_request_size '999'", "max_request_size '1MB'", "pause_after '0'", "pause_after '9999999999'"):
        with raises("HV024", "Give a number"):
            session.execute(f"ALTER SERVER far OPTIONS ({option})")
    sound = webhook_secret(32)
    for secret in ("", "whsec_", sound[6:], sound[:-1], f"{sound} ", webhook_secret(23), webhook_secret(65)):
        with raises("HV024", "24 to 64"):
            session.execute(f"ALTER USER MAPPING FOR PUBLIC SERVER far OPTIONS (SET secret '{secret}')")
    with raises("HV00D"):
        session.execute(f"ALTER SERVER far OPTIONS (secret '{sound}')")
    session.execute("GRANT USAGE ON FOREIGN SERVER far TO PUBLIC")
    for option, code in [("url 'http://localhost/'", "HV00D"), ("key_file 'key'", "42501")]:
        with raises(code):
            new_user().execute(f"CREATE USER MAPPING FOR CURRENT_USER SERVER far OPTIONS (secret '{sound}', {option})")


def test_nothing_is_sent_unsigned(session, destination):
    session.execute("DROP USER MAPPING FOR PUBLIC SERVER far")
    Sync(session, destination).create().wait_for("last_error ~ 'no secret to sign with'")
    assert destination.requests() == []
