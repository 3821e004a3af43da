
-- What the made-up release of test_updates.py changes: one of each kind of thing that an update script does.

CREATE TABLE trickle_store.rehearsal (stream_table oid PRIMARY KEY);
CREATE FUNCTION trickle.rehearsal() RETURNS bigint
LANGUAGE sql STABLE RETURN (SELECT count(*) FROM trickle.stream_tables);
COMMENT ON VIEW trickle.sources IS 'rehearsed';
CREATE INDEX history_by_refresh ON trickle_store.history (refresh_id);
