
-- What the HTTP server answers with. It calls these by their OIDs, as the role of the request.

CREATE VIEW trickle_store.node AS
SELECT
    id, 'source' AS kind, name, method AS state, NULL::interval AS lag,
    pg_catalog.jsonb_build_object('buffer_bytes', bytes) AS facts
FROM trickle_store.watched_source
WHERE method <> 'REFRESH'
UNION ALL
SELECT
    id, 'stream_table' AS kind, name, status, lag,
    pg_catalog.jsonb_build_object(
        'oid', stream_table, 'schedule', schedule, 'is_external', is_external, 'refreshes', refresh_count,
        'last_refresh_seconds', extract(EPOCH FROM last_duration), 'is_fresh', is_fresh
    ) AS facts
FROM trickle_store.watched_table
UNION ALL
SELECT id, 'output_consumer' AS kind, name, state, lag, pg_catalog.jsonb_build_object('queued_bytes', bytes) AS facts
FROM trickle_store.watched_output_consumer
UNION ALL
SELECT id, 'stream' AS kind, name, status, NULL AS lag, pg_catalog.jsonb_build_object('head', head_position) AS facts
FROM trickle_store.watched_stream
UNION ALL
SELECT
    id, kind, name, state, lag,
    pg_catalog.jsonb_build_object(
        'stream', stream_name, 'own_name', own_name, 'queued_transactions', queued_transactions,
        'queued_bytes', queued_bytes, 'poison_change', poison_change, 'quarantined', quarantined,
        'snapshot_rows', snapshot_rows, 'backfilling', nullif(backfilling, '{}')
    ) AS facts
FROM trickle_store.watched_group
UNION ALL
SELECT
    id, 'live_query' AS kind, name, CASE WHEN has_failed THEN 'ERROR' ELSE 'ACTIVE' END AS state, lag,
    pg_catalog.jsonb_build_object(
        'subscriptions', subscriptions, 'full_requeries', full_requeries, 'key_requeries', key_requeries
    ) AS facts
FROM trickle_store.watched_live_query;

CREATE VIEW trickle_store.edge AS
SELECT
    s.upstream,
    coalesce(
        'live_query:' || q.name COLLATE pg_catalog."default",
        CASE WHEN s.is_ordered THEN 'stream:' ELSE 'stream_table:' END || s.consumer
    ) AS downstream
FROM (
    SELECT 'source:' || s.source AS upstream, s.consumer, s.ordered_since IS NOT NULL AS is_ordered
    FROM trickle_store.subscription AS s
    INNER JOIN trickle_store.source AS o ON s.source = o.source
    WHERE o.method <> 'REFRESH'
    UNION ALL
    -- A shared arrangement is no node.
    SELECT 'stream_table:' || r.upstream AS upstream, r.consumer, r.is_ordered
    FROM trickle_store.table_reader AS r
    INNER JOIN trickle_store.definition AS d ON r.upstream = d.stream_table
) AS s
LEFT JOIN trickle_store.live_query AS q ON s.consumer = q.consumer
UNION ALL
SELECT 'stream_table:' || c.leader AS upstream, 'output_consumer:' || o.id AS downstream
FROM trickle_store.output_consumer AS o
INNER JOIN trickle_store.consumer AS c ON o.consumer = c.id
UNION ALL
SELECT 'stream:' || leader AS upstream, pg_catalog.lower(kind) || ':' || id AS downstream
FROM trickle_store.consumer
WHERE kind IN ('GROUP', 'TRANSFORMATION', 'SYNC');

GRANT SELECT ON trickle_store.node, trickle_store.edge TO public;

-- Who holds the partitions of a group, and the first of the changes that it has set aside, without their rows.
CREATE FUNCTION trickle_store.group_report(id text) RETURNS text
LANGUAGE sql VOLATILE STRICT
SET jit = off
RETURN (
    WITH chosen AS MATERIALIZED (
        SELECT g.stream_name, g.own_name FROM trickle_store.watched_group AS g WHERE g.id = group_report.id
    )

    SELECT pg_catalog.jsonb_build_object(
        'holder', (
            SELECT g.lease_holder FROM trickle.groups AS g
            INNER JOIN chosen AS c ON g.stream = c.stream_name AND g.group_name = c.own_name
        ),
        'partitions', ARRAY(
            SELECT pg_catalog.jsonb_build_object(
                'number', p.partition, 'holder', p.lease_holder, 'position', p.acknowledged_position
            )
            FROM trickle.group_partitions AS p
            INNER JOIN chosen AS c ON p.stream = c.stream_name AND p.group_name = c.own_name
            ORDER BY p.partition
        ),
        'quarantine', ARRAY(
            SELECT pg_catalog.jsonb_build_object(
                'change_id', q.change_id, 'at', extract(EPOCH FROM q.quarantined_at), 'error', q.error
            )
            FROM trickle.quarantine AS q
            INNER JOIN chosen AS c ON q.stream = c.stream_name AND q.name = c.own_name
            WHERE q.part = 1 AND NOT q.is_superseded
            ORDER BY q.stream_position, q.change_id
            LIMIT 10
        )
    )::text
);

CREATE FUNCTION trickle_store.overview() RETURNS text
LANGUAGE sql VOLATILE
SET jit = off
RETURN pg_catalog.jsonb_build_object(
    'database', pg_catalog.current_database(),
    'role', current_user,
    'admin_role', trickle_store.admin_role(),
    'now', extract(EPOCH FROM pg_catalog.clock_timestamp()),
    'slot', (
        SELECT pg_catalog.jsonb_build_object('name', o.slot_name, 'held_bytes', o.held_wal)
        FROM trickle_store.observe_server() AS o
        WHERE EXISTS (SELECT 1 FROM pg_catalog.pg_replication_slots AS r WHERE r.slot_name = o.slot_name)
    ),
    'findings', (SELECT coalesce(pg_catalog.jsonb_agg(f), '[]') FROM trickle_store.findings() AS f),
    'progress', ARRAY(
        SELECT pg_catalog.jsonb_build_object(
            'id', CASE WHEN p.work = 'REFRESH' THEN 'stream_table:' ELSE 'stream:' END || p.object::oid,
            'name', trickle_store.name_of(p.object), 'work', p.work, 'step', p.step, 'steps', p.steps,
            'rows', p.rows_done, 'seconds', extract(EPOCH FROM trickle_store.age_of(p.started_at))
        )
        FROM trickle.progress AS p
        ORDER BY p.started_at
    ),
    'nodes', (
        SELECT coalesce(pg_catalog.jsonb_agg(
            n.facts || pg_catalog.jsonb_build_object(
                'id', n.id, 'kind', n.kind, 'name', n.name, 'state', n.state, 'lag', extract(EPOCH FROM n.lag)
            ) ORDER BY n.name, n.id
        ), '[]')
        FROM trickle_store.node AS n
        WHERE n.name IS NOT NULL
    ),
    'edges', (
        SELECT coalesce(pg_catalog.jsonb_agg(ARRAY[e.upstream, e.downstream] ORDER BY e.upstream, e.downstream), '[]')
        FROM trickle_store.edge AS e
    )
)::text;

CREATE FUNCTION trickle_store.table_report(stream_table oid, with_plan boolean) RETURNS text
LANGUAGE sql VOLATILE STRICT
RETURN pg_catalog.jsonb_build_object(
    'explain', CASE
        WHEN with_plan THEN ARRAY(SELECT trickle.explain_stream_table(table_report.stream_table))
        ELSE ARRAY['It cannot be planned now: it, or a table that it reads, is locked.']
    END,
    'query', CASE
        WHEN with_plan
            THEN (SELECT t.query FROM trickle.stream_tables AS t WHERE t.stream_table = table_report.stream_table)
        ELSE ''
    END,
    'stages', ARRAY(
        SELECT pg_catalog.jsonb_build_object(
            'number', a.stage, 'kind', a.kind, 'rows', a.row_count, 'bytes', a.bytes,
            'last_seconds', a.last_time / 1000, 'total_seconds', a.total_time / 1000
        )
        FROM trickle.arrangements AS a
        WHERE a.stream_table = table_report.stream_table
        ORDER BY a.stage
    ),
    'reads', (
        SELECT pg_catalog.jsonb_build_object('merged_reads', r.merged, 'evaluated_reads', r.evaluated)
        FROM trickle_store.read_counts(table_report.stream_table) AS r
    ),
    'rollup', (
        SELECT pg_catalog.to_jsonb(r) - 'stream_table' FROM trickle.rollups AS r
        WHERE r.stream_table = table_report.stream_table
    ),
    'history', ARRAY(
        SELECT pg_catalog.jsonb_build_object(
            'at', extract(EPOCH FROM h.started_at), 'seconds', extract(EPOCH FROM h.duration), 'action', h.action,
            'initiated_by', h.initiated_by, 'rows_inserted', h.rows_inserted, 'rows_deleted', h.rows_deleted,
            'note', h.note
        )
        FROM trickle_store.watched_refresh AS h
        WHERE h.stream_table = table_report.stream_table
        ORDER BY h.refresh_id
    )
)::text;
