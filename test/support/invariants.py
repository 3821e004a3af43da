"""Checks the invariants that the READMEs in src/ give: those of stored state here, and the rest in the server."""

import re
from pathlib import Path

from .database import Session

SETTINGS = {"trickle.check_invariants": "on"}
# What the server logs under that setting, or when a process has crashed.
IN_LOG = re.compile(rb".*(was terminated by signal|trickle invariant broken).*")
QUERY = Path(__file__).with_suffix(".sql").read_text()


def check_log(written: bytes) -> None:
    """A worker can crash, or break an invariant, without any statement of a test failing."""
    found = IN_LOG.search(written)
    assert not found, found[0]


def check_stored_state(session: Session) -> None:
    if session.value("SELECT to_regclass('trickle_relay.quarantine_row')"):
        broken = session.rows(QUERY)
        assert not broken, broken
