"""The keys and the signed claims by which NATS knows operators, accounts and users."""

import base64
import binascii
import json
import subprocess
from pathlib import Path

PREFIXES = {"operator": 14 << 3, "account": 0, "user": 20 << 3}
SEED = 18 << 3


def openssl(*arguments: object) -> bytes:
    return subprocess.check_output(["openssl", *map(str, arguments)])


def with_checksum(content: bytes) -> str:
    return base64.b32encode(content + binascii.crc_hqx(content, 0).to_bytes(2, "little")).decode().rstrip("=")


def segment(content: bytes) -> str:
    return base64.urlsafe_b64encode(content).decode().rstrip("=")


class NKey:
    def __init__(self, file: Path, kind: str) -> None:
        self.file, self.kind, prefix = file, kind, PREFIXES[kind]
        file.write_bytes(openssl("genpkey", "-algorithm", "ed25519", "-outform", "DER"))
        self.seed = with_checksum(bytes([SEED | prefix >> 5, (prefix & 31) << 3]) + file.read_bytes()[-32:])
        self.public = with_checksum(bytes([prefix]) + openssl("pkey", "-in", file, "-pubout", "-outform", "DER")[-32:])

    def jwt_for(self, subject: "NKey", **nats: object) -> str:
        claims = {
            "iat": 1,
            "iss": self.public,
            "sub": subject.public,
            "nats": {"type": subject.kind, "version": 2, **nats},
        }
        signed = ".".join(
            segment(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, claims)
        )
        (text := self.file.with_suffix(".txt")).write_text(signed)
        return f"{signed}.{segment(openssl('pkeyutl', '-sign', '-rawin', '-inkey', self.file, '-in', text))}"
