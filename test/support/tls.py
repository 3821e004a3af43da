"""Certificates for a test's own servers, and a TLS front for OpenSearch, whose security plug-in conda-forge lacks."""

import http.client
import shutil
import ssl
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from .services import LOOPBACK


class Certificates:
    """The files NAME.crt and NAME.key: ca signs server, which is for localhost, and client; stranger signs nothing."""

    def __init__(self, owner: Path) -> None:
        self.folder = Path(tempfile.mkdtemp())
        signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE", "-addext"]
        extras: dict[str, list[str]] = {
            "ca": [],
            "stranger": [],
            "server": [*signed, "subjectAltName=DNS:localhost"],
            "client": signed[:-1],
        }
        for name, extra in extras.items():
            command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2".split()
            files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
            subprocess.run([*command, *files, *extra], cwd=self.folder, check=True, capture_output=True)
        for path in (self.folder, *self.folder.iterdir()):
            shutil.chown(path, owner.stat().st_uid, owner.stat().st_gid)

    def __getitem__(self, name: str) -> str:
        return str(self.folder / name)


@contextmanager
def https_front(certificates: Certificates, port: int, authorizations: set[str]) -> Iterator[int]:
    """Passes on the requests that have one of these headers, or a client's certificate. Yields its own port."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def forward(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = 401, b'{"error": "Unauthorized"}'
            if self.headers.get("Authorization") in authorizations or self.connection.getpeercert():
                with closing(http.client.HTTPConnection(LOOPBACK, port)) as behind:
                    signed = {name: value for name, value in self.headers.items() if name.startswith("webhook-")}
                    behind.request(self.command, self.path, body, {"Content-Type": "application/json", **signed})
                    response = behind.getresponse()
                    status, answer = response.status, response.read()
            self.wfile.write(f"HTTP/1.1 {status} -\r\nContent-Length: {len(answer)}\r\n\r\n".encode() + answer)

        do_GET = do_PUT = do_POST = do_DELETE = forward

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificates["ca.crt"])
    context.load_cert_chain(certificates["server.crt"], certificates["server.key"])
    context.verify_mode = ssl.CERT_OPTIONAL
    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as front:
        front.socket = context.wrap_socket(front.socket, server_side=True)
        threading.Thread(target=front.serve_forever, args=(0.05,)).start()
        try:
            yield front.server_address[1]
        finally:
            front.shutdown()
