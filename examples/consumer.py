#!/usr/bin/env python3
"""Prints a stream's changes as lines of JSON: consumer.py DSN STREAM GROUP

Run several, and one works while the others stand by. After a crash, the changes that were not acknowledged come
again, with the same change_id.
"""

import sys
import time
import uuid
from typing import Any

import psycopg

LEASE = "SELECT trickle.acquire_lease(%s, %s, %s, '5s')"
READ = "SELECT stream_position, ordinal, is_last, to_json(r)::text FROM trickle.read_stream(%s, %s, %s, 1000, %s, %s) r"
LEASE_LOST = "TK040"


def consume(connection: psycopg.Connection[Any], stream: str, group: str, holder: str) -> None:
    """Returns once it does not have the lease."""
    token, after = None, (None, None)
    while True:
        # Asking again renews it. Another token is another lease, under which reading starts at the checkpoint.
        ((renewed,),) = connection.execute(LEASE, (stream, group, holder))
        if renewed is None or token not in (None, renewed):
            return
        token, finished = renewed, None
        rows = connection.execute(READ, (stream, group, token, *after)).fetchall()
        for position, ordinal, is_last, change in rows:
            print(change)
            after = (position, ordinal)
            finished = position if is_last else finished
        sys.stdout.flush()
        if finished is not None:
            connection.execute("SELECT trickle.ack_stream(%s, %s, %s, %s)", (stream, group, token, finished))
        if not rows:
            connection.execute("SELECT trickle.wait_for_stream(%s, %s, '1s')", (stream, group))


def main(dsn: str, stream: str, group: str) -> None:
    holder = str(uuid.uuid4())
    with psycopg.connect(dsn, autocommit=True) as connection:
        while True:
            try:
                consume(connection, stream, group, holder)
            except psycopg.Error as error:
                if error.sqlstate != LEASE_LOST:
                    raise
            time.sleep(0.5)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
