"""Ways to crash a cluster. Each is given a process of the server, and returns once the server has recovered."""

import os
import select
import signal
from contextlib import suppress

from .cluster import Cluster
from .processes import children_of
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
    """The others go on until they notice. One that never did would keep the server from starting."""
    postmaster = postmaster_of(cluster)
    os.kill(postmaster, signal.SIGSTOP)
    os.waitid(os.P_PID, postmaster, os.WSTOPPED)
    orphans = {pid: os.pidfd_open(pid) for pid in children_of(postmaster)}
    os.kill(postmaster, signal.SIGKILL)
    survivors = []
    for pid, handle in orphans.items():
        if not select.select([handle], [], [], 20)[0]:
            survivors.append(pid)
            signal.pidfd_send_signal(handle, signal.SIGKILL)
        os.close(handle)
    assert not survivors, "these processes outlived the postmaster"
    cluster.stop()
    cluster.start()


def kill_everything(cluster: Cluster, _: object) -> None:
    cluster.kill()
    cluster.start()


KILLS = [kill_process, kill_postmaster, kill_everything]
