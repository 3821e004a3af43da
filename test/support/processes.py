"""Looks at processes, and kills a server the way a power cut would."""

import ctypes
import os
import re
import select
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def private_kilobytes(pid: int) -> int:
    (kilobytes,) = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes)


def title_of(pid: int) -> str:
    return f"{pid} " + Path(f"/proc/{pid}/cmdline").read_text().strip("\0 ")


@contextmanager
def adopting_orphans() -> Iterator[None]:
    """The children of a descendant that dies meanwhile become ours, so that we can learn how they end."""
    set_child_subreaper = 36
    ctypes.CDLL(None).prctl(set_child_subreaper, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).prctl(set_child_subreaper, 0)


def children_of(parent: int) -> list[int]:
    children = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            # The parent is the second field after the command's name, which may hold anything.
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == parent:
                children.append(int(stat.parent.name))
    return children


def kill_with_children(parent: int) -> None:
    """Sends SIGKILL to a child of ours and to its children, and waits until those have gone."""
    # Stopped, it can neither start a child that we would miss nor free a process id for someone else.
    os.kill(parent, signal.SIGSTOP)
    os.waitid(os.P_PID, parent, os.WSTOPPED)
    for child in children_of(parent):
        handle = os.pidfd_open(child)
        os.kill(child, signal.SIGKILL)
        select.select([handle], [], [])
        os.close(handle)
    os.kill(parent, signal.SIGKILL)
