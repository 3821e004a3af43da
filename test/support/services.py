"""Throwaway Redis, NATS, OpenSearch, webhook and PgBouncer servers, on loopback."""

import os
import pwd
import random
import shutil
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from psycopg.conninfo import make_conninfo

from .cluster import Cluster
from .database import Database
from .waiting import until

LOOPBACK = "127.0.0.1"


def free_port() -> int:
    """Below those that clients get, so that none takes it while its server is down."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind((LOOPBACK, random.SystemRandom().randrange(15000, 32000)))
            return int(probe.getsockname()[1])


class Service:
    """Runs inside a `with` block, and keeps its port and its files through a restart."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = list(arguments)
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="service."))
        self.log = self.folder / "log"
        self._process: subprocess.Popen[bytes] | None = None

    def command(self) -> Sequence[object]:
        raise NotImplementedError

    def is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.folder)

    def start(self) -> None:
        command = ["setpriv", "--pdeathsig", "KILL", *map(str, self.command())]
        as_owner: dict[str, Any] = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            for path in (self.folder, *self.folder.rglob("*")):
                os.chown(path, nobody.pw_uid, nobody.pw_gid, follow_symlinks=False)
            as_owner = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        with open(self.log, "ab") as log:
            self._process = process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self.folder, **as_owner
            )
        until(lambda: process.poll() is not None or self.is_ready(), 120)
        if process.poll() is not None:
            raise RuntimeError(f"{command[3]} did not start:\n{self.log.read_text(errors='replace')[-4000:]}")

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
        self._process = None


class Proxy:
    """Inside a `with` block, it passes connections on to a server's port, and keeps what the clients have sent."""

    def __init__(self, far_port: int) -> None:
        self.far_port, self.sent = far_port, b""
        self._sockets = [socket.create_server((LOOPBACK, 0))]
        self.port = self._sockets[0].getsockname()[1]

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        for each in self._sockets:
            with suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    def pass_requests(self, client: socket.socket, server: socket.socket) -> None:
        while data := client.recv(65536):
            self.sent += data
            server.sendall(data)

    def pass_answers(self, client: socket.socket, server: socket.socket) -> None:
        while data := server.recv(65536):
            client.sendall(data)

    def _accept(self) -> None:
        def until_closed(work: Any, *ends: socket.socket) -> None:
            with suppress(OSError):
                work(*ends)

        with suppress(OSError):
            while True:
                ends = self._sockets[0].accept()[0], socket.create_connection((LOOPBACK, self.far_port))
                self._sockets += ends
                for work in (self.pass_requests, self.pass_answers):
                    threading.Thread(target=until_closed, args=(work, *ends), daemon=True).start()


class RedisServer(Service):
    def command(self) -> Sequence[object]:
        return ["redis-server", "--bind", LOOPBACK, "--port", self.port, "--save", "", *self.arguments]


class NatsServer(Service):
    def command(self) -> Sequence[object]:
        program = shutil.which("nats-server") or "/usr/sbin/nats-server"
        return [program, "--addr", LOOPBACK, "--port", self.port, "--jetstream", "--store_dir", ".", *self.arguments]


class WebhookReceiver(Service):
    def command(self) -> Sequence[object]:
        return ["node", "webhook_receiver.js", os.environ["TRICKLE_WEBHOOK_VERIFIER"], self.port]

    def __enter__(self) -> Self:
        # Its user may be unable to read the checkout.
        shutil.copy(Path(__file__).with_name("webhook_receiver.js"), self.folder)
        return super().__enter__()


class PgBouncer(Service):
    """In transaction mode, and taking the cluster's backends in turn."""

    def __init__(self, cluster: Cluster, *settings: str) -> None:
        super().__init__()
        own = [f"listen_addr = {LOOPBACK}", f"listen_port = {self.port}", "unix_socket_dir =", "auth_type = any"]
        own += ["pool_mode = transaction", "server_round_robin = 1"]
        lines = ["[databases]", f"* = host={cluster.folder} user=postgres", "[pgbouncer]", *own, *settings, ""]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines))

    def command(self) -> Sequence[object]:
        return ["pgbouncer", "pgbouncer.ini"]

    def pool(self, database: Database) -> Database:
        return Database(database.name, make_conninfo(database.dsn, host=LOOPBACK, port=str(self.port)))


class OpenSearchServer(Service):
    """Its arguments are the JVM's. It has only the modules that a sync needs, and so starts sooner."""

    def __init__(self, *arguments: object, settings: Sequence[str] = ()) -> None:
        super().__init__(*arguments)
        self.prefix = Path(os.environ["TRICKLE_OPENSEARCH"])
        self.installed = self.prefix / "libexec/opensearch"
        for part in ("config", "modules/transport-netty4", "modules/reindex"):
            shutil.copytree(self.installed / part, self.folder / part)
        for part in ("bin", "lib", "plugins", "logs", "tmp"):
            (self.folder / part).mkdir()
        own = ["discovery.type: single-node", f"network.host: {LOOPBACK}", f"http.port: {self.port}"]
        own += [f"transport.port: {free_port()}", "cluster.routing.allocation.disk.threshold_enabled: false"]
        (self.folder / "config/opensearch.yml").write_text("\n".join([*own, *settings]))

    def command(self) -> Sequence[object]:
        properties = {"opensearch.path.home": ".", "opensearch.path.conf": "config", "java.io.tmpdir": "tmp"}
        return [
            self.prefix / "lib/jvm/bin/java",
            *self.arguments,
            *(f"-D{name}={self.folder / path}" for name, path in properties.items()),
            "-Dopensearch.distribution.type=tar",
            "-Dlog4j2.disable.jmx=true",
            f"-javaagent:{self.installed}/agent/opensearch-agent.jar",
            f"--class-path={self.installed}/lib/*",
            "org.opensearch.bootstrap.OpenSearch",
        ]
