"""A throwaway Patroni cluster with synchronous replication, on loopback."""

import json
import os
import signal
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from psycopg.conninfo import make_conninfo

from .cluster import Installation, Settings
from .processes import children_of
from .services import LOOPBACK, Service, free_port


class Etcd(Service):
    def command(self) -> Sequence[object]:
        client, peer = (f"http://{LOOPBACK}:{port}" for port in (self.port, free_port()))
        urls = {
            "listen-client": client,
            "advertise-client": client,
            "listen-peer": peer,
            "initial-advertise-peer": peer,
        }
        return [
            "etcd",
            "--enable-v2",
            f"--initial-cluster=default={peer}",
            *(f"--{k}-urls={v}" for k, v in urls.items()),
        ]


class Node(Service):
    """Patroni, whose port is that of its REST API, and the server that it runs."""

    def __init__(self, name: str, etcd: Etcd, settings: Settings) -> None:
        super().__init__()
        self.name, self.server_port = name, free_port()
        parameters: dict[str, object] = {"wal_keep_size": "1GB", **settings}
        shared = {
            "ttl": 6,
            "loop_wait": 1,
            "retry_timeout": 2,
            "synchronous_mode": True,
            "synchronous_mode_strict": True,
            "ignore_slots": [{"plugin": "trickle"}],
            "postgresql": {"use_pg_rewind": True, "parameters": parameters},
        }
        server, api = (f"{LOOPBACK}:{port}" for port in (self.server_port, self.port))
        configuration = {
            "scope": "trickle",
            "name": name,
            "restapi": {"listen": api, "connect_address": api},
            "etcd": {"host": f"{LOOPBACK}:{etcd.port}"},
            "bootstrap": {"dcs": shared, "initdb": ["data-checksums", {"auth": "trust"}, {"encoding": "UTF8"}]},
            "watchdog": {"mode": "off"},
            "postgresql": {
                "listen": server,
                "connect_address": server,
                "data_dir": str(self.folder / "data"),
                "bin_dir": str(Installation.exported().bindir),
                "pgpass": str(self.folder / "pgpass"),
                "authentication": {"superuser": {"username": "postgres"}, "replication": {"username": "postgres"}},
                "parameters": {"unix_socket_directories": str(self.folder)},
                "basebackup": {"checkpoint": "fast"},
            },
        }
        (self.folder / "patroni.yml").write_text(json.dumps(configuration))

    def command(self) -> Sequence[object]:
        return ["env", f"HOME={self.folder}", "patroni", "patroni.yml"]

    def ask(self, path: str, body: object = None) -> str:
        """Empty unless the answer is a success."""
        data = None if body is None else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), opener.open(f"http://{LOOPBACK}:{self.port}/{path}", data, 60) as answer:
            return str(answer.read().decode())
        return ""

    def kill(self) -> None:
        """As if the machine had gone. Patroni starts the server as a daemon."""
        super().kill()
        lock = self.folder / "data/postmaster.pid"
        with suppress(FileNotFoundError, ProcessLookupError):
            postmaster = int(lock.read_text().split()[0])
            os.kill(postmaster, signal.SIGSTOP)
            for pid in (*children_of(postmaster), postmaster):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            lock.unlink()
            (self.folder / f".s.PGSQL.{self.server_port}.lock").unlink()


def primary_dsn(nodes: Sequence[Node]) -> str:
    places: dict[str, Any] = {
        "host": ",".join(LOOPBACK for _ in nodes),
        "port": ",".join(str(node.server_port) for node in nodes),
    }
    return make_conninfo(user="postgres", target_session_attrs="read-write", connect_timeout=2, **places)
