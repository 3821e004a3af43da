"""A short run of the query fuzzer; `make fuzz` does long ones."""

from fuzz.campaign import Campaign
from fuzz.server import CLUSTER_SETTINGS


def test_random_queries_equal_their_stream_tables(new_cluster):
    campaign = Campaign(seed=1, queries=600, shrink_seconds=10, wrong_answers=1)
    failures = [text for _, text in campaign.run(new_cluster(CLUSTER_SETTINGS).database().dsn)]
    print(campaign.summary(), *failures, sep="\n\n")
    assert not failures
    # A generator of invalid or empty queries would pass without testing anything.
    assert sum(outcome.changed for outcome in campaign.outcomes) > campaign.queries / 3
