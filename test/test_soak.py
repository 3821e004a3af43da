"""A few rounds of `make soak`."""

from contextlib import ExitStack

import pytest

from soak.run import Soak, settings
from support import Cluster


@pytest.mark.slow
def test_everything_matches_after_each_kind_of_mishap():
    with Cluster(settings()) as cluster, ExitStack() as servers:
        soak = Soak(cluster, servers, seed=1)
        soak.run(seconds=1, report=print)
    for deed in ("restart", "kill", "terminate_workers", "crash_destination"):
        assert soak.done[deed] > 0
