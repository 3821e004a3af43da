#!/usr/bin/env python3
"""A worker that prints a stream's changes as lines of JSON: consumer.py DSN STREAM GROUP

Start it several times. If the group has partitions, the workers share them; if not, one works and the others stand by.
What a worker has not acknowledged when it dies comes again, with the same change_id. With several hosts and
target_session_attrs=read-write in the DSN, it follows a failover.
"""

import json
import sys
import time
import uuid
from typing import Any

import psycopg

READ = "SELECT to_json(r) FROM trickle.read_stream(%s, %s, %s, 1000, %s, %s) r"
LEASE_LOST = "TK040"


def handle(change: dict[str, Any]) -> None:
    """Your work goes here, and has to end before the lease does. A ValueError blames the change itself."""
    if (change["new"] or {}).get("payload") == "poison":
        raise ValueError("the payload is poison")
    print(json.dumps(change), flush=True)


class Worker:
    def __init__(self, stream: str, group: str) -> None:
        self.names = (stream, group)
        self.holder = str(uuid.uuid4())
        self.last_change_id: str | None = None

    def run(self, connection: psycopg.Connection[Any]) -> None:
        def call(function: str, *arguments: object) -> Any:
            places = ", %s" * len(arguments)
            ((result,),) = connection.execute(f"SELECT trickle.{function}(%s, %s{places})", (*self.names, *arguments))
            return result

        token, after = None, (None, None)
        while True:
            # Asking again renews the lease. Another token is another share, which is read from its checkpoint.
            renewed = call("acquire_lease", self.holder, "10s", self.last_change_id)
            if renewed != token:
                token, after = renewed, (None, None)
            if token is None:
                time.sleep(0.5)
                continue
            finished, renew_at = None, time.monotonic() + 1
            page = connection.execute(READ, (*self.names, token, *after)).fetchall()
            for (change,) in page:
                try:
                    handle(change)
                except ValueError as error:
                    call("reject_change", token, change["change_id"], str(error))
                self.last_change_id = change["change_id"]
                after = (change["stream_position"], change["ordinal"])
                finished = change["stream_position"] if change["is_last"] else finished
                # The rest of the page is read again, so that slow work does not outlast the lease.
                if time.monotonic() > renew_at:
                    break
            if finished is not None:
                call("ack_stream", token, finished)
            if not page:
                call("wait_for_stream", "1s", token)


def main(dsn: str, stream: str, group: str) -> None:
    worker = Worker(stream, group)
    while True:
        try:
            with psycopg.connect(dsn, autocommit=True) as connection:
                worker.run(connection)
        except psycopg.Error as error:
            # A server that is gone or going has no SQLSTATE to give, or one of class 57.
            if error.sqlstate and error.sqlstate != LEASE_LOST and not error.sqlstate.startswith("57"):
                raise
            print(error, file=sys.stderr)
            time.sleep(0.5)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
