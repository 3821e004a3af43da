"""librdkafka's mock cluster, in this process, and a front that gives it TLS and SASL."""

import ctypes
import os
import socket
import ssl
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from .services import LOOPBACK, Proxy
from .tls import Certificates

# Requests and errors, by their numbers in Kafka's protocol.
PRODUCE, METADATA, SASL_HANDSHAKE, API_VERSIONS, INIT_PRODUCER_ID, SASL_AUTHENTICATE = 0, 3, 17, 18, 22, 36
OFFSET_COMMIT, OFFSET_FETCH, FIND_COORDINATOR = 8, 9, 10
UNKNOWN_TOPIC, NOT_LEADER, TIMED_OUT, TOO_LARGE, NOT_ENOUGH_REPLICAS, NOT_AUTHORIZED = 3, 6, 7, 10, 19, 29
GROUP_NOT_AUTHORIZED, CLUSTER_NOT_AUTHORIZED, OUT_OF_ORDER, NOT_AUTHENTICATED, INVALID_RECORD = 30, 31, 45, 58, 87
# The library's own, for which the mock closes the connection.
DISCONNECT = -195


class MockCluster:
    """Runs inside a `with` block. It creates a topic with four partitions, and keeps the last 5 MiB of each."""

    def __init__(self, brokers: int) -> None:
        self.brokers = range(1, brokers + 1)
        self._library = ctypes.CDLL("librdkafka.so.1")

    def _call(self, name: str, *arguments: object, returns: Any = ctypes.c_int) -> Any:
        function = self._library[f"rd_kafka_{name}"]
        function.restype = returns
        result = function(*arguments)
        return ctypes.c_void_p(result) if returns is ctypes.c_void_p else result

    def __enter__(self) -> Self:
        config = self._call("conf_new", returns=ctypes.c_void_p)
        self._call("conf_set", config, b"log_level", b"0", None, ctypes.c_size_t(0))
        self._client = self._call("new", 0, config, None, ctypes.c_size_t(0), returns=ctypes.c_void_p)
        self._cluster = self._call("mock_cluster_new", self._client, len(self.brokers), returns=ctypes.c_void_p)
        self.addresses: str = self._call("mock_cluster_bootstraps", self._cluster, returns=ctypes.c_char_p).decode()
        self._send_at_once()
        return self

    def _send_at_once(self) -> None:
        """As real brokers do. With Nagle's algorithm, the second of two answers would wait 40 ms."""
        ports = {int(address.rpartition(":")[2]) for address in self.addresses.split(",")}
        for number in map(int, os.listdir("/proc/self/fd")):
            # fromfd() would leak its copy of anything else.
            if not Path(f"/proc/self/fd/{number}").is_socket():
                continue
            with suppress(OSError), socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as own:
                if own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) and ports & {*own.getsockname()[1:2]}:
                    own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __exit__(self, *_: object) -> None:
        self._call("mock_cluster_destroy", self._cluster)
        self._call("destroy", self._client)

    def fail_next(self, *errors: int, request: int = PRODUCE) -> None:
        """Gives them to the next requests of that kind, in place of any that are left."""
        self._call("mock_clear_request_errors", self._cluster, request)
        array = (ctypes.c_int * len(errors))(*errors)
        self._call("mock_push_request_errors_array", self._cluster, request, ctypes.c_size_t(len(errors)), array)

    def fail_topic(self, topic: str, error: int) -> None:
        self._call("mock_topic_set_error", self._cluster, topic.encode(), error)

    def each_broker(self, action: str, *arguments: int) -> None:
        """set_down, set_up, or set_rtt with milliseconds."""
        for broker in self.brokers:
            assert self._call(f"mock_broker_{action}", self._cluster, broker, *arguments) == 0


def framed(data: bytes) -> bytes:
    return struct.pack(">i", len(data)) + data


def short_text(text: str) -> bytes:
    return struct.pack(">h", len(text)) + text.encode()


def requests_from(client: socket.socket) -> Iterator[bytes]:
    stream = client.makefile("rb")
    while request := stream.read(*struct.unpack(">i", stream.read(4))):
        yield request


class Front(Proxy):
    """Before a cluster of one broker, as localhost. It passes on one request at a time."""

    def pass_answers(self, client: socket.socket, server: socket.socket) -> None:
        """Each is passed on with its request."""

    def pass_requests(self, client: socket.socket, server: socket.socket) -> None:
        with suppress(struct.error):
            for request in requests_from(client):
                client.sendall(framed(self.forwarded(request, server)))

    def forwarded(self, request: bytes, server: socket.socket) -> bytes:
        server.sendall(framed(request))
        (size,) = struct.unpack(">i", server.recv(4, socket.MSG_WAITALL))
        kind, version = struct.unpack(">hh", request[:4])
        return self.amended(kind, version, server.recv(size, socket.MSG_WAITALL))

    def amended(self, kind: int, version: int, answer: bytes) -> bytes:
        far, near = LOOPBACK.encode() + struct.pack(">i", self.far_port), b"localhost" + struct.pack(">i", self.port)
        return answer.replace(far, near) if kind in (METADATA, FIND_COORDINATOR) else answer


class GuardedFront(Front):
    """It demands TLS, a client's certificate and SASL PLAIN."""

    def __init__(self, far_port: int, files: Certificates, user: str, password: str) -> None:
        super().__init__(far_port)
        self.login = f"\0{user}\0{password}".encode()
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=files["ca.crt"])
        self.context.load_cert_chain(files["server.crt"], files["server.key"])
        self.context.verify_mode = ssl.CERT_REQUIRED

    def pass_requests(self, client: socket.socket, server: socket.socket) -> None:
        with suppress(struct.error), self.context.wrap_socket(client, server_side=True) as secure:
            is_admitted = False
            for request in requests_from(secure):
                kind, number = struct.unpack(">h2x4s", request[:8])
                if kind == SASL_HANDSHAKE:
                    answer = number + struct.pack(">hi", 0, 1) + short_text("PLAIN")
                elif kind == SASL_AUTHENTICATE:
                    is_admitted = request.endswith(framed(self.login))
                    error = struct.pack(">h", 0 if is_admitted else NOT_AUTHENTICATED)
                    answer = number + error + short_text("" if is_admitted else "wrong password") + framed(b"")
                elif is_admitted or kind == API_VERSIONS:
                    answer = self.forwarded(request, server)
                else:
                    return
                secure.sendall(framed(answer))

    def amended(self, kind: int, version: int, answer: bytes) -> bytes:
        if kind == API_VERSIONS and version == 0:
            (count,) = struct.unpack(">i", answer[6:10])
            more = struct.pack(">i6h", count + 2, SASL_HANDSHAKE, 0, 1, SASL_AUTHENTICATE, 0, 0)
            return answer[:6] + more + answer[10:]
        return super().amended(kind, version, answer)
