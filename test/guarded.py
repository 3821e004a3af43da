"""Servers that demand TLS and a login. Each yields the ways to reach it, as a url and a user mapping's options."""

import base64
from contextlib import ExitStack, contextmanager

from support import Cluster
from support.nkeys import NKey
from support.services import NatsServer, RedisServer, free_port
from support.tls import https_front

PASSWORD = "correct horse"


@contextmanager
def guarded_postgres(files, _):
    port = free_port()
    tls = {
        "ssl": "on",
        "ssl_cert_file": files["server.crt"],
        "ssl_key_file": files["server.key"],
        "ssl_ca_file": files["ca.crt"],
    }
    with Cluster({"listen_addresses": "127.0.0.1", "port": port, "shared_preload_libraries": "", **tls}) as server:
        with server.database().connect() as admin:
            admin.execute(f"CREATE ROLE me LOGIN PASSWORD '{PASSWORD}'; CREATE ROLE client LOGIN IN ROLE me")
            admin.execute("ALTER DATABASE postgres OWNER TO me")
        (server.data / "pg_hba.conf").write_text(
            "local all all trust\nhostssl all me all scram-sha-256\nhostssl all client all cert"
        )
        server.restart()
        yield [
            (f"postgresql://localhost:{port}/postgres", login)
            for login in ({"user": "me", "password": PASSWORD}, {"user": "client", **client_of(files)})
        ]


def client_of(files):
    return {"cert_file": files["client.crt"], "key_file": files["client.key"]}


@contextmanager
def guarded_redis(files, _):
    port = free_port()
    tls = ["--tls-port", port, "--tls-cert-file", files["server.crt"], "--tls-key-file", files["server.key"]]
    users = ["--user", "me", "on", f">{PASSWORD}", "~*", "+@all", "-@dangerous"]
    with RedisServer(*tls, "--tls-ca-cert-file", files["ca.crt"], "--requirepass", f"{PASSWORD}!", *users):
        logins = [{"user": "me", "password": PASSWORD}, {"password": f"{PASSWORD}!"}]
        yield [(f"rediss://localhost:{port}/2", {**login, **client_of(files)}) for login in logins]


@contextmanager
def guarded_nats(files, _):
    kinds = ("operator", "account", "account", "user")
    operator, system, account, user = (NKey(files.folder / f"nkey{i}", kind) for i, kind in enumerate(kinds))
    unlimited = dict.fromkeys(("subs", "data", "payload"), -1)
    limits = {**unlimited, **dict.fromkeys(("conn", "disk_storage", "streams"), -1)}
    accounts = (
        f"{system.public}: {operator.jwt_for(system)}, {account.public}: {operator.jwt_for(account, limits=limits)}"
    )
    settings = {
        f'authorization {{ users = [{{user: me, password: "{PASSWORD}"}}, {{nkey: {user.public}}}] }}': [
            {"user": "me", "password": PASSWORD},
            {"nkey": user.public, "nkey_seed": user.seed},
        ],
        f'authorization {{ token: "{PASSWORD}" }}': [{"token": PASSWORD}],
        f"operator: {operator.jwt_for(operator)}\nsystem_account: {system.public}\n"
        f"resolver: MEMORY\nresolver_preload: {{ {accounts} }}": [
            {"jwt": account.jwt_for(user, **unlimited), "nkey_seed": user.seed}
        ],
    }
    tls = [
        "--tlsverify",
        "--tlscacert",
        files["ca.crt"],
        "--tlscert",
        files["server.crt"],
        "--tlskey",
        files["server.key"],
    ]
    with ExitStack() as servers:
        ways = []
        for text, logins in settings.items():
            (file := files.folder / "nats.conf").write_text(text)
            port = servers.enter_context(NatsServer(*tls, "--config", file)).port
            ways += [(f"tls://localhost:{port}", {**login, **client_of(files)}) for login in logins]
        yield ways


@contextmanager
def guarded_opensearch(files, open_server):
    headers = {f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}", f"Bearer {PASSWORD}"}
    with https_front(files, open_server.port, headers) as port:
        logins = [{"user": "me", "password": PASSWORD}, {"token": PASSWORD}, client_of(files)]
        yield [(f"https://localhost:{port}", login) for login in logins]


GUARDED = {"postgres": guarded_postgres, "redis": guarded_redis, "nats": guarded_nats, "opensearch": guarded_opensearch}
