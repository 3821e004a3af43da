
-- Everything that takes part in the flow of changes, in one form, for health(), the metrics and the dashboard. These
-- views show a role what the public ones do. Nobody can name them, so their grants serve only our functions.

CREATE FUNCTION trickle_store.observe_server(
    OUT scheduler_absence text,
    OUT scheduler_hint text,
    OUT has_relay boolean,
    OUT has_live_worker boolean,
    OUT http_problem text,
    OUT slot_name text,
    OUT is_slot_sound boolean,
    OUT held_wal bigint,
    OUT wal_cap bigint,
    OUT buffer_cap bigint
)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_observe_server';

CREATE FUNCTION trickle_store.observe_source(
    source oid, OUT is_capturing boolean, OUT is_intact boolean, OUT bytes bigint
)
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_observe_source';

CREATE FUNCTION trickle_store.observe_cursor(consumer oid, OUT is_cut_off boolean, OUT oldest timestamptz)
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_observe_cursor';

CREATE FUNCTION trickle_store.observe_output_consumer(
    id uuid, OUT state text, OUT reason text, OUT bytes bigint, OUT oldest timestamptz
)
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_observe_output_consumer';

CREATE FUNCTION trickle_store.target_lag(schedule text) RETURNS interval
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_target_lag';

CREATE FUNCTION trickle_store.subscription_quota(role_id oid) RETURNS bigint
LANGUAGE c STABLE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_subscription_quota';

CREATE FUNCTION trickle_store.running(
    OUT pid int, OUT work text, OUT object oid, OUT started_at timestamptz, OUT step int, OUT steps int,
    OUT rows_done bigint
) RETURNS SETOF record
LANGUAGE c VOLATILE PARALLEL UNSAFE ROWS 4 AS 'MODULE_PATHNAME', 'trickle_progress';

-- With its schema, whatever the search path. NULL for a relation that is not committed yet.
CREATE FUNCTION trickle_store.name_of(relation oid) RETURNS text
LANGUAGE sql STABLE STRICT PARALLEL SAFE
RETURN (pg_catalog.pg_identify_object('pg_catalog.pg_class'::regclass, relation, 0)).identity;

CREATE FUNCTION trickle_store.age_of(moment timestamptz) RETURNS interval
LANGUAGE sql VOLATILE PARALLEL SAFE
RETURN greatest(pg_catalog.clock_timestamp() - moment, interval '0');

-- What kind of error has this SQLSTATE. It is for those who may not see the error's text, which can quote data.
CREATE FUNCTION trickle_store.cause_of(code text) RETURNS text
LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
RETURN coalesce(
    (
        SELECT c.words
        FROM (
            VALUES
            ('08', 'a connection has failed'),
            ('0A', 'something is not supported'),
            ('21', 'a subquery gives more than one row'),
            ('22', 'a value is not valid'),
            ('22001', 'a string is too long for its type'),
            ('22003', 'a number is out of range'),
            ('22007', 'a string is not a valid date or time'),
            ('22008', 'a date or a time is out of range'),
            ('22012', 'division by zero'),
            ('22P02', 'a string is not valid for the type that it is cast to'),
            ('23', 'a constraint is violated'),
            ('23502', 'a null is in a column that is NOT NULL'),
            ('23503', 'a foreign key is violated'),
            ('23505', 'two rows have the same key'),
            ('23514', 'a check constraint is violated'),
            ('28', 'a login is refused'),
            ('40', 'a conflict with another transaction'),
            ('42', 'a query or a definition is not valid'),
            ('42501', 'a privilege is missing'),
            ('42703', 'a column does not exist'),
            ('42883', 'a function does not exist'),
            ('42P01', 'a table does not exist'),
            ('53', 'the server is short of resources'),
            ('53100', 'the disk is full'),
            ('53200', 'the server is out of memory'),
            ('53400', 'a configured limit, such as temp_file_limit, is exceeded'),
            ('54', 'something is too large or too complex'),
            ('55', 'an object is not in the state that is needed'),
            ('55P03', 'a lock was not to be had'),
            ('57', 'it was canceled, or took too long'),
            ('58', 'the operating system has reported an error'),
            ('P0', 'a function has raised an error'),
            ('XX', 'an internal error, or damaged data'),
            ('TK001', 'changes to a source are lost'),
            ('TK002', 'stored changes are corrupt'),
            ('TK004', 'its inputs show different moments, or one has not been filled'),
            ('TK005', 'a codec has failed'),
            ('TK030', 'its output log is full'),
            ('TK050', 'its destination cannot be reached, or refuses the sync'),
            ('TK052', 'another writer has changed the checkpoint at its destination'),
            ('TK053', 'its destination refuses the record'),
            ('TK054', 'its destination refuses a write'),
            ('TK055', 'a target is in use')
        ) AS c (prefix, words)
        WHERE pg_catalog.starts_with(cause_of.code, c.prefix)
        ORDER BY pg_catalog.length(c.prefix) DESC
        LIMIT 1
    ),
    'an error that only its owner may see'
) || ' (SQLSTATE ' || code || ')';

-- The error of a refresh, as far as a role may see it that owns the table or does not.
CREATE FUNCTION trickle_store.shown_error(error text, is_own boolean) RETURNS text
LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
RETURN CASE
    -- After an operator's refresh, the text is in the server log alone.
    WHEN is_own AND error NOT LIKE '%only its owner may see (SQLSTATE _____)' THEN error
    WHEN error = 'a stream table that this one reads could not be refreshed' THEN error
    ELSE coalesce(
        trickle_store.cause_of(pg_catalog.substring(error, '[(]SQLSTATE (.....)[)]$')),
        'an error that only its owner may see'
    )
END;

CREATE VIEW trickle_store.watched_source AS
SELECT
    'source:' || s.source AS id,
    s.source,
    trickle_store.name_of(s.source) AS name,
    s.method,
    s.wants_wal,
    o.is_capturing,
    o.is_intact,
    o.bytes
FROM trickle_store.source AS s
INNER JOIN trickle_store.visible_table AS v ON s.source = v.stream_table
CROSS JOIN LATERAL trickle_store.observe_source(s.source) AS o
WHERE s.is_read;

CREATE VIEW trickle_store.watched_table AS
SELECT
    'stream_table:' || d.stream_table AS id,
    d.stream_table,
    trickle_store.name_of(d.stream_table) AS name,
    t.status,
    d.schedule,
    d.refresh_mode,
    d.is_external,
    trickle_store.target_lag(d.schedule) AS target_lag,
    CASE WHEN s.data_snapshot IS NOT NULL THEN trickle_store.lag_of(d.stream_table, true) END AS lag,
    c.is_cut_off,
    trickle_store.shown_error(s.last_error, v.is_own) AS error,
    s.refresh_count,
    k.reseed_count,
    s.last_refresh_at,
    h.duration AS last_duration,
    s.last_error IS NOT NULL AS has_failed,
    t.obstacle,
    d.is_fresh,
    h.initiated_by AS last_initiator,
    -- It cannot go on, through no fault of its own.
    coalesce(
        s.last_error = 'a stream table that this one reads could not be refreshed'
        OR s.last_error LIKE '%(SQLSTATE TK004)',
        t.obstacle = 'a stream table that it is built on cannot be refreshed',
        false
    ) AS is_held_up
FROM trickle_store.definition AS d
INNER JOIN trickle_store.state AS s ON d.stream_table = s.stream_table
INNER JOIN trickle_store.table_status AS t ON d.stream_table = t.stream_table
INNER JOIN trickle_store.visible_table AS v ON d.stream_table = v.stream_table
INNER JOIN trickle_store.consumer AS k ON d.stream_table = k.id
CROSS JOIN LATERAL trickle_store.observe_cursor(d.stream_table) AS c
LEFT JOIN trickle_store.history AS h ON d.stream_table = h.stream_table AND h.slot = (s.refresh_count - 1) % 100;

CREATE VIEW trickle_store.watched_refresh AS
SELECT
    h.stream_table,
    h.refresh_id,
    h.started_at,
    h.duration,
    h.initiated_by,
    h.action,
    h.rows_inserted,
    h.rows_deleted,
    coalesce(trickle_store.shown_error(h.error, v.is_own), CASE WHEN v.is_own THEN h.reason END) AS note
FROM trickle_store.history AS h
INNER JOIN trickle_store.visible_table AS v ON h.stream_table = v.stream_table;

-- Each stream table or shared arrangement, with the consumers that read it or one of its partitions.
CREATE VIEW trickle_store.table_reader AS
SELECT DISTINCT
    coalesce(i.inhparent, s.source) AS upstream,
    s.consumer,
    s.ordered_since IS NOT NULL AS is_ordered
FROM trickle_store.subscription AS s
INNER JOIN trickle_store.source AS o ON s.source = o.source
LEFT JOIN pg_catalog.pg_inherits AS i ON s.source = i.inhrelid
WHERE o.method = 'REFRESH';

CREATE VIEW trickle_store.watched_output_consumer AS
SELECT
    'output_consumer:' || c.id AS id,
    k.leader AS stream_table,
    trickle_store.name_of(k.leader) || '/' || k.name COLLATE pg_catalog."default" AS name,
    o.state,
    o.reason,
    o.bytes,
    l.advisory_bytes,
    l.hard_bytes,
    trickle_store.age_of(o.oldest) AS lag
FROM trickle_store.output_consumer AS c
INNER JOIN trickle_store.consumer AS k ON c.consumer = k.id
INNER JOIN trickle_store.output_log AS l ON k.leader = l.stream_table
CROSS JOIN LATERAL trickle_store.observe_output_consumer(c.id) AS o
WHERE pg_catalog.pg_has_role(k.owner, 'USAGE') OR trickle_store.admin_role() IS NOT NULL;

-- Groups, transformations, and the live generation of each sync.
CREATE VIEW trickle_store.watched_group AS
SELECT
    k.kind || ':' || g.id AS id,
    k.kind,
    g.stream,
    g.stream_name,
    coalesce(g.reader_options ->> 'name', g.name) AS own_name,
    CASE
        WHEN k.kind = 'group' THEN g.stream_name || '/' || g.name ELSE coalesce(g.reader_options ->> 'name', g.name)
    END AS name,
    g.state,
    g.reason,
    g.lag,
    g.queued_transactions,
    g.queued_bytes,
    g.poison_change,
    coalesce(CASE WHEN k.is_own THEN g.error END, trickle_store.cause_of(g.error_code)) AS error,
    n.failure_count,
    CASE WHEN n.reconciled_at IS NOT NULL THEN n.difference_count END AS difference_count,
    p.taken_at AS snapshot_taken_at,
    p.row_count AS snapshot_rows,
    EXISTS (
        SELECT 1 FROM trickle_control.lease AS l
        WHERE l.group_id = g.id AND l.holder IS NOT NULL AND l.expires_at > pg_catalog.clock_timestamp()
    ) AS is_leased,
    (
        SELECT pg_catalog.count(DISTINCT q.name_hash) FROM trickle_control.quarantine AS q
        WHERE q.group_id = g.id AND q.state = 'QUARANTINED'
    ) AS quarantined,
    CASE WHEN n.warned_at > pg_catalog.now() - interval '1 day' THEN n.warning END AS warning,
    ARRAY(
        SELECT DISTINCT trickle_store.name_of(i.relation) FROM trickle_control.insertion AS i
        WHERE i.stream = g.stream AND i.group_id = g.id AND i.relation <> 0
    ) AS backfilling
FROM trickle_store.visible_group AS g
CROSS JOIN LATERAL (
    SELECT
        CASE
            WHEN g.reader IS NOT NULL THEN 'sync'
            WHEN g.handler IS NULL THEN 'group'
            ELSE 'transformation'
        END AS kind,
        CASE WHEN g.reader IS NULL THEN g.is_own ELSE pg_catalog.pg_has_role(g.owner::oid, 'USAGE') END AS is_own
) AS k
LEFT JOIN trickle_control.generation AS n ON g.id = n.group_id
LEFT JOIN trickle_control.checkpoint AS c ON g.id = c.group_id
LEFT JOIN trickle_control.snapshot AS p
    ON g.stream = p.stream AND c.snapshot_id = p.id AND coalesce(g.acknowledged_position, 0) < c.stream_position
WHERE (g.reader_options -> 'is_staged') IS DISTINCT FROM 'true';

CREATE VIEW trickle_store.watched_stream AS
SELECT
    'stream:' || v.stream AS id,
    v.stream,
    v.name,
    s.status,
    s.head_position,
    s.last_error AS error
FROM trickle_store.visible_stream AS v
INNER JOIN trickle.streams AS s ON v.name = s.stream;

CREATE VIEW trickle_store.watched_live_query AS
SELECT
    'live_query:' || v.name AS id,
    v.name COLLATE pg_catalog."default" AS name,
    q.consumer,
    q.error IS NOT NULL AS has_failed,
    CASE WHEN v.is_own THEN q.error END AS error,
    trickle_store.age_of(c.oldest) AS lag,
    (SELECT pg_catalog.count(*) FROM trickle_store.live_subscription AS s WHERE s.live_query = v.name) AS subscriptions,
    n.key_requeries,
    n.full_requeries,
    r.failing,
    r.oversized,
    r.shortest_replay,
    trickle_store.cause_of(r.error_code) AS cause
FROM trickle_store.visible_live_query AS v
LEFT JOIN trickle_store.live_query AS q ON v.name = q.name
CROSS JOIN LATERAL trickle_store.observe_cursor(q.consumer) AS c
CROSS JOIN LATERAL trickle_store.describe_requeries(coalesce(q.requeries, '{}')) AS n
CROSS JOIN LATERAL (
    SELECT
        pg_catalog.count(*) FILTER (WHERE e.error IS NOT NULL AND e.error_code <> 'TK061') AS failing,
        pg_catalog.min(e.error_code) FILTER (WHERE e.error IS NOT NULL AND e.error_code <> 'TK061') AS error_code,
        pg_catalog.count(*) FILTER (WHERE e.error_code = 'TK061') AS oversized,
        -- A version is a time, in microseconds.
        pg_catalog.min(trickle_store.age_of(pg_catalog.to_timestamp(e.oldest / 1e6))) FILTER (
            WHERE e.overflow_count > 0
        ) AS shortest_replay
    FROM trickle_store.live_result AS e
    WHERE e.live_query = v.name
) AS r
WHERE v.is_own OR trickle_store.admin_role() IS NOT NULL;

CREATE VIEW trickle_store.watched_quota AS
SELECT
    pg_catalog.pg_get_userbyid(role_id)::text COLLATE pg_catalog."default" AS name,
    pg_catalog.count(*) AS used,
    trickle_store.subscription_quota(role_id) AS quota
FROM trickle_store.live_subscription
WHERE pg_catalog.pg_has_role(role_id, 'USAGE') OR trickle_store.admin_role() IS NOT NULL
GROUP BY role_id;

CREATE VIEW trickle.progress WITH (security_barrier) AS
SELECT
    r.pid,
    r.work,
    CASE WHEN c.oid IS NOT NULL THEN r.object::regclass END AS object,
    r.started_at,
    r.step,
    r.steps,
    r.rows_done,
    pg_catalog.pg_blocking_pids(r.pid) AS blocked_by
FROM trickle_store.running() AS r
LEFT JOIN pg_catalog.pg_class AS c ON r.object = c.oid
WHERE
    pg_catalog.has_table_privilege(r.object, 'SELECT') OR trickle_store.admin_role() IS NOT NULL
    -- A table that is being created has no grants yet.
    OR pg_catalog.pg_has_role((SELECT a.usesysid FROM pg_catalog.pg_stat_get_activity(r.pid) AS a), 'USAGE');
GRANT SELECT ON trickle.progress TO public;
COMMENT ON VIEW trickle.progress IS 'the refreshes and snapshots that are running, and how far they are';

GRANT SELECT ON trickle_store.watched_source, trickle_store.watched_table, trickle_store.watched_output_consumer,
trickle_store.watched_group, trickle_store.watched_stream, trickle_store.watched_live_query,
trickle_store.watched_quota, trickle_store.watched_refresh, trickle_store.table_reader TO public;
