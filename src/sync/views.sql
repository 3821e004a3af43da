
-- Watching syncs. A role sees those of the streams that it may read.

CREATE FUNCTION trickle_store.capabilities(wrapper oid) RETURNS text[]
LANGUAGE c STABLE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_capabilities';

CREATE VIEW trickle.destinations AS
SELECT
    fdwname AS wrapper,
    trickle_store.capabilities(oid) AS capabilities
FROM pg_catalog.pg_foreign_data_wrapper
WHERE pg_catalog.starts_with(fdwoptions[1], 'trickle_destination=');
COMMENT ON VIEW trickle.destinations IS 'each kind of destination that is installed, and what it can do';

CREATE VIEW trickle_store.visible_generation AS
SELECT
    g.id,
    g.stream_name,
    g.owner,
    g.state,
    g.reason,
    g.poison_change,
    g.acknowledged_position,
    g.queued_transactions,
    g.lag,
    n.number,
    n.failure_count,
    n.written_at,
    n.reconciled_at,
    n.difference_count,
    g.reader_options ->> 'name' AS name,
    coalesce(s.srvname, (g.reader_options ->> 'server')::name) AS server,
    (g.reader_options -> 'is_staged')::boolean AS is_staged,
    g.reader_options -> 'options' AS options,
    n.targets ->> 'fingerprint' AS fingerprint,
    c.snapshot_id <> 0 OR c.later_snapshot_id <> 0
    OR EXISTS (SELECT 1 FROM trickle_control.insertion AS i WHERE i.stream = g.stream AND i.group_id = g.id)
        AS is_in_snapshot,
    pg_catalog.pg_has_role(g.owner::oid, 'USAGE') AS is_own,
    CASE WHEN pg_catalog.pg_has_role(g.owner::oid, 'USAGE') THEN g.error END AS error
FROM trickle_store.visible_group AS g
LEFT JOIN trickle_control.generation AS n ON g.id = n.group_id
LEFT JOIN trickle_control.checkpoint AS c ON g.id = c.group_id
LEFT JOIN pg_catalog.pg_foreign_server AS s ON n.server = s.oid
WHERE g.reader = 'SYNC';

CREATE VIEW trickle.syncs WITH (security_barrier) AS
SELECT
    l.name,
    l.stream_name AS stream,
    l.server,
    l.state AS status,
    l.reason,
    r.state AS rebuild_status,
    r.reason AS rebuild_reason,
    coalesce(l.poison_change, r.poison_change) AS poison_change_id,
    coalesce(l.error, r.error) AS last_error,
    l.failure_count,
    l.number AS generation,
    l.fingerprint AS mapping_fingerprint,
    l.options,
    l.owner,
    l.is_in_snapshot,
    l.acknowledged_position,
    l.queued_transactions,
    l.lag,
    l.written_at AS last_written_at,
    l.reconciled_at AS last_reconciled_at,
    CASE WHEN l.reconciled_at IS NOT NULL THEN l.difference_count END AS last_difference_count
FROM trickle_store.visible_generation AS l
LEFT JOIN trickle_store.visible_generation AS r ON l.name = r.name AND r.is_staged
WHERE NOT l.is_staged;
COMMENT ON VIEW trickle.syncs IS 'each sync, how far it is, and what has stopped it';

GRANT SELECT ON trickle.destinations, trickle.syncs TO public;
