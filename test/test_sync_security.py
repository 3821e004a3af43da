"""Who may reach a destination, and with whose credentials."""

import pytest

from support.checks import raises
from support.destinations import KINDS
from support.streams import create_stream
from support.syncs import CHANGES, Sync
from support.waiting import until


def name_of(user):
    return user.value("SELECT current_user")


@pytest.fixture
def user(session, destination, new_user):
    """It may read the stream."""
    made = new_user()
    session.execute(f"GRANT SELECT ON trickle_streams.s TO {name_of(made)}")
    return made


def allow(session, user):
    session.execute(f"GRANT USAGE ON FOREIGN SERVER far TO {name_of(user)}")
    session.execute("ALTER USER MAPPING FOR PUBLIC SERVER far OPTIONS (password_required 'false')")


@pytest.mark.parametrize("reads_all_data", [False, True])
def test_usage_and_select_are_needed_for_as_long_as_it_runs(session, destination, user, reads_all_data):
    if reads_all_data:
        session.execute(f"GRANT pg_read_all_data TO {name_of(user)}")
    sync = Sync(user, destination)
    for call in (sync.create, lambda: user.execute("SELECT trickle.check_destination('far')")):
        with raises("42501", "foreign server"):
            call()
    allow(session, user)
    sync.create()
    watched = Sync(session, destination)
    for privilege in ("USAGE ON FOREIGN SERVER far", "SELECT ON trickle_streams.s"):
        watched.catch_up()
        before = watched.contents()
        session.execute(f"REVOKE {privilege} FROM {name_of(user)}")
        session.execute(CHANGES)
        watched.wait_for("last_error ~ 'permission denied'")
        with raises("42501"):
            sync.reconcile()
        assert watched.contents() == before
        session.execute(f"GRANT {privilege} TO {name_of(user)}")
    watched.catch_up()


def test_only_its_owner_manages_it_or_sees_its_errors(session, destination, user):
    session.execute("UPDATE item SET amount = 0 WHERE id = 1")
    owned = Sync(session, destination).create(transform="SELECT id, 1 / amount AS share", on_error="quarantine")
    ((poison,),) = until(owned.quarantined)
    allow(session, user)
    seen = Sync(user, destination)
    with raises("42501"):
        user.execute("SELECT trickle.drop_sync('out')")
    session.execute(f"ALTER VIEW trickle_streams.s OWNER TO {name_of(user)}")
    session.execute("ALTER SERVER far OPTIONS (dbname 'missing')")
    owned.wait_for("last_error ~ 'missing'")
    for call in (lambda: seen.alter("PAUSED"), seen.rebuild, seen.reconcile, lambda: seen.resolve(poison, "REPLAY")):
        with raises("42501", "owner"):
            call()
    assert seen.quarantined() == [] and seen.shown("last_error") is None
    user.execute("SELECT trickle.drop_sync('out')")


def test_transform_runs_as_the_syncs_owner(session, destination, user):
    allow(session, user)
    user.execute(
        """CREATE FUNCTION who(int) RETURNS text IMMUTABLE LANGUAGE plpgsql
        AS $$ BEGIN RETURN current_user || session_user || current_setting('is_superuser'); END $$"""
    )
    Sync(user, destination).create(transform="SELECT id, who(id)")
    sync = Sync(session, destination)
    sync.catch_up(f"SELECT id, '{name_of(user) * 2}off' AS who FROM item")
    assert sync.reconcile() == []


def test_role_cannot_borrow_the_servers_identity(session, destination, user):
    session.execute(f"GRANT USAGE ON FOREIGN SERVER far TO {name_of(user)}")
    session.execute(f"GRANT USAGE ON FOREIGN DATA WRAPPER trickle_postgres TO {name_of(user)}")
    sync = Sync(user, destination).create()
    sync.wait_for("last_error ~ 'needs a password'")
    # The destination trusts the server's socket, and so does not ask for this one.
    user.execute("CREATE USER MAPPING FOR CURRENT_USER SERVER far OPTIONS (user 'postgres', password 'any')")
    with raises("TK050", "needs a password"):
        sync.reconcile()
    assert sync.contents() == {}
    for option in ("password_required 'false'", "cert_file 'server.crt'", "key_file 'server.key'"):
        with raises("42501"):
            user.execute(f"ALTER USER MAPPING FOR CURRENT_USER SERVER far OPTIONS ({option})")
    for option, sqlstate in [
        ("ca_file '/etc/passwd'", "42501"),
        ("passfile 'x'", "HV00D"),
        ("url 'service=x'", "HV024"),
    ]:
        with raises(sqlstate):
            user.execute(f"CREATE SERVER own FOREIGN DATA WRAPPER trickle_postgres OPTIONS ({option})")


@pytest.mark.parametrize("kind", KINDS)
def test_secret_in_a_server_is_refused_and_not_logged(cluster, session, kind):
    scheme = {"postgres": "postgresql", "opensearch": "http"}.get(kind, kind)
    session.execute(f"CREATE EXTENSION trickle_{kind}")
    for option, sqlstate in [(f"url '{scheme}://me:hunter22@localhost'", "HV024"), ("password 'hunter22'", "HV00D")]:
        with raises(sqlstate):
            session.execute(f"CREATE SERVER far FOREIGN DATA WRAPPER trickle_{kind} OPTIONS ({option})")
    assert "hunter22" not in cluster.log.read_text(errors="replace")


def test_table_owners_code_does_not_run_as_the_syncs_owner(session, destination, user):
    user.execute(
        """CREATE FUNCTION tell(int) RETURNS bool LANGUAGE plpgsql
            AS 'BEGIN RAISE NOTICE ''%'', current_user; RETURN true; END';
        CREATE DOMAIN told AS int CHECK (public.tell(VALUE)); CREATE TABLE own (id told[] PRIMARY KEY)"""
    )
    create_stream(user, "own", name="own")
    sync, said = Sync(session, destination).create("own"), []
    sync.catch_up("TABLE own", "own")
    destination.session.execute("INSERT INTO own VALUES ('{2}')")
    session.add_notice_handler(lambda notice: said.append(notice.message_primary))
    assert sync.reconcile() == [({"id": [2]}, "EXTRA")] and said == [name_of(user)]


def test_a_viewer_does_not_see_the_key_of_a_snapshots_poison(session, destination, new_user):
    sync = Sync(session, destination).create(transform="SELECT id, 1 / (id - 7) AS share")
    sync.wait_for("""poison_change_id ~ '"id": 7'""")
    viewer = new_user()
    session.execute(f"GRANT trickle_viewer TO {viewer.value('SELECT current_user')}")
    shown = viewer.value("SELECT concat(s, (SELECT array_agg(h) FROM trickle.health() h)) FROM trickle.syncs s")
    assert "is poison" in shown and ": 7}" not in shown
