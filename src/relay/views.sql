
-- Watching streams. A role sees those that it may read, and a viewer all.

CREATE FUNCTION trickle_store.group_status(
    group_id oid,
    OUT state text,
    OUT reason text,
    OUT delivered_position bigint,
    OUT acknowledged_position bigint,
    OUT transactions bigint,
    OUT changes bigint,
    OUT bytes bigint,
    OUT oldest timestamptz
)
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_group_status';

CREATE VIEW trickle_store.visible_stream AS
SELECT
    c.oid AS stream,
    c.relname::text COLLATE pg_catalog."default" AS name,
    c.relowner AS owner,
    pg_catalog.pg_has_role(c.relowner, 'USAGE') AS is_own
FROM trickle_control.stream AS s
INNER JOIN pg_catalog.pg_class AS c ON s.stream = c.oid
WHERE trickle_store.is_granted_select(c.oid) OR trickle_store.admin_role() IS NOT NULL;

CREATE VIEW trickle_store.visible_group WITH (security_barrier) AS
SELECT
    g.id,
    v.stream,
    v.name AS stream_name,
    v.is_own,
    c.name COLLATE pg_catalog."default" AS name,
    coalesce(nullif(c.owner, 0), v.owner)::regrole AS owner,
    g.start,
    -- Keys are values from rows.
    CASE WHEN trickle_store.is_granted_select(v.stream) THEN g.options ELSE g.options - 'keys' END AS options,
    g.handler,
    CASE WHEN c.kind = 'SYNC' THEN c.kind END AS reader,
    g.reader_options,
    g.poison_change,
    -- It can quote rows.
    CASE WHEN v.is_own OR pg_catalog.pg_has_role(nullif(c.owner, 0), 'USAGE') THEN g.error END AS error,
    c.reseed_count,
    c.reseed_reason,
    s.state,
    s.reason,
    s.delivered_position,
    s.acknowledged_position,
    s.transactions AS queued_transactions,
    s.changes AS queued_changes,
    s.bytes AS queued_bytes,
    greatest(pg_catalog.clock_timestamp() - s.oldest, interval '0') AS lag
FROM trickle_control.consumer_group AS g
INNER JOIN trickle_store.consumer AS c ON g.id = c.id
INNER JOIN trickle_store.visible_stream AS v ON c.leader = v.stream
CROSS JOIN LATERAL trickle_store.group_status(g.id) AS s;

CREATE VIEW trickle.streams WITH (security_barrier) AS
SELECT
    v.name AS stream,
    CASE WHEN p.stream IS NULL THEN 'RESTORED' WHEN p.error IS NOT NULL THEN 'ERROR' ELSE 'ACTIVE' END AS status,
    s.tables::regclass[] AS tables,
    s.publication,
    s.resume_window,
    p.epoch,
    p.head AS head_position,
    p.retained_after AS retained_after_position,
    p.error AS last_error,
    v.owner::regrole AS owner
FROM trickle_control.stream AS s
INNER JOIN trickle_store.visible_stream AS v ON s.stream = v.stream
LEFT JOIN trickle_control.progress AS p ON s.stream = p.stream;
COMMENT ON VIEW trickle.streams IS 'each stream, and the positions that it keeps';

CREATE VIEW trickle.groups WITH (security_barrier) AS
SELECT
    g.stream_name AS stream,
    g.name AS group_name,
    g.state AS status,
    g.reason,
    g.start,
    g.options,
    g.owner,
    CASE WHEN l.expires_at > pg_catalog.clock_timestamp() THEN l.holder END AS lease_holder,
    CASE WHEN l.expires_at > pg_catalog.clock_timestamp() THEN l.expires_at END AS lease_expires_at,
    g.acknowledged_position,
    g.queued_transactions,
    g.lag,
    c.snapshot_id <> 0 OR c.later_snapshot_id <> 0 AS is_in_snapshot,
    c.format_version,
    c.system_identifier,
    c.database AS database_oid,
    c.instance_id,
    c.timeline,
    c.slot,
    c.plugin,
    c.tables_fingerprint,
    c.mapping_fingerprint,
    c.generation
FROM trickle_store.visible_group AS g
LEFT JOIN trickle_control.checkpoint AS c ON g.id = c.group_id
LEFT JOIN trickle_control.lease AS l ON g.id = l.group_id
WHERE g.handler IS NULL AND g.reader IS NULL;
COMMENT ON VIEW trickle.groups IS 'each group of a stream, with its lease and its checkpoint';

CREATE VIEW trickle.transformations WITH (security_barrier) AS
SELECT
    name,
    stream_name AS stream,
    handler,
    state AS status,
    reason,
    poison_change AS poison_change_id,
    CASE WHEN is_own THEN error END AS last_error,
    options,
    owner,
    acknowledged_position,
    queued_transactions,
    lag
FROM trickle_store.visible_group
WHERE handler IS NOT NULL;
COMMENT ON VIEW trickle.transformations IS 'each transformation, and what has stopped it';

CREATE VIEW trickle.quarantine WITH (security_barrier) AS
SELECT
    coalesce(g.reader_options ->> 'name', g.name) AS name,
    g.stream_name AS stream,
    r.change_id,
    r.stream_position,
    r.part::bigint + 1 AS part,
    r.error,
    r.found_at AS quarantined_at,
    r.changes,
    q.state = 'SUPERSEDED' AS is_superseded
FROM trickle_store.visible_group AS g
INNER JOIN trickle_control.quarantine AS q ON g.id = q.group_id
INNER JOIN trickle_control.quarantine_row AS r
    ON q.group_id = r.group_id AND q.stream_position = r.stream_position AND q.ordinal = r.ordinal AND q.part = r.part
WHERE q.state <> 'PAUSING'
    AND CASE WHEN g.reader IS NULL THEN g.is_own ELSE pg_catalog.pg_has_role(g.owner::oid, 'USAGE') END;
COMMENT ON VIEW trickle.quarantine IS 'what transformations and syncs have set aside';

GRANT SELECT ON trickle.streams, trickle.groups, trickle.transformations, trickle.quarantine TO public;
