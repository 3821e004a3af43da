"""Live queries for the bearers of an application's own JWTs, which PyJWT makes."""

import base64
import datetime
import hmac
import json
import time
import uuid
from urllib.parse import urlencode

import jwt
import psycopg
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from psycopg.types.json import Jsonb

from support.live import LiveQuery
from support.services import free_port
from support.sockets import Socket
from support.waiting import until
from support.web import EventStream, Web

SECRET, OTHER_SECRET = "swordfish-" * 4, "marlinspike-" * 4
RSA, P256 = rsa.generate_private_key(65537, 2048), ec.generate_private_key(ec.SECP256R1())
ANN, BOB = str(uuid.UUID(int=1)), str(uuid.UUID(int=2))
ISSUER = "https://project.example/auth/v1"

# The functions are as Supabase has them.
SUPABASE = f"""
    DO $$ BEGIN CREATE ROLE anon; CREATE ROLE authenticated; CREATE ROLE service_role BYPASSRLS;
    EXCEPTION WHEN duplicate_object THEN END $$;
    CREATE SCHEMA auth;
    GRANT USAGE ON SCHEMA auth TO anon, authenticated;
    CREATE FUNCTION auth.uid() RETURNS uuid LANGUAGE sql STABLE AS $$
        select coalesce(nullif(current_setting('request.jwt.claim.sub', true), ''),
            (nullif(current_setting('request.jwt.claims', true), '')::jsonb ->> 'sub'))::uuid $$;
    CREATE FUNCTION auth.role() RETURNS text LANGUAGE sql STABLE AS $$
        select coalesce(nullif(current_setting('request.jwt.claim.role', true), ''),
            (nullif(current_setting('request.jwt.claims', true), '')::jsonb ->> 'role'))::text $$;
    CREATE FUNCTION auth.jwt() RETURNS jsonb LANGUAGE sql STABLE AS $$
        select coalesce(nullif(current_setting('request.jwt.claim', true), ''),
            nullif(current_setting('request.jwt.claims', true), ''))::jsonb $$;
    CREATE TABLE note (id int PRIMARY KEY, user_id uuid, team text);
    INSERT INTO note VALUES (1, '{ANN}', 'réd'), (2, '{BOB}', 'blue'), (3, NULL, NULL);
    GRANT SELECT ON note TO anon, authenticated, service_role;
    ALTER TABLE note ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON note FOR SELECT TO authenticated USING ((select auth.uid()) = user_id);
    CREATE POLICY open ON note FOR SELECT TO anon USING (user_id IS NULL AND auth.role() = 'anon');
"""


@pytest.fixture
def shared_cluster(http_cluster):
    return http_cluster


def create_issuer(session, name="app", call="", **options):
    usual = {"keys": [SECRET], "issuer": ISSUER, "audience": "authenticated", "roles": ["authenticated"]}
    session.execute(f"SELECT trickle.create_token_issuer(%s, %s{call})", (name, Jsonb(usual | options)))


def replace_issuer(session, **options):
    create_issuer(session, call=", or_replace => true", **options)


def set_up(session):
    session.execute(SUPABASE)
    create_issuer(session)
    return LiveQuery(session, "SELECT id FROM note ORDER BY id LIMIT 100").grant()


@pytest.fixture
def notes(session):
    return set_up(session)


def claims_of(sub=ANN, **claims):
    """A claim that is None is left out."""
    usual = {"iss": ISSUER, "aud": "authenticated", "role": "authenticated", "sub": sub, "exp": int(time.time()) + 600}
    return {name: value for name, value in (usual | claims).items() if value is not None}


def token(sub=ANN, key=SECRET, algorithm="HS256", headers=None, **claims):
    return jwt.encode(claims_of(sub, **claims), key, algorithm, headers)


def base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def signed(header, payload, secret=SECRET):
    """For what PyJWT will not make."""
    text = f"{base64url(header)}.{base64url(payload)}"
    return f"{text}.{base64url(hmac.digest(secret.encode(), text.encode(), 'sha256'))}"


def pem(key):
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_key().public_bytes(serialization.Encoding.PEM, form).decode()


def jwk(key, **members):
    numbers = key.public_key().public_numbers()
    if isinstance(key, rsa.RSAPrivateKey):
        return {"kty": "RSA", "n": base64url(numbers.n.to_bytes(key.key_size // 8, "big")), "e": "AQAB"} | members
    x, y = (base64url(number.to_bytes(32, "big")) for number in (numbers.x, numbers.y))
    return {"kty": "EC", "crv": "P-256", "x": x, "y": y} | members


def certificate(key):
    name, day = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "app")]), datetime.datetime(2020, 1, 1)
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, day, day).sign(key, hashes.SHA256())
    return made.public_bytes(serialization.Encoding.PEM).decode()


class Refused(Exception):
    pass


class Events:
    """Follows the ids of the live query q by server-sent events."""

    def __init__(self, web, bearer, resume_token=None, **arguments):
        headers = {"Last_Event_ID": resume_token} if resume_token else {}
        self.stream = EventStream(web.send("GET", f"/live/q?{urlencode(arguments)}", bearer, **headers))
        self.ids, self.resume_token = [], resume_token

    def next(self):
        if self.stream.status != 200:
            raise Refused(self.stream.response.read().decode())
        event = self.stream.event()
        if event.event == "FAILED":
            raise Refused(f"{event.sqlstate} {event.message}")
        if event.event in ("INITIAL", "RESET"):
            self.ids = [row["id"] for row in event.data]
        else:
            self.ids = sorted(set(self.ids) ^ {event.key["id"]})
        self.resume_token = event.resume_token
        return self.ids

    def close(self):
        self.stream.close()


class OnSocket:
    """The same on a WebSocket."""

    def __init__(self, web, bearer, resume_token=None, **arguments):
        self.socket = Socket(web, f"?{urlencode(arguments)}")
        self.socket.subscribe(1, bearer, {"name": "q", "resume_token": resume_token})

    def next(self):
        while "results" not in (message := self.socket.message()):
            if "sqlstate" in json.dumps(message):
                raise Refused(json.dumps(message))
        self.resume_token = message["results"][0]["resume_token"]
        return [row["id"] for row in self.socket.rows[1][0]]

    def close(self):
        self.socket.close()


@pytest.fixture(params=[Events, OnSocket])
def follow(request, web):
    clients = []

    def start(*arguments, **options):
        clients.append(request.param(web, *arguments, **options))
        return clients[-1]

    yield start
    for client in clients:
        client.close()


def outcome(web, bearer, **arguments):
    """The ids that it is shown, or why it is not."""
    client = Events(web, bearer, **arguments)
    try:
        return client.next()
    except Refused as refusal:
        assert client.stream.status == 401, refusal
        return json.loads(str(refusal))["message"]
    finally:
        client.close()


def is_refused(web, bearer, **arguments):
    return isinstance(outcome(web, bearer, **arguments), str)


def test_each_user_sees_only_their_own_rows(session, notes, follow):
    ann, bob = follow(token(ANN)), follow(token(BOB))
    assert (ann.next(), bob.next()) == ([1], [2])
    session.execute(f"INSERT INTO note VALUES (4, '{ANN}'), (5, '{BOB}')")
    assert (ann.next(), bob.next()) == ([1, 4], [2, 5])
    session.execute(f"UPDATE note SET user_id = '{BOB}' WHERE id = 1")
    assert (ann.next(), bob.next()) == ([4], [1, 2, 5])


def test_another_users_resume_token_shows_none_of_their_rows(session, notes, follow):
    ann = follow(token(ANN))
    ann.next()
    resume_token = ann.resume_token
    session.execute(f"INSERT INTO note VALUES (4, '{ANN}')")
    assert ann.next() == [1, 4]
    assert follow(token(BOB), resume_token).next() == [2]


def test_a_policy_reads_the_setting_role(session, notes, follow):
    session.execute("ALTER POLICY own ON note USING (id > 2 OR current_setting('role') <> 'authenticated')")
    client = follow(token())
    assert client.next() == [3]
    session.execute("INSERT INTO note VALUES (0), (4)")
    assert client.next() == [3, 4]


def test_a_policy_reads_any_claim(session, notes, follow):
    session.execute("ALTER POLICY own ON note USING (team = auth.jwt() -> 'app_metadata' ->> 'team')")
    red, blue = (follow(token(app_metadata={"team": team})) for team in ("réd", "blue"))
    assert (red.next(), blue.next()) == ([1], [2])
    session.execute("INSERT INTO note VALUES (4, NULL, 'blue'), (5, NULL, 'réd')")
    assert (red.next(), blue.next()) == ([1, 5], [2, 4])


@pytest.mark.parametrize("policy", ["(select auth.uid()) = user_id", "auth.uid() = user_id"])
def test_a_write_requeries_only_the_results_of_its_user(session, notes, follow, policy):
    session.execute(f"ALTER POLICY own ON note USING ({policy})")
    ann, *others = (follow(token(str(uuid.UUID(int=number)))) for number in range(1, 7))
    for client in (ann, *others):
        client.next()
    session.execute(f"INSERT INTO note VALUES (4, '{ANN}')")
    assert ann.next() == [1, 4]
    before = notes.requeries()
    for number in range(5, 10):
        session.execute(f"INSERT INTO note VALUES ({number}, '{ANN}')")
        assert ann.next()[-1] == number
    assert 0 < (notes.requeries() - before).total() <= 6


def test_a_stream_ends_at_expiry_and_a_renewed_token_resumes(session, notes, follow):
    assert follow(token()).next() == [1]
    expiry = time.time() + 3
    old = follow(token(exp=expiry))
    assert old.next() == [1]
    with pytest.raises(Refused, match="it has expired"):
        old.next()
    assert expiry <= time.time() < expiry + 10
    session.execute(f"INSERT INTO note VALUES (4, '{ANN}')")
    new = follow(token(), old.resume_token)
    until(lambda: new.next() == [1, 4])
    session.execute("DELETE FROM note WHERE id = 1")
    assert new.next() == [4]


def test_each_form_of_key(web, session, notes):
    forms = [
        ("HS256", SECRET, [SECRET, {"secret": SECRET}, {"kty": "oct", "k": base64url(SECRET.encode())}]),
        ("RS256", RSA, [pem(RSA), [{"pem": certificate(RSA)}], {"keys": [jwk(P256, use="enc"), jwk(RSA)]}]),
        ("ES256", P256, [[OTHER_SECRET, pem(P256)], certificate(P256), jwk(P256, alg="ES256", use="sig")]),
    ]
    tokens = {algorithm: token(ANN, key, algorithm) for algorithm, key, _ in forms}
    for algorithm, _, given in forms:
        text, _, signature = tokens[algorithm].rpartition(".")
        altered = f"{text.split('.')[0]}.{token(BOB).split('.')[1]}.{signature}"
        for keys in given:
            replace_issuer(session, keys=keys)
            assert [name for name, each in tokens.items() if outcome(web, each) == [1]] == [algorithm]
        assert is_refused(web, altered) and is_refused(web, f"{text}.{signature[:20]}")


def test_the_header_only_chooses_among_the_keys(web, session, notes):
    replace_issuer(session, keys=[{"secret": SECRET, "kid": "a"}, OTHER_SECRET, pem(RSA)])
    assert outcome(web, token(headers={"kid": "a"})) == [1]
    assert outcome(web, token(key=OTHER_SECRET, headers={"kid": "b"})) == [1]
    for bearer in (
        token(headers={"kid": "b"}),
        token(headers={"crit": ["b64"]}),
        token(algorithm="HS512"),
        token(key=RSA, algorithm="PS256"),
        token(key=None, algorithm="none"),
        token(key=None, algorithm="none") + "AAAA",
        token(key=P256, algorithm="ES256", headers={"jwk": jwk(P256)}),
        signed(b'{"alg": "HS256"}', json.dumps(claims_of()).encode(), pem(RSA)),
    ):
        assert "no token issuer has the key" in outcome(web, bearer)


def test_the_claims_are_checked(web, session, notes):
    now = time.time()
    for claims in ({"aud": ["x", "authenticated"]}, {"exp": now - 5}, {"nbf": now + 25, "iat": now + 25}):
        assert outcome(web, token(**claims)) == [1]
    for name, values, problem in (
        ("exp", [None], 'no "exp"'),
        ("exp", [now - 31, "9999999999", True, [now + 99]], "expired"),
        ("nbf", [now + 120, "0"], "not valid yet"),
        ("iat", [now + 120], "not valid yet"),
        ("iss", [None, ISSUER + "/", 1], '"iss"'),
        ("aud", [None, "x", [], {"authenticated": 1}, 1], '"aud"'),
        ("role", ["postgres", "service_role", "Authenticated", "", ["authenticated"]], "role is not among"),
        ("role", [None], "no anonymous role"),
    ):
        for value in values:
            assert problem in outcome(web, signed(b'{"alg": "HS256"}', json.dumps(claims_of(**{name: value})).encode()))
    replace_issuer(session, issuer=None, audience=None)
    assert outcome(web, token(iss="x", aud=None)) == [1] and '"aud"' in outcome(web, token())


def test_a_malformed_token_is_refused(web, notes):
    header, payload = b'{"alg": "HS256"}', json.dumps(claims_of()).encode()
    nested = b'{"a":' * 900 + b"1" + b"}" * 900
    headers = (b"", b"[]", b"{}", b'{"alg": 1}', b'{"alg": "x"}', b"\xff", b"[" * 5000, nested)
    payloads = (b"", b"1", b"[]", b"{", b"[" * 5000, b'{"a": "\xff"}', b'{"a": "\\u0000"}', payload + b"\0")
    for bearer in (
        *("..", "a.b.c", "=.=.=", "e30.e30.", "é.é.é", token() + "=", token() + ".", token(big="x" * 9000)),
        *(signed(each, payload) for each in headers),
        *(signed(header, each) for each in (*payloads, b'{"exp": 1e999999}')),
    ):
        assert is_refused(web, bearer)
    assert outcome(web, signed(header, payload)) == [1]


def test_a_token_with_no_role_is_anonymous(session, notes, follow):
    replace_issuer(session, roles=["anon", "authenticated"], anonymous_role="anon")
    assert follow(token(None, role=None)).next() == [3]


def test_a_jwt_is_only_for_live_queries(web, session, notes):
    replace_issuer(session, roles=["postgres"])
    assert web.get("/metrics", token(role="postgres")).status == 403


def test_streams_go_on_while_the_issuer_accepts_their_token(session, notes, follow):
    old = follow(token())
    old.next()
    replace_issuer(session, keys=[OTHER_SECRET, SECRET])
    new = follow(token(key=OTHER_SECRET))
    new.next()
    session.execute(f"INSERT INTO note VALUES (4, '{ANN}')")
    assert old.next() == new.next() == [1, 4]
    replace_issuer(session, keys=[OTHER_SECRET])
    session.execute("DELETE FROM note WHERE id = 4")
    assert new.next() == [1]
    with pytest.raises(Refused, match="no token issuer has the key"):
        old.next()
    session.execute("SELECT trickle.drop_token_issuer('app'); DELETE FROM note")
    with pytest.raises(Refused):
        new.next()


def test_an_issuer_has_no_more_rights_than_its_maker(web, session, notes, new_user):
    maker = new_user()
    name = maker.value("SELECT current_user")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="CREATE on the database"):
        create_issuer(maker, "own", roles=[name])
    session.execute(f"GRANT CREATE ON DATABASE {session.value('SELECT current_database()')} TO {name}")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="authenticated"):
        create_issuer(maker, "own")
    session.execute(f"GRANT authenticated TO {name}; ALTER ROLE {name} LOGIN")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        replace_issuer(maker)
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        maker.execute("SELECT trickle.drop_token_issuer('app')")
    create_issuer(maker, "own", keys=OTHER_SECRET)
    for loss, remedy in (
        (f"REVOKE authenticated FROM {name}", f"GRANT authenticated TO {name}"),
        (f"ALTER ROLE {name} NOLOGIN", f"ALTER ROLE {name} LOGIN"),
    ):
        assert outcome(web, token(key=OTHER_SECRET)) == [1]
        session.execute(loss)
        assert "no longer in force" in outcome(web, token(key=OTHER_SECRET))
        assert maker.rows("SELECT name, is_in_force FROM trickle.token_issuers") == [("own", False)]
        assert session.rows("SELECT object FROM trickle.health() WHERE severity = 'ERROR'") == [("own",)]
        session.execute(remedy)


def test_the_oldest_issuer_that_accepts_a_token_decides(web, session, notes):
    create_issuer(session, "a", roles=["anon", "service_role"], anonymous_role="service_role")
    replace_issuer(session, roles=["anon"], anonymous_role="anon")
    assert outcome(web, token(role=None)) == [3] and outcome(web, token(role="service_role")) == [1, 2, 3]


def test_names_that_are_taken_or_missing(session, notes):
    with pytest.raises(psycopg.errors.DuplicateObject):
        create_issuer(session)
    create_issuer(session, call=", if_not_exists => true", issuer="other")
    assert session.rows("SELECT issuer FROM trickle.token_issuers") == [(ISSUER,)]
    session.execute("SELECT trickle.drop_token_issuer('app'), trickle.drop_token_issuer('app', if_exists => true)")
    with pytest.raises(psycopg.errors.UndefinedObject):
        session.execute("SELECT trickle.drop_token_issuer('app')")


def test_options_that_are_unsafe_or_wrong_are_refused(session, notes):
    private = P256.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    unfit = [
        *(None, [], {}, 1, [[SECRET]], [None], {"keys": 1}, [SECRET] * 33, "x" * 31, {"secret": 1}),
        *(private.decode(), pem(RSA)[:200], pem(RSA) + pem(P256), "-----BEGIN CERTIFICATE-----"),
        *(pem(rsa.generate_private_key(65537, 1024)), pem(ec.generate_private_key(ec.SECP384R1()))),
        *(pem(ed25519.Ed25519PrivateKey.generate()), {"kty": "oct", "k": "c2hvcnQ"}, {"kty": "RSA"}),
        *({"secret": pem(RSA)}, json.dumps(jwk(RSA)), pem(RSA).split("-----")[2], f"{ISSUER}/.well-known/jwks.json"),
        *(jwk(RSA, e="AQ"), jwk(RSA, alg="HS256"), jwk(RSA, d="AQAB"), {"secret": SECRET, "alg": "none"}),
        *(jwk(P256, x=jwk(P256)["y"]), jwk(P256, y="!"), jwk(P256, crv="P-384"), jwk(P256, use="enc")),
    ]
    others = [{"roles": []}, {"roles": None}, {"anonymous_role": "anon"}, {"audience": 1}, {"jwks_uri": "x"}]
    for options in [{"keys": keys} for keys in unfit] + others:
        with pytest.raises(psycopg.errors.InvalidParameterValue):
            replace_issuer(session, **options)
    with pytest.raises(psycopg.errors.UndefinedObject):
        replace_issuer(session, roles=["nobody"])


def test_a_secret_is_shown_nowhere(cluster, database, session, notes):
    def call(name, **options):
        return f"SELECT trickle.create_token_issuer('{name}', '{json.dumps({'roles': ['anon']} | options)}')"

    maker = database.connect()
    shown = []
    for statement in (
        call("b", keys="swordfish"),
        call("app", keys=SECRET),
        call("b", keys=SECRET, typo=1),
        f"DO $$ BEGIN {call('b', keys='swordfish').replace('SELECT', 'PERFORM')}; END $$",
    ):
        with pytest.raises(psycopg.Error) as raised:
            maker.execute(statement)
        shown.append(raised.value.diag.message_primary)
    maker.execute(call("b", keys={"secret": SECRET, "kid": "k"}))
    session.execute("ANALYZE trickle_store.token_issuer")
    for view in ("pg_stat_activity", "pg_statistic", "trickle.token_issuers", "trickle.audit_log"):
        shown += session.rows(f"SELECT v::text FROM {view} v")
    shown += [cluster.log.read_text(), cluster.run("pg_dump", database.dsn).stdout]
    assert "swordfish" not in str(shown)
    assert session.value("SELECT keys FROM trickle.token_issuers WHERE name = 'b'") == [{"alg": "HS256", "kid": "k"}]
    session.execute("SELECT trickle.drop_token_issuer('b')")
    actions = session.rows("SELECT action FROM trickle.audit_log WHERE target = 'b' ORDER BY id")
    assert actions == [("create_token_issuer",), ("drop_token_issuer",)]


def test_a_url_names_the_database_if_several_have_issuers(cluster, database, web, notes, follow):
    with cluster.scratch_database() as other:
        session = other.connect()
        set_up(session)
        session.execute(f"INSERT INTO note VALUES (4, '{ANN}')")
        assert follow(token(), database=database.name).next() == [1]
        assert follow(token(), database=other.name).next() == [1, 4]
        assert is_refused(web, token()) and is_refused(web, token(), database="postgres")
        session.execute("SELECT trickle.drop_token_issuer('app')")
        until(lambda: outcome(web, token()) == [1])
        create_issuer(session)
    until(lambda: outcome(web, token()) == [1])


def test_the_database_is_found_after_a_restart_and_a_rename(new_cluster):
    cluster = new_cluster({"trickle.http_port": free_port()})
    database = cluster.create_database()
    set_up(database.connect())
    database.close()
    cluster.restart()
    web = Web(cluster.settings["trickle.http_port"]).wait_until_listening()
    assert outcome(web, token()) == [1]
    cluster.database().connect().execute(f"ALTER DATABASE {database.name} RENAME TO renamed")
    until(lambda: outcome(web, token(), database="renamed") == [1])
    assert is_refused(web, token(), database=database.name)
