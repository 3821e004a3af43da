"""Ways to crash a cluster. Each is given a process of the server, and returns once the server has recovered."""

import os
import select
import signal
from contextlib import suppress

from .cluster import Cluster
from .processes import adopting_orphans, children_of, title_of
from .waiting import until


def postmaster_of(cluster: Cluster) -> int:
    return int((cluster.data / "postmaster.pid").read_text().split()[0])


def kill_process(cluster: Cluster, pid: int) -> None:
    """The postmaster ends all the others, and starts anew."""

    def recoveries() -> int:
        return cluster.log.read_bytes().count(b"all server processes terminated; reinitializing")

    before = recoveries()
    postmaster = postmaster_of(cluster)
    # Stopped, it cannot free the process id for someone else.
    os.kill(postmaster, signal.SIGSTOP)
    os.waitid(os.P_PID, postmaster, os.WSTOPPED)
    children = children_of(postmaster)
    # A janitor, for one, may have finished since it was chosen.
    victims = [pid] if pid in children else []
    for victim in victims:
        os.kill(victim, signal.SIGKILL)
    os.kill(postmaster, signal.SIGCONT)
    with suppress(TimeoutError):
        until(lambda: recoveries() > before, 10 * len(victims))
    if recoveries() > before:
        cluster.wait_until_ready()
    else:
        kill_everything(cluster, pid)


def kill_postmaster(cluster: Cluster, _: object) -> None:
    """The others go on until they notice. One that never did would keep the server from starting, and so could one
    that crashed on its way out, with a lock held."""
    postmaster = postmaster_of(cluster)
    os.kill(postmaster, signal.SIGSTOP)
    os.waitid(os.P_PID, postmaster, os.WSTOPPED)
    orphans = {title_of(pid): os.pidfd_open(pid) for pid in children_of(postmaster)}
    with adopting_orphans():
        os.kill(postmaster, signal.SIGKILL)
        os.waitid(os.P_PID, postmaster, os.WEXITED | os.WNOWAIT)
    faults = []
    for title, handle in orphans.items():
        if not select.select([handle], [], [], 20)[0]:
            signal.pidfd_send_signal(handle, signal.SIGKILL)
        end = os.waitid(os.P_PIDFD, handle, os.WEXITED)
        if end and end.si_code != os.CLD_EXITED:
            faults.append((title, signal.Signals(end.si_status).name))
        os.close(handle)
    cluster.stop()
    cluster.start()
    assert not faults, "these processes outlived the postmaster, or crashed"


def kill_everything(cluster: Cluster, _: object) -> None:
    cluster.kill()
    cluster.start()


KILLS = [kill_process, kill_postmaster, kill_everything]
