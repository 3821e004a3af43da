"""A short run of the query fuzzer; `make fuzz` does long ones."""

import pytest

from fuzz.campaign import Campaign
from fuzz.fresh import Fresh
from fuzz.replay import Replayed
from fuzz.rollups import Frozen
from fuzz.runner import Subject
from fuzz.server import CLUSTER_SETTINGS


@pytest.mark.slow
@pytest.mark.parametrize(
    "subject, seed, queries, share",
    [(Subject, 400, 250, 3), (Replayed, 200, 100, 3), (Frozen, 300, 200, 10), (Fresh, 500, 100, 3)],
    ids=["refreshed", "replayed", "frozen", "fresh"],
)
def test_random_queries_equal_their_stream_tables(new_cluster, subject, seed, queries, share):
    campaign = Campaign(seed=seed, queries=queries, subject=subject, shrink_seconds=10, wrong_answers=1)
    failures = [text for _, text in campaign.run(new_cluster(CLUSTER_SETTINGS).database().dsn)]
    print(campaign.summary(), *failures, sep="\n\n")
    assert not failures
    # A generator of invalid or empty queries would pass without testing anything.
    assert sum(outcome.changed for outcome in campaign.outcomes) > campaign.queries / share
