"""Changes that are far larger than trickle.refresh_memory go through files, and give the same rows."""

import pytest

from support.checks import StreamTable

ROWS = 12_000
QUERIES = {
    "filter": "SELECT id, label FROM a WHERE id % 5 <> 0",
    "duplicates": "SELECT link % 3000 AS link FROM a UNION ALL SELECT link % 10 FROM b",
    "join": "SELECT a.id, a.label, b.label AS other FROM a JOIN b ON b.id = a.link",
    "three_way_join": "SELECT a.id, b.link, c.label FROM a JOIN b ON b.id = a.link JOIN c ON c.id = b.link",
    "self_join": "SELECT x.id, y.label FROM a x JOIN a y ON y.id = x.link",
    "fold": "SELECT link / 2 AS pair, count(*), avg(id), min(label), max(id) FROM a GROUP BY 1",
    "distinct": "SELECT DISTINCT label FROM a",
    "fold_of_join": "SELECT b.label, sum(a.id) FROM a JOIN b ON b.id = a.link GROUP BY 1",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, mode", [*((name, "DIFFERENTIAL") for name in QUERIES), ("duplicates", "FULL"), ("join", "FULL")]
)
def test_spilled_refresh(cluster, session, name, mode):
    def rows(first, last):
        return f"SELECT n AS id, n * 7 % {ROWS} AS link, md5(n::text) AS label FROM generate_series({first}, {last}) n"

    for source in "abc":
        session.execute(f"CREATE TABLE {source} AS {rows(1, ROWS)}; ALTER TABLE {source} ADD PRIMARY KEY (id)")
    table = StreamTable(session, "spilled", QUERIES[name], refresh_mode=mode)
    for source in "abc":
        # The first two cancel out, across the files.
        session.execute(
            f"""UPDATE {source} SET link = -link WHERE id % 2 = 0; UPDATE {source} SET link = -link WHERE id % 2 = 0;
                UPDATE {source} SET link = link + 1, label = upper(label) WHERE id % 3 > 0;
                DELETE FROM {source} WHERE id % 7 = 0; INSERT INTO {source} {rows(-3000, 0)}"""
        )

    files = []
    session.add_notice_handler(lambda notice: files.append(notice.message_primary.startswith("temporary file")))
    session.execute(
        """SELECT set_config(name, min_val, false) FROM pg_settings WHERE name = 'trickle.refresh_memory';
           SET work_mem = '256MB'; SET log_temp_files = 0; SET client_min_messages = log"""
    )
    table.follow(mode)
    assert any(files)
