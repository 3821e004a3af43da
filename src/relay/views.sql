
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
    -- Keys and conditions have values from rows.
    CASE
        WHEN trickle_store.is_granted_select(v.stream) THEN g.options ELSE g.options - 'keys' - 'where'
    END AS options,
    g.handler,
    CASE WHEN c.kind = 'SYNC' THEN c.kind END AS reader,
    g.reader_options,
    -- The id of a snapshot's row ends in its key.
    pg_catalog.regexp_replace(coalesce(g.poison_change, p.change_id), h.hidden, '') AS poison_change,
    -- It can quote rows.
    CASE
        WHEN v.is_own OR pg_catalog.pg_has_role(nullif(c.owner, 0), 'USAGE') THEN coalesce(p.error, g.error)
    END AS error,
    c.reseed_count,
    c.reseed_reason,
    s.state,
    pg_catalog.regexp_replace(s.reason, h.hidden, '') AS reason,
    s.delivered_position,
    s.acknowledged_position,
    s.transactions AS queued_transactions,
    s.changes AS queued_changes,
    s.bytes AS queued_bytes,
    greatest(pg_catalog.clock_timestamp() - s.oldest, interval '0') AS lag,
    CASE WHEN p.error IS NOT NULL THEN p.error_code WHEN g.error IS NOT NULL THEN g.error_code END AS error_code
FROM trickle_control.consumer_group AS g
INNER JOIN trickle_store.consumer AS c ON g.id = c.id
INNER JOIN trickle_store.visible_stream AS v ON c.leader = v.stream
CROSS JOIN LATERAL trickle_store.group_status(g.id) AS s
CROSS JOIN LATERAL (
    SELECT CASE WHEN trickle_store.is_granted_select(v.stream) THEN '^' ELSE '[{].*[}]' END AS hidden
) AS h
-- What has paused one of a transformation's partitions.
LEFT JOIN LATERAL (
    SELECT r.change_id, r.error, r.error_code FROM trickle_control.quarantine AS q
    INNER JOIN trickle_control.quarantine_row AS r
        ON q.group_id = r.group_id AND q.stream_position = r.stream_position AND q.ordinal = r.ordinal
    WHERE q.group_id = g.id AND q.state = 'PAUSING' COLLATE "C" AND g.handler IS NOT NULL
    ORDER BY q.stream_position, q.ordinal
    LIMIT 1
) AS p ON true;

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
    l.holders AS lease_holder,
    l.expires_at AS lease_expires_at,
    g.acknowledged_position,
    g.queued_transactions,
    g.lag,
    (c.snapshot_id <> 0 AND coalesce(g.acknowledged_position, 0) < c.stream_position)
    OR (c.later_snapshot_id <> 0 AND coalesce(g.acknowledged_position, 0) < c.later_snapshot_position)
        AS is_in_snapshot,
    c.format_version,
    c.system_identifier,
    c.database AS database_oid,
    c.instance_id,
    c.timeline,
    c.slot,
    c.plugin,
    c.tables_fingerprint,
    c.mapping_fingerprint,
    c.generation,
    ARRAY(
        SELECT DISTINCT i.relation::regclass FROM trickle_control.insertion AS i
        WHERE i.stream = g.stream AND i.group_id = g.id AND i.relation <> 0
    ) AS backfilling
FROM trickle_store.visible_group AS g
LEFT JOIN trickle_control.checkpoint AS c ON g.id = c.group_id
CROSS JOIN LATERAL (
    SELECT pg_catalog.string_agg(e.holder, ', ' ORDER BY e.holder) AS holders, max(e.expires_at) AS expires_at
    FROM trickle_control.lease AS e
    WHERE e.group_id = g.id AND e.holder IS NOT NULL AND e.expires_at > pg_catalog.clock_timestamp()
) AS l
WHERE g.handler IS NULL AND g.reader IS NULL;
COMMENT ON VIEW trickle.groups IS 'each group of a stream, with its lease and its checkpoint';

CREATE VIEW trickle.group_partitions WITH (security_barrier) AS
SELECT
    g.stream_name AS stream,
    g.name AS group_name,
    p.number AS partition,
    l.holder AS lease_holder,
    l.expires_at AS lease_expires_at,
    greatest(p.stream_position, g.acknowledged_position) AS acknowledged_position
FROM trickle_store.visible_group AS g
INNER JOIN trickle_control.partition AS p ON g.id = p.group_id
LEFT JOIN trickle_control.lease AS l
    ON p.group_id = l.group_id AND p.seat = l.seat AND l.holder IS NOT NULL
        AND l.expires_at > pg_catalog.clock_timestamp();
COMMENT ON VIEW trickle.group_partitions IS 'each partition of a group or a transformation, and who holds it';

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
    -- The relay removes a replayed change a moment after it is acknowledged.
    AND (q.replayed_at = 0 OR q.replayed_at > coalesce(g.acknowledged_position, 0))
    AND CASE
        WHEN g.reader IS NOT NULL THEN pg_catalog.pg_has_role(g.owner::oid, 'USAGE')
        ELSE g.is_own OR (g.handler IS NULL AND trickle_store.is_granted_select(g.stream))
    END;
COMMENT ON VIEW trickle.quarantine IS 'what groups, transformations and syncs have set aside';

GRANT SELECT ON trickle.streams, trickle.groups, trickle.group_partitions, trickle.transformations, trickle.quarantine
TO public;
