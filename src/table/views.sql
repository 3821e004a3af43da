
-- Watching stream tables. A role sees those that it may read, and a viewer all. Errors can quote data, so only the
-- owner sees those.

CREATE FUNCTION trickle_store.lag_of(stream_table oid, is_rough boolean DEFAULT false) RETURNS interval
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_lag_of';

-- Why it cannot follow its sources as things are. NULL if it can.
CREATE FUNCTION trickle_store.obstacle_of(stream_table oid) RETURNS text
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_obstacle_of';

CREATE FUNCTION trickle_store.query_of(stream_table oid) RETURNS text
LANGUAGE c STABLE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_query_of';

CREATE FUNCTION trickle_store.size_unless_locked(relation oid) RETURNS bigint
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_size_unless_locked';

CREATE FUNCTION trickle_store.read_counts(
    stream_table oid, OUT merged bigint, OUT evaluated bigint, OUT backlogged_at timestamptz
)
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_read_counts';

CREATE VIEW trickle_store.visible_table AS
SELECT
    c.oid AS stream_table,
    c.relowner AS owner,
    pg_catalog.pg_has_role(c.relowner, 'USAGE') AS is_own
FROM pg_catalog.pg_class AS c
WHERE pg_catalog.has_table_privilege(c.oid, 'SELECT') OR pg_catalog.has_any_column_privilege(c.oid, 'SELECT')
    OR trickle_store.admin_role() IS NOT NULL;

CREATE VIEW trickle_store.table_status AS
SELECT
    d.stream_table,
    CASE
        WHEN d.is_suspended THEN 'SUSPENDED'
        WHEN s.last_error IS NOT NULL THEN 'ERROR'
        WHEN s.data_snapshot IS NULL THEN 'INITIALIZING'
        WHEN o.obstacle IS NOT NULL THEN 'ERROR'
        ELSE 'ACTIVE'
    END AS status,
    CASE WHEN s.data_snapshot IS NOT NULL THEN o.obstacle END AS obstacle
FROM trickle_store.definition AS d
INNER JOIN trickle_store.state AS s ON d.stream_table = s.stream_table
CROSS JOIN LATERAL trickle_store.obstacle_of(d.stream_table) AS o (obstacle);

CREATE VIEW trickle.stream_tables WITH (security_barrier) AS
SELECT
    d.stream_table::regclass AS stream_table,
    t.status,
    d.refresh_mode,
    d.schedule,
    CASE WHEN s.data_snapshot IS NOT NULL THEN trickle_store.lag_of(d.stream_table) END AS lag,
    s.data_timestamp,
    s.last_refresh_at,
    s.last_action,
    coalesce(CASE WHEN v.is_own THEN s.last_error END, t.obstacle) AS last_error,
    CASE WHEN v.is_own THEN s.last_reason END AS last_reason,
    v.owner::regrole AS owner,
    trickle_store.query_of(d.stream_table) AS query,
    d.notify_channel,
    CASE WHEN d.is_external THEN 'EXTERNAL' ELSE 'MANAGED' END AS orchestration_mode,
    d.frozen,
    (
        SELECT pg_catalog.quote_ident(a.attname) || ', ' || d.partition_width
        FROM pg_catalog.pg_partitioned_table AS p
        INNER JOIN pg_catalog.pg_attribute AS a ON p.partrelid = a.attrelid AND p.partattrs[0] = a.attnum
        WHERE p.partrelid = d.stream_table
    ) AS partition_by,
    CASE WHEN d.is_fresh THEN 'FRESH' ELSE 'STORED' END AS reads,
    r.merged AS merged_reads,
    r.evaluated AS evaluated_reads
FROM trickle_store.definition AS d
CROSS JOIN LATERAL trickle_store.read_counts(d.stream_table) AS r
INNER JOIN trickle_store.state AS s ON d.stream_table = s.stream_table
INNER JOIN trickle_store.table_status AS t ON d.stream_table = t.stream_table
INNER JOIN trickle_store.visible_table AS v ON d.stream_table = v.stream_table;
COMMENT ON VIEW trickle.stream_tables IS 'each stream table, and how fresh it is';

-- The keys between two stored places, as a condition.
CREATE FUNCTION trickle_store.range_text(key text, lower text, upper text) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN coalesce(
    key || CASE WHEN lower LIKE '<=%' THEN ' > ' ELSE ' >= ' END
    || pg_catalog.quote_literal(pg_catalog.substring(lower, ' (.*)')) || ' AND ',
    ''
) || key || ' ' || pg_catalog.split_part(upper, ' ', 1) || ' '
|| pg_catalog.quote_literal(pg_catalog.substring(upper, ' (.*)'));

CREATE VIEW trickle.rollups WITH (security_barrier) AS
SELECT
    r.stream_table::regclass AS stream_table,
    trickle_store.range_text(r.key, NULL, r.boundary) AS frozen_range,
    r.late_inserts,
    r.late_deletes,
    CASE WHEN v.is_own THEN trickle_store.range_text(r.key, r.inserted_from, r.inserted_to) END AS late_insert_range,
    CASE WHEN v.is_own THEN trickle_store.range_text(r.key, r.deleted_from, r.deleted_to) END AS late_delete_range,
    r.doubt_to IS NOT NULL AS is_in_doubt,
    CASE WHEN v.is_own THEN trickle_store.range_text(r.key, r.doubt_from, r.doubt_to) END AS doubtful_range
FROM trickle_store.rollup AS r
INNER JOIN trickle_store.visible_table AS v ON r.stream_table = v.stream_table;
COMMENT ON VIEW trickle.rollups IS 'what is frozen in each stream table, what came too late, and what is in doubt';

CREATE VIEW trickle.refresh_history WITH (security_barrier) AS
SELECT
    h.refresh_id,
    h.stream_table::regclass AS stream_table,
    h.started_at,
    h.duration,
    h.initiated_by,
    h.action,
    CASE WHEN v.is_own THEN h.reason END AS reason,
    h.changes_read,
    h.rows_inserted,
    h.rows_deleted,
    CASE WHEN v.is_own THEN h.error END AS error
FROM trickle_store.history AS h
INNER JOIN trickle_store.visible_table AS v ON h.stream_table = v.stream_table;
COMMENT ON VIEW trickle.refresh_history IS 'the latest 100 refreshes of each stream table';

CREATE VIEW trickle.arrangements AS
SELECT
    a.stream_table::regclass AS stream_table,
    a.stage,
    a.kind,
    a.relation::regclass AS relation,
    a.generation,
    a.latest_refresh_id,
    a.row_count,
    trickle_store.size_unless_locked(a.relation) AS bytes,
    pg_catalog.jsonb_build_object(
        'STREAM_TABLE',
        CASE
            WHEN a.relation <> a.stream_table THEN 1
            ELSE (
                SELECT pg_catalog.count(*) FROM trickle_store.subscription AS s
                INNER JOIN trickle_store.definition AS d ON s.consumer = d.stream_table
                WHERE s.source = a.relation
            )
        END
    ) || coalesce(
        (
            SELECT pg_catalog.jsonb_build_object('STREAM', pg_catalog.count(*)) FROM trickle_store.subscription AS s
            WHERE s.source = a.relation AND s.ordered_since IS NOT NULL
            HAVING pg_catalog.count(*) > 0
        ),
        '{}'
    ) || coalesce(
        (
            SELECT pg_catalog.jsonb_build_object('LIVE', pg_catalog.count(*)) FROM trickle_store.subscription AS s
            INNER JOIN trickle_store.consumer AS c ON s.consumer = c.id
            WHERE s.source = a.relation AND c.kind = 'LIVE'
            HAVING pg_catalog.count(*) > 0
        ),
        '{}'
    ) AS subscribers,
    a.changes_in,
    a.deltas_out,
    a.last_time,
    a.total_time
FROM trickle_store.arrangement AS a
INNER JOIN trickle_store.visible_table AS v ON a.stream_table = v.stream_table;
COMMENT ON VIEW trickle.arrangements IS 'the rows that each stage of a stream table stores; the last is the table';

GRANT SELECT ON trickle.stream_tables, trickle.rollups, trickle.refresh_history, trickle.arrangements TO public;
