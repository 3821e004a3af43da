\echo Use "ALTER EXTENSION trickle UPDATE" to load this file. \quit

SET LOCAL search_path = pg_catalog, pg_temp;

DO $$
BEGIN
    CREATE FUNCTION trickle_store.lock_for_update(relations oid[]) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'trickle_lock_for_update';
EXCEPTION WHEN undefined_function THEN
    RAISE 'the loaded trickle library is version 0.1.0, and cannot update this database to 0.2.0'
    USING ERRCODE = 'TK006', HINT = 'Restart the server, and then run ALTER EXTENSION trickle UPDATE.';
END
$$;

-- As in the install script, the relay's schema goes by one name until the end.
DO $$
DECLARE
    name text := (
        SELECT n.nspname FROM trickle_store.control_table AS t
        INNER JOIN pg_class AS c ON c.oid = t.control_table
        INNER JOIN pg_namespace AS n ON n.oid = c.relnamespace
    );
BEGIN
    PERFORM set_config('trickle.relay_schema', name, true);
    EXECUTE format('ALTER SCHEMA %I RENAME TO trickle_control', name);
END
$$;

SELECT trickle_store.lock_for_update(array_agg(oid)) FROM pg_class
WHERE relkind IN ('r', 'v')
    AND relnamespace = ANY('{trickle, trickle_store, trickle_control, trickle_streams}'::regnamespace[]);
DROP FUNCTION trickle_store.lock_for_update;

-- New columns.

ALTER TABLE trickle_store.retention ADD started_at bytea;
ALTER TABLE trickle_store.state ADD cursor bytea, ADD collation_versions bigint;
UPDATE trickle_store.state AS s SET cursor = c.frontier
FROM trickle_store.consumer_cursor AS c
WHERE c.consumer = s.stream_table AND s.moment IS NOT NULL;

ALTER TABLE trickle_control.checkpoint
ADD later_snapshot_id bigint NOT NULL DEFAULT 0,
ADD later_snapshot_position bigint NOT NULL DEFAULT 0,
ADD later_snapshot_epoch bigint NOT NULL DEFAULT 0,
ADD last_ordinal bigint NOT NULL DEFAULT 0;
ALTER TABLE trickle_control.checkpoint
ALTER later_snapshot_id DROP DEFAULT, ALTER later_snapshot_position DROP DEFAULT,
ALTER later_snapshot_epoch DROP DEFAULT, ALTER last_ordinal DROP DEFAULT;

-- The audit log tells by whose login each token was made. One that was made through SET ROLE ends if that is gone.
ALTER TABLE trickle_store.access_token ADD format_version integer, ADD logins oid[], ADD member oid;
UPDATE trickle_store.access_token AS t SET
    format_version = 1,
    logins = ARRAY(
        SELECT r.oid FROM pg_roles AS r
        WHERE r.oid = m.login OR r.oid = t.created_by AND r.rolcanlogin
    ),
    member = CASE WHEN pg_has_role(m.login, t.created_by, 'MEMBER') THEN m.login ELSE t.created_by END
FROM (
    SELECT k.digest, CASE WHEN a.login = a.actor THEN k.created_by ELSE r.oid END AS login
    FROM trickle_store.access_token AS k
    INNER JOIN trickle_store.audit AS a
        ON a.action = 'create_access_token' AND a.target = encode(substr(k.digest, 1, 12), 'hex')
    LEFT JOIN pg_roles AS r ON a.login = r.rolname
) AS m
WHERE t.digest = m.digest AND m.login IS NOT NULL;
DELETE FROM trickle_store.access_token
WHERE logins IS NULL;
ALTER TABLE trickle_store.access_token
ALTER format_version SET NOT NULL, ALTER logins SET NOT NULL, ALTER member SET NOT NULL;

-- New names.

ALTER FUNCTION trickle_store.duty RENAME TO admin_role;
ALTER TABLE trickle_store.state RENAME moment TO data_snapshot;
ALTER TABLE trickle_store.state RENAME parts TO partitions;
ALTER TABLE trickle_store.live_diff RENAME from_stamp TO from_version;
ALTER TABLE trickle_store.live_diff RENAME to_stamp TO to_version;
ALTER TABLE trickle_control.progress RENAME stamp TO commit_lsn;
ALTER TABLE trickle_control.stream RENAME window_follower TO window_consumer;

-- One dispatcher takes the place of these, and of their event triggers.

DROP FUNCTION trickle_store.before_ddl, trickle_store.after_ddl, trickle_store.forget_dropped,
trickle_store.follow_version, trickle_store.follow_ddl, trickle_store.follow_rewrite, trickle_store.follow_drops,
trickle_store.forget_live_queries CASCADE;

-- Every kind of consumer gets a row in one table.

CREATE TABLE trickle_store.consumer (
    id oid PRIMARY KEY,
    kind text NOT NULL,
    leader oid NOT NULL,
    name text COLLATE "C",
    owner oid NOT NULL,
    reseed_count bigint NOT NULL,
    reseed_reason text
);
CREATE UNIQUE INDEX consumer_by_leader ON trickle_store.consumer (leader, name);

INSERT INTO trickle_store.consumer
SELECT stream_table, 'STREAM_TABLE' AS kind, 0 AS leader, NULL AS name, 0 AS owner, reseed_count, reseed_reason
FROM trickle_store.state;

INSERT INTO trickle_store.consumer (id, kind, leader, owner, reseed_count)
SELECT stream, 'STREAM' AS kind, 0 AS leader, 0 AS owner, 0 AS reseed_count FROM trickle_control.stream
UNION ALL
SELECT window_consumer, 'RESUME_WINDOW' AS kind, stream, 0 AS owner, 0 AS reseed_count FROM trickle_control.stream;

INSERT INTO trickle_store.consumer
SELECT
    id,
    coalesce(reader, CASE WHEN handler IS NULL THEN 'GROUP' ELSE 'TRANSFORMATION' END) AS kind,
    stream,
    name,
    owner,
    reseed_count,
    reseed_reason
FROM trickle_control.consumer_group;

INSERT INTO trickle_store.consumer
SELECT q.consumer, 'LIVE' AS kind, 0 AS leader, q.name, f.owner, 0 AS reseed_count
FROM trickle_store.live_query AS q
INNER JOIN trickle_store.follower AS f ON q.consumer = f.consumer;

ALTER TABLE trickle_store.output_consumer ADD consumer oid;
WITH free AS (
    SELECT s.number, row_number() OVER (ORDER BY s.number) AS place
    FROM generate_series(1, 16383) AS s (number)
    WHERE s.number::oid NOT IN (SELECT c.id FROM trickle_store.consumer AS c)
),

numbered AS (SELECT id, row_number() OVER (ORDER BY stream_table, name) AS place FROM trickle_store.output_consumer)

UPDATE trickle_store.output_consumer AS o SET consumer = free.number
FROM numbered INNER JOIN free ON numbered.place = free.place
WHERE o.id = numbered.id;
ALTER TABLE trickle_store.output_consumer ALTER consumer SET NOT NULL;
CREATE INDEX output_consumer_by_number ON trickle_store.output_consumer (consumer);

INSERT INTO trickle_store.consumer
SELECT consumer, 'OUTPUT_DELTA' AS kind, stream_table, name, owner, 0 AS reseed_count
FROM trickle_store.output_consumer;

ALTER TABLE trickle_store.consumer_cursor ADD cursor_position bigint NOT NULL DEFAULT 0;
ALTER TABLE trickle_store.consumer_cursor ALTER cursor_position DROP DEFAULT;
UPDATE trickle_store.consumer_cursor AS c SET cursor_position = s.refresh_count
FROM trickle_store.state AS s
WHERE c.consumer = s.stream_table;

-- Whatever notices a copy of the database stores the same identity. What it does not compare is left at zero.

ALTER TABLE trickle_store.state
ADD system_identifier bigint,
ADD database oid,
ADD instance_id uuid,
ADD timeline bigint,
ADD data_directory bigint;
UPDATE trickle_store.state SET
    system_identifier = (pg_control_system()).system_identifier,
    database = home >> 32 & 4294967295,
    instance_id = trickle_store.instance_id(),
    timeline = home & 4294967295,
    data_directory = 0;
ALTER TABLE trickle_store.state
ALTER system_identifier SET NOT NULL,
ALTER database SET NOT NULL,
ALTER instance_id SET NOT NULL,
ALTER timeline SET NOT NULL,
ALTER data_directory SET NOT NULL,
ADD due_at timestamptz,
ADD excess_ms double precision NOT NULL DEFAULT 0,
ADD slow_changes bigint NOT NULL DEFAULT 0,
ADD slow_sources bigint NOT NULL DEFAULT 0,
ADD tuning_choices smallint[] NOT NULL DEFAULT '{}',
ADD costly_tables oid[] NOT NULL DEFAULT '{}',
ADD reviewed_sources bigint NOT NULL DEFAULT 0,
ADD partitions_digest bigint NOT NULL DEFAULT 0;

CREATE TABLE trickle_store.partition_list (
    stream_table oid PRIMARY KEY,
    partitions bytea NOT NULL
);
INSERT INTO trickle_store.partition_list SELECT
    s.stream_table,
    s.partitions
FROM trickle_store.state AS s;
ALTER TABLE trickle_store.state DROP partitions;

ALTER TABLE trickle_store.subscription ADD route bytea NOT NULL DEFAULT '';

ALTER TABLE trickle_control.progress
ADD system_identifier bigint,
ADD database oid,
ADD instance_id uuid,
ADD timeline bigint,
ADD data_directory bigint;
UPDATE trickle_control.progress SET
    system_identifier = (pg_control_system()).system_identifier,
    database = home >> 32 & 4294967295,
    instance_id = trickle_store.instance_id(),
    timeline = home & 4294967295,
    data_directory = 0;
ALTER TABLE trickle_control.progress
ALTER system_identifier SET NOT NULL,
ALTER database SET NOT NULL,
ALTER instance_id SET NOT NULL,
ALTER timeline SET NOT NULL,
ALTER data_directory SET NOT NULL;

ALTER TABLE trickle_control.generation
ADD system_identifier bigint,
ADD database oid,
ADD instance_id uuid,
ADD timeline bigint,
ADD data_directory bigint;
UPDATE trickle_control.generation SET
    system_identifier = 0, database = 0, instance_id = trickle_store.instance_id(), timeline = 0, data_directory = home;
ALTER TABLE trickle_control.generation
ALTER system_identifier SET NOT NULL,
ALTER database SET NOT NULL,
ALTER instance_id SET NOT NULL,
ALTER timeline SET NOT NULL,
ALTER data_directory SET NOT NULL;

ALTER TABLE trickle_store.output_consumer
ADD system_identifier bigint,
ADD database oid,
ADD timeline bigint,
ADD data_directory bigint;
UPDATE trickle_store.output_consumer SET
    system_identifier = 0,
    database = (SELECT d.oid FROM pg_database AS d WHERE d.datname = current_database()),
    timeline = 0,
    data_directory = 0;
ALTER TABLE trickle_store.output_consumer
ALTER system_identifier SET NOT NULL,
ALTER database SET NOT NULL,
ALTER timeline SET NOT NULL,
ALTER data_directory SET NOT NULL;

ALTER TABLE trickle_control.checkpoint ADD data_directory bigint NOT NULL DEFAULT 0;
ALTER TABLE trickle_control.checkpoint ALTER data_directory DROP DEFAULT;

-- The transformations' quarantine joins that of the syncs.

ALTER TABLE trickle_control.quarantine RENAME TO old_quarantine;
ALTER INDEX trickle_control.quarantine_pkey RENAME TO old_quarantine_pkey;
ALTER TABLE trickle_control.poison RENAME TO quarantine;
ALTER INDEX trickle_control.poison_pkey RENAME TO quarantine_pkey;
ALTER TABLE trickle_control.poison_row RENAME TO quarantine_row;
ALTER INDEX trickle_control.poison_row_pkey RENAME TO quarantine_row_pkey;

WITH moved AS (
    INSERT INTO trickle_control.quarantine_row
    SELECT
        group_id,
        stream_position,
        dense_rank() OVER (PARTITION BY group_id, stream_position ORDER BY change_id) - 1 AS ordinal,
        part - 1 AS part,
        change_id,
        0 AS operation,
        error,
        quarantined_at,
        changes
    FROM trickle_control.old_quarantine
    RETURNING *
)

INSERT INTO trickle_control.quarantine
SELECT
    m.group_id,
    m.stream_position,
    m.ordinal,
    m.part,
    CASE WHEN r.change_id IS NULL THEN 'QUARANTINED' ELSE 'DUE' END AS state,
    0 AS relation,
    0 AS row_hash,
    0 AS name_hash
FROM moved AS m
LEFT JOIN trickle_control.replay AS r ON m.group_id = r.group_id AND m.change_id = r.change_id;

-- A function that gets another argument has to be made anew. It gets its grants back at the end.
SELECT set_config('trickle_update.grants', coalesce(jsonb_object_agg(oid, jsonb_build_array(proname, proacl::text)), '{}')::text, true)
FROM pg_proc
WHERE pronamespace = 'trickle'::regnamespace AND proacl IS NOT NULL;

-- New and changed functions and views, as the install script has them.

CREATE DOMAIN trickle.hops AS interval;
COMMENT ON DOMAIN trickle.hops IS 'the length of a walk, in the SQL that ANY SHORTEST becomes';

CREATE TYPE trickle.definition;

CREATE FUNCTION trickle_store.definition_in(cstring) RETURNS trickle.definition
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_definition_in';

CREATE FUNCTION trickle_store.definition_out(trickle.definition) RETURNS cstring
LANGUAGE c STABLE STRICT PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'trickle_definition_out';

CREATE TYPE trickle.definition (
    INPUT = trickle_store.definition_in, OUTPUT = trickle_store.definition_out, LIKE = pg_catalog.text
);
COMMENT ON TYPE trickle.definition IS 'carries part of a definition through a dump';

CREATE FUNCTION trickle_store.declared_tables() RETURNS oid[]
LANGUAGE c STABLE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_declared_tables';

CREATE FUNCTION trickle_store.on_ddl() RETURNS event_trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_on_ddl';

CREATE EVENT TRIGGER trickle_ddl_command_start ON ddl_command_start EXECUTE FUNCTION trickle_store.on_ddl();

ALTER EVENT TRIGGER trickle_ddl_command_start ENABLE ALWAYS;

CREATE EVENT TRIGGER trickle_ddl_command_end ON ddl_command_end EXECUTE FUNCTION trickle_store.on_ddl();

ALTER EVENT TRIGGER trickle_ddl_command_end ENABLE ALWAYS;

CREATE EVENT TRIGGER trickle_sql_drop ON sql_drop EXECUTE FUNCTION trickle_store.on_ddl();

ALTER EVENT TRIGGER trickle_sql_drop ENABLE ALWAYS;

CREATE EVENT TRIGGER trickle_table_rewrite ON table_rewrite EXECUTE FUNCTION trickle_store.on_ddl();

ALTER EVENT TRIGGER trickle_table_rewrite ENABLE ALWAYS;

CREATE FUNCTION trickle_store.is_granted_select(relation oid) RETURNS boolean
LANGUAGE c STABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_is_granted_select';

CREATE FUNCTION trickle_store.refuse_view_write() RETURNS trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_refuse_view_write';

CREATE PROCEDURE trickle_store.guard_relations() LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own regnamespace[] := '{trickle, trickle_store, trickle_control}';
    item record;
BEGIN
    -- pg_read_all_data and pg_write_all_data pass over grants, but not over row security.
    FOR item IN
        SELECT oid::regclass AS name FROM pg_class
        WHERE relnamespace = ANY (own) AND relkind = 'r' AND NOT relrowsecurity
    LOOP
        EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', item.name);
    END LOOP;

    -- A write through a view would have the rights of its owner, who is a superuser.
    FOR item IN
        SELECT oid::regclass AS name FROM pg_class
        WHERE relnamespace = ANY (own) AND relkind = 'v' AND pg_relation_is_updatable(oid, false) <> 0
    LOOP
        EXECUTE format('CREATE OR REPLACE TRIGGER refuse_write INSTEAD OF INSERT OR UPDATE OR DELETE ON %s '
                       'FOR EACH ROW EXECUTE FUNCTION trickle_store.refuse_view_write()', item.name);
    END LOOP;

    -- We write rows as the server does its catalogs, which fires no trigger. A tool that copies a table by triggers,
    -- such as pg_repack, would lose those writes. It passes over a table whose every key allows nulls.
    FOR item IN
        SELECT i.indrelid::regclass AS name, c.conname, a.attname,
            pg_get_indexdef(i.indexrelid) AS definition
        FROM pg_index AS i
        INNER JOIN pg_class AS t ON t.oid = i.indrelid
        INNER JOIN pg_attribute AS a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[0]
        LEFT JOIN pg_constraint AS c ON c.conindid = i.indexrelid
        WHERE t.relnamespace = ANY (own) AND i.indisunique AND a.attnotnull
    LOOP
        IF item.conname IS NOT NULL THEN
            EXECUTE format('ALTER TABLE %s DROP CONSTRAINT %I', item.name, item.conname);
            EXECUTE item.definition;
        END IF;
        EXECUTE format('ALTER TABLE %s ALTER %I DROP NOT NULL', item.name, item.attname);
    END LOOP;
END
$$;
REVOKE ALL ON PROCEDURE trickle_store.guard_relations FROM public;

CREATE FUNCTION trickle_store.tasks()
RETURNS TABLE (task text, stream_table regclass, state text, pid integer, waiting_since timestamptz, is_slow boolean)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_tasks';

CREATE VIEW trickle.tasks AS SELECT t.* FROM trickle_store.tasks() AS t;
COMMENT ON VIEW trickle.tasks IS 'the background work of this database, and the worker that has each task';
GRANT SELECT ON trickle.tasks TO public;

CREATE TABLE trickle_store.router (
    source oid PRIMARY KEY,
    routed_through bytea NOT NULL,
    -- Counts the changes to the set of its routes.
    version bigint NOT NULL,
    -- The consumers whose rows in the next table say that a change waits for them.
    concerned oid[] NOT NULL
) WITH (fillfactor = 25);

CREATE TABLE trickle_store.route (
    source oid NOT NULL,
    consumer oid NOT NULL,
    -- As the router found it in the subscription.
    route bytea NOT NULL,
    -- The changes that wait for the consumer are between these. NULL if none does.
    unread_after bytea,
    unread_through bytea,
    PRIMARY KEY (source, consumer)
) WITH (fillfactor = 70);

CREATE FUNCTION trickle_store.note_damage() RETURNS trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_note_damage';

CREATE FUNCTION trickle_store.retained(source oid, OUT changes bigint, OUT bytes bigint)
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_retained';

CREATE OR REPLACE VIEW trickle.sources AS
SELECT
    s.source::regclass AS source,
    s.method AS capture,
    b.bytes AS retained_bytes,
    b.changes AS retained_changes,
    ARRAY(
        SELECT a.attname::text
        FROM pg_catalog.pg_attribute AS a
        WHERE a.attrelid = s.source AND NOT a.attisdropped
            AND a.attnum > 0
            AND (a.attnum = ANY(s.column_numbers) OR s.is_ordered AND -a.attnum <> ALL(s.column_numbers))
        ORDER BY a.attnum
    ) AS captured_columns,
    CASE WHEN s.wants_wal THEN 'WAL' ELSE s.method END AS requested_capture,
    s.is_logged
FROM trickle_store.source AS s
CROSS JOIN LATERAL trickle_store.retained(s.source) AS b
WHERE (s.is_read OR s.wants_wal)
    AND (pg_catalog.has_any_column_privilege(s.source, 'SELECT') OR trickle_store.admin_role() IS NOT NULL);

CREATE FUNCTION trickle_store.subscriptions()
RETURNS TABLE (
    kind text,
    consumer text,
    source regclass,
    state text,
    queued_transactions bigint,
    queued_changes bigint,
    queued_bytes bigint,
    delivered_position bigint,
    acknowledged_position bigint,
    lag interval,
    reseed_count bigint,
    reseed_reason text,
    demand text
)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_subscriptions';

CREATE OR REPLACE VIEW trickle.subscriptions AS SELECT s.* FROM trickle_store.subscriptions() AS s;

ALTER TABLE trickle_store.instance REPLICA IDENTITY FULL;

CREATE FUNCTION trickle_store.is_short(VARIADIC "any") RETURNS boolean
LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_is_short';

CREATE FUNCTION trickle_store.tile(row_number bigint, row_count bigint, tiles bigint) RETURNS integer
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_tile';

CREATE FUNCTION trickle_store.names_no_moment(input text) RETURNS boolean
LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_names_no_moment';

CREATE FUNCTION trickle_store.seconds("any") RETURNS double precision
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_seconds';

CREATE FUNCTION trickle_store.calendar_seconds(span interval) RETURNS double precision
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_calendar_seconds';

CREATE FUNCTION trickle_store.changes_near(
    outcome boolean,
    due double precision,
    clock double precision,
    slack double precision
) RETURNS boolean
LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_changes_near';

CREATE TABLE trickle_store.stage_holder (
    relation oid NOT NULL,
    digest bigint NOT NULL,
    is_shared boolean NOT NULL,
    PRIMARY KEY (relation, digest)
);

CREATE INDEX stage_holder_by_digest ON trickle_store.stage_holder (digest, is_shared);

CREATE VIEW trickle_store.output_place AS SELECT stream_table, token, first_ordinal FROM trickle_store.output_chunk;
GRANT SELECT ON trickle_store.output_place TO public;

CREATE FUNCTION trickle_store.obstacle_of(stream_table oid) RETURNS text
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_obstacle_of';

CREATE OR REPLACE VIEW trickle_store.table_status AS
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

ALTER TABLE trickle_store.definition
    ADD frozen text, ADD partition_width text, ADD is_fresh boolean NOT NULL DEFAULT false;

CREATE TABLE trickle_store.rollup (
    stream_table oid PRIMARY KEY,
    key text NOT NULL,
    boundary text,
    state_from text,
    examined bytea,
    held_rows bigint NOT NULL,
    released_at timestamptz NOT NULL,
    late_inserts bigint NOT NULL,
    late_deletes bigint NOT NULL,
    inserted_from text,
    inserted_to text,
    deleted_from text,
    deleted_to text,
    doubt_from text,
    doubt_to text
) WITH (fillfactor = 25);

CREATE TABLE trickle_store.departure (
    stream_table oid NOT NULL,
    partition oid NOT NULL,
    is_released boolean NOT NULL,
    feeds_live_rows boolean NOT NULL,
    PRIMARY KEY (stream_table, partition)
);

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

GRANT SELECT ON trickle.rollups TO public;

CREATE FUNCTION trickle.fresh_reads() RETURNS boolean
LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_fresh_reads';
COMMENT ON FUNCTION trickle.fresh_reads IS 'loads the library for whoever plans a query of a FRESH table';

CREATE FUNCTION trickle_store.read_counts(
    stream_table oid, OUT merged bigint, OUT evaluated bigint, OUT backlogged_at timestamptz
)
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_read_counts';

CREATE OR REPLACE VIEW trickle.stream_tables WITH (security_barrier) AS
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

ALTER TABLE trickle_store.arrangement
ADD last_time double precision NOT NULL DEFAULT 0, ADD total_time double precision NOT NULL DEFAULT 0;

CREATE OR REPLACE VIEW trickle.arrangements AS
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

CREATE INDEX quarantine_by_state ON trickle_control.quarantine (group_id, state COLLATE "C", stream_position);

DROP FUNCTION trickle.create_stream_table;
CREATE FUNCTION trickle.create_stream_table(
    name text,
    query text,
    schedule text DEFAULT '1s',
    refresh_mode text DEFAULT 'AUTO',
    initialize boolean DEFAULT true,
    orchestration_mode text DEFAULT 'MANAGED',
    key text[] DEFAULT NULL,
    if_not_exists boolean DEFAULT false,
    notify_channel text DEFAULT NULL,
    or_replace boolean DEFAULT false,
    reads text DEFAULT 'STORED',
    frozen text DEFAULT NULL,
    partition_by text DEFAULT NULL
) RETURNS regclass
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_create_stream_table';
COMMENT ON FUNCTION trickle.create_stream_table IS 'create a table that follows a query';

CREATE FUNCTION trickle.compare_stream_table(
    stream_table regclass,
    query text,
    schedule text DEFAULT '1s',
    refresh_mode text DEFAULT 'AUTO',
    orchestration_mode text DEFAULT 'MANAGED',
    key text[] DEFAULT NULL,
    notify_channel text DEFAULT NULL,
    reads text DEFAULT 'STORED',
    frozen text DEFAULT NULL,
    partition_by text DEFAULT NULL
) RETURNS text[]
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_compare_stream_table';
COMMENT ON FUNCTION trickle.compare_stream_table IS 'the arguments in which or_replace would change a stream table';

DROP FUNCTION trickle.alter_stream_table;
CREATE FUNCTION trickle.alter_stream_table(
    stream_table regclass,
    query text DEFAULT NULL,
    schedule text DEFAULT NULL,
    refresh_mode text DEFAULT NULL,
    status text DEFAULT NULL,
    key text[] DEFAULT NULL,
    notify_channel text DEFAULT NULL,
    reads text DEFAULT NULL,
    frozen text DEFAULT NULL,
    confirm text DEFAULT NULL
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_alter_stream_table';
COMMENT ON FUNCTION trickle.alter_stream_table IS 'change the options of a stream table that are not given as NULL';

CREATE FUNCTION trickle.rewrite_history(
    stream_table regclass,
    condition text,
    rows text DEFAULT NULL,
    confirm text DEFAULT NULL,
    OUT rows_inserted bigint,
    OUT rows_deleted bigint
)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_rewrite_history';
COMMENT ON FUNCTION trickle.rewrite_history IS 'replace frozen rows with those of the query, or of another SELECT';

DROP FUNCTION trickle.create_property_graph;
CREATE FUNCTION trickle.create_property_graph(
    definition text, if_not_exists boolean DEFAULT false, or_replace boolean DEFAULT false
) RETURNS regclass
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_create_property_graph';
COMMENT ON FUNCTION trickle.create_property_graph IS 'run a CREATE PROPERTY GRAPH statement';

DROP FUNCTION trickle.create_stream;
CREATE FUNCTION trickle.create_stream(
    name text,
    tables regclass[] DEFAULT NULL,
    options jsonb DEFAULT '{}',
    if_not_exists boolean DEFAULT false,
    or_replace boolean DEFAULT false
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_create_stream';
COMMENT ON FUNCTION trickle.create_stream IS 'start to put the transactions of some tables in order';

DROP FUNCTION trickle.create_group;
CREATE FUNCTION trickle.create_group(
    stream text,
    group_name text,
    start text DEFAULT 'SNAPSHOT',
    options jsonb DEFAULT '{}',
    if_not_exists boolean DEFAULT false,
    or_replace boolean DEFAULT false
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_create_group';
COMMENT ON FUNCTION trickle.create_group IS 'create a cursor on a stream';

DROP FUNCTION trickle.create_transformation;
CREATE FUNCTION trickle.create_transformation(
    name text,
    stream text,
    handler regprocedure,
    options jsonb DEFAULT '{}',
    if_not_exists boolean DEFAULT false,
    or_replace boolean DEFAULT false
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_create_transformation';
COMMENT ON FUNCTION trickle.create_transformation IS 'have a function called once with each change of a stream';

DROP FUNCTION trickle.create_sync;
CREATE FUNCTION trickle.create_sync(
    name text,
    stream text,
    server name,
    options jsonb DEFAULT '{}',
    if_not_exists boolean DEFAULT false,
    or_replace boolean DEFAULT false
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_create_sync';
COMMENT ON FUNCTION trickle.create_sync IS 'keep a copy of a stream''s tables current in another store';

DROP FUNCTION trickle.create_live_query;
CREATE FUNCTION trickle.create_live_query(
    name text, query text, key text[] DEFAULT NULL, options jsonb DEFAULT '{}', if_not_exists boolean DEFAULT false,
    or_replace boolean DEFAULT false
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_create_live_query';
COMMENT ON FUNCTION trickle.create_live_query IS 'register a query that roles can subscribe to';

DROP FUNCTION trickle.live_events;
CREATE FUNCTION trickle.live_events(
    resume_token text,
    wait interval DEFAULT '0',
    OUT sequence bigint,
    OUT event text,
    OUT key jsonb,
    OUT row_index int,
    OUT data jsonb,
    OUT is_last boolean,
    OUT resume_token text,
    OUT snapshot pg_snapshot,
    with_progress boolean DEFAULT false
) RETURNS SETOF record
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_live_events';
COMMENT ON FUNCTION trickle.live_events IS 'the events of a subscription that follow a resume token';

ALTER TABLE trickle_store.live_query ADD is_slow boolean NOT NULL DEFAULT false;
ALTER TABLE trickle_store.live_query ADD relations oid[] NOT NULL DEFAULT '{}';
ALTER TABLE trickle_store.live_query ADD layout bigint NOT NULL DEFAULT 0;
ALTER TABLE trickle_store.live_result ADD frontier bytea;
ALTER TABLE trickle_store.live_diff ADD frontier bytea;
ALTER TABLE trickle_store.live_subscription ADD user_digest bigint NOT NULL DEFAULT 0;
DROP INDEX trickle_store.live_subscription_by_role;
CREATE INDEX live_subscription_by_role ON trickle_store.live_subscription (role_id, user_digest);

CREATE OR REPLACE VIEW trickle.live_subscriptions WITH (security_barrier) AS
SELECT
    s.id AS subscription_id,
    s.live_query COLLATE pg_catalog."default" AS live_query,
    s.role_id::regrole AS subscriber,
    r.settings,
    r.parameters,
    r.id AS result_id,
    CASE WHEN r.error IS NULL THEN 'ACTIVE' ELSE 'ERROR' END AS status,
    r.error AS last_error,
    r.row_count,
    r.bytes,
    r.replay_events,
    r.replay_bytes,
    c.key_requeries,
    c.full_requeries,
    c.full_requery_reasons,
    s.created_at,
    s.expires_at
FROM trickle_store.live_subscription AS s
INNER JOIN trickle_store.visible_live_query AS v ON s.live_query = v.name
LEFT JOIN LATERAL (
    SELECT e.* FROM trickle_store.live_result AS e WHERE e.identity_digest = s.identity_digest ORDER BY e.id LIMIT 1
) AS r ON true
CROSS JOIN LATERAL trickle_store.describe_requeries(coalesce(r.requeries, '{}')) AS c
WHERE v.is_own OR (
    pg_catalog.pg_get_userbyid(s.role_id) = current_user AND NOT EXISTS (
        SELECT 1 FROM pg_catalog.unnest(r.settings) AS t (setting)
        CROSS JOIN LATERAL pg_catalog.split_part(t.setting, '=', 1) AS n (name)
        WHERE t.setting <> n.name || '=' || coalesce(pg_catalog.current_setting(n.name, true), '')
    )
);

CREATE FUNCTION trickle_store.skip_write() RETURNS trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_skip_write';

CREATE OR REPLACE VIEW trickle.progress WITH (security_barrier) AS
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

DROP FUNCTION trickle.drop_stream;
CREATE FUNCTION trickle.drop_stream(name text, if_exists boolean DEFAULT false, confirm text DEFAULT NULL) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_stream';
COMMENT ON FUNCTION trickle.drop_stream IS 'drop a stream, with its groups and transformations';

DROP FUNCTION trickle.drop_transformation;
CREATE FUNCTION trickle.drop_transformation(name text, if_exists boolean DEFAULT false, confirm text DEFAULT NULL)
RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_transformation';
COMMENT ON FUNCTION trickle.drop_transformation IS 'drop a transformation, with what it has in quarantine';

ALTER TABLE trickle_control.generation ADD warning text, ADD warned_at timestamptz,
ADD compared_tables bigint NOT NULL DEFAULT 0, ADD differences_so_far bigint NOT NULL DEFAULT 0,
ADD next_leaf oid NOT NULL DEFAULT 0, ADD next_file oid NOT NULL DEFAULT 0, ADD next_block bigint NOT NULL DEFAULT 0,
ADD next_cursor text, ADD differences_in_table bigint NOT NULL DEFAULT 0,
ADD stale_tables oid[], ADD sent_through bigint NOT NULL DEFAULT 0, ADD retry_at timestamptz;

-- Partitions, dead letters, backfills and epochs.

ALTER TABLE trickle_control.progress ADD retained_since timestamptz, ADD standbys text[];
UPDATE trickle_control.progress AS p SET retained_since = now() - s.resume_window
FROM trickle_control.stream AS s
WHERE p.stream = s.stream;
ALTER TABLE trickle_control.progress ALTER retained_since SET NOT NULL;

ALTER TABLE trickle_control.selection
ADD condition text, ADD condition_tree text, ADD condition_columns oid[], ADD condition_names text[],
ADD partition_table text, ADD partition_columns oid[], ADD partition_names text[];

ALTER TABLE trickle_control.lease
ADD seat integer NOT NULL DEFAULT 0, DROP CONSTRAINT lease_pkey, ADD PRIMARY KEY (group_id, seat);
ALTER TABLE trickle_control.lease ALTER seat DROP DEFAULT;

ALTER TABLE trickle_control.hold
ADD partition_skips bytea NOT NULL DEFAULT '', ADD backfilled_through bigint NOT NULL DEFAULT 0,
ADD last_piece bigint NOT NULL DEFAULT 0;
ALTER TABLE trickle_control.hold
ALTER partition_skips DROP DEFAULT, ALTER backfilled_through DROP DEFAULT, ALTER last_piece DROP DEFAULT;
UPDATE trickle_control.hold AS h SET backfilled_through = c.tolerated_through
FROM trickle_control.checkpoint AS c
WHERE h.group_id = c.group_id;

ALTER TABLE trickle_control.snapshot ADD group_id oid NOT NULL DEFAULT 0;
ALTER TABLE trickle_control.snapshot ALTER group_id DROP DEFAULT;

ALTER TABLE trickle_control.quarantine ADD replayed_at bigint NOT NULL DEFAULT 0;
ALTER TABLE trickle_control.quarantine ALTER replayed_at DROP DEFAULT;

CREATE TABLE trickle_control.epoch (
    stream oid NOT NULL,
    epoch bigint NOT NULL,
    system_identifier bigint NOT NULL,
    timeline bigint NOT NULL,
    -- The greatest that this server has of it.
    commit_lsn pg_lsn NOT NULL,
    -- This server is known to have all that was delivered in it.
    is_whole boolean NOT NULL,
    PRIMARY KEY (stream, epoch)
);

CREATE TABLE trickle_control.partition (
    group_id oid NOT NULL,
    number integer NOT NULL,
    -- Of the lease whose share it is in.
    seat integer NOT NULL,
    -- As in the group's checkpoint, which counts in their place where it is further on.
    stream_position bigint NOT NULL,
    tolerated_through bigint NOT NULL,
    PRIMARY KEY (group_id, number)
) WITH (fillfactor = 25);

CREATE TABLE trickle_control.insertion (
    stream oid NOT NULL,
    group_id oid NOT NULL,
    id bigint NOT NULL,
    -- The table to backfill, or zero for the dead letters that are due.
    relation oid NOT NULL,
    -- How far a backfill has got: in which of the table's leaves, by which index, and to which key.
    leaf oid NOT NULL,
    key_index oid NOT NULL,
    last_key bytea NOT NULL,
    -- Or, where no index will do: the snapshot that has the table's rows, and how many of them are in pieces.
    snapshot_id bigint NOT NULL,
    copied_rows bigint NOT NULL,
    -- It goes on once the group has been given this position.
    awaited_position bigint NOT NULL,
    PRIMARY KEY (stream, group_id, id)
) WITH (fillfactor = 25);

CREATE TABLE trickle_store.restored_method (
    name text COLLATE "C" NOT NULL,
    consumer oid NOT NULL,
    PRIMARY KEY (name, consumer)
);

DROP FUNCTION trickle.alter_stream;
CREATE FUNCTION trickle.alter_stream(
    name text, tables regclass[] DEFAULT NULL, options jsonb DEFAULT NULL, status text DEFAULT NULL
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_alter_stream';
COMMENT ON FUNCTION trickle.alter_stream IS 'change a stream''s tables or options, or pause or resume its groups';

DROP FUNCTION trickle.reset_group;
CREATE FUNCTION trickle.reset_group(
    stream text, group_name text, start text, confirm text, at text DEFAULT NULL
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_reset_group';
COMMENT ON FUNCTION trickle.reset_group IS 'start a group again';

DROP FUNCTION trickle.acquire_lease;
CREATE FUNCTION trickle.acquire_lease(
    stream text,
    group_name text,
    holder text,
    ttl interval DEFAULT '30s',
    last_change_id text DEFAULT NULL
) RETURNS bigint
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_acquire_lease';
COMMENT ON FUNCTION trickle.acquire_lease IS 'take or renew the right to read for a group; NULL if another has it';

DROP FUNCTION trickle.wait_for_stream;
CREATE FUNCTION trickle.wait_for_stream(
    stream text, group_name text, timeout interval DEFAULT '10s', fencing_token bigint DEFAULT NULL
) RETURNS boolean
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_wait_for_stream';
COMMENT ON FUNCTION trickle.wait_for_stream IS 'wait until a group has something to read';

CREATE FUNCTION trickle.backfill_group(stream text, group_name text, tables regclass[]) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_backfill_group';
COMMENT ON FUNCTION trickle.backfill_group IS 'give a group the rows of some tables, in pieces between its changes';

CREATE FUNCTION trickle.reject_change(
    stream text, group_name text, fencing_token bigint, change_id text, reason text
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_reject_change';
COMMENT ON FUNCTION trickle.reject_change IS 'set a change aside in the quarantine, with the reason';

COMMENT ON FUNCTION trickle.resolve_poison IS 'retry, quarantine, replay or drop a change that could not be applied';

CREATE OR REPLACE VIEW trickle_store.visible_stream AS
SELECT
    c.oid AS stream,
    c.relname::text COLLATE pg_catalog."default" AS name,
    c.relowner AS owner,
    pg_catalog.pg_has_role(c.relowner, 'USAGE') AS is_own
FROM trickle_control.stream AS s
INNER JOIN pg_catalog.pg_class AS c ON s.stream = c.oid
WHERE trickle_store.is_granted_select(c.oid) OR trickle_store.admin_role() IS NOT NULL;

ALTER TABLE trickle_control.consumer_group ADD error_code text;
ALTER TABLE trickle_control.quarantine_row ADD error_code text;

CREATE OR REPLACE VIEW trickle_store.visible_group WITH (security_barrier) AS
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

CREATE OR REPLACE VIEW trickle.groups WITH (security_barrier) AS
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

CREATE OR REPLACE VIEW trickle.quarantine WITH (security_barrier) AS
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
GRANT SELECT ON trickle.streams, trickle.groups, trickle.transformations, trickle.quarantine TO public;

COMMENT ON VIEW trickle.quarantine IS 'what groups, transformations and syncs have set aside';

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
GRANT SELECT ON trickle.group_partitions TO public;

CREATE TABLE trickle_control.kept_checkpoint (
    server oid NOT NULL,
    sync text COLLATE "C" NOT NULL,
    checkpoint text NOT NULL,
    PRIMARY KEY (server, sync)
);

-- A table that a log gets in pieces of a stored snapshot (sync/pipeline/tally.hpp).
CREATE TABLE trickle_control.tally (
    group_id oid NOT NULL,
    id bigint NOT NULL,
    relation oid NOT NULL,
    -- The position of that snapshot, and the last whose changes have been counted.
    since bigint NOT NULL,
    through bigint NOT NULL,
    -- The position of the table's next snapshot, if there is one. Zero once only its counts are left to remove.
    until bigint NOT NULL,
    -- The next snapshot has taken the place of its own, so the log has kept the table's rows.
    is_void boolean NOT NULL,
    PRIMARY KEY (group_id, id)
) WITH (fillfactor = 25);

-- How things stand after one change, for the rows with one hash. The hash zero stands for a TRUNCATE.
CREATE TABLE trickle_control.tally_count (
    tally_id bigint NOT NULL,
    row_hash bigint NOT NULL,
    stream_position bigint NOT NULL,
    ordinal bigint NOT NULL,
    -- How many the log has, and how many the pieces to come must leave out.
    held bigint NOT NULL,
    early bigint NOT NULL,
    PRIMARY KEY (tally_id, row_hash, stream_position, ordinal)
);

DROP FUNCTION trickle.drop_sync;
CREATE FUNCTION trickle.drop_sync(name text, if_exists boolean DEFAULT false, confirm text DEFAULT NULL) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_sync';
COMMENT ON FUNCTION trickle.drop_sync IS 'drop a sync, and leave its destination as it is';

CREATE OR REPLACE VIEW trickle_store.visible_generation AS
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
GRANT SELECT ON trickle.destinations, trickle.syncs TO public;

ALTER TABLE trickle_store.live_key REPLICA IDENTITY FULL;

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

CREATE OR REPLACE VIEW trickle_store.watched_table AS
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

CREATE VIEW trickle_store.table_reader AS
SELECT DISTINCT
    coalesce(i.inhparent, s.source) AS upstream,
    s.consumer,
    s.ordered_since IS NOT NULL AS is_ordered
FROM trickle_store.subscription AS s
INNER JOIN trickle_store.source AS o ON s.source = o.source
LEFT JOIN pg_catalog.pg_inherits AS i ON s.source = i.inhrelid
WHERE o.method = 'REFRESH';
GRANT SELECT ON trickle_store.watched_refresh, trickle_store.table_reader TO public;

CREATE OR REPLACE VIEW trickle_store.watched_output_consumer AS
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

CREATE OR REPLACE VIEW trickle_store.watched_group AS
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

CREATE OR REPLACE VIEW trickle_store.watched_live_query AS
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

CREATE OR REPLACE FUNCTION trickle_store.table_findings(patience interval) RETURNS SETOF trickle_store.finding
LANGUAGE sql VOLATILE
BEGIN ATOMIC
    WITH RECURSIVE watched AS MATERIALIZED (SELECT * FROM trickle_store.watched_table),

    -- Each table that stands still for a reason of its own, with itself and all that are built on it.
    stoppage (culprit, name, status, stream_table) AS (
        SELECT t.stream_table, t.name, t.status, t.stream_table
        FROM watched AS t
        WHERE t.status <> 'ACTIVE' AND NOT (t.status = 'ERROR' AND t.is_held_up)
        UNION
        SELECT s.culprit, s.name, s.status, r.consumer
        FROM stoppage AS s
        INNER JOIN trickle_store.table_reader AS r ON s.stream_table = r.upstream
    ),

    upstream AS (
        SELECT DISTINCT ON (s.stream_table)
            s.stream_table,
            s.name,
            pg_catalog.format(
                'it is built on %s, which %s', s.name,
                CASE s.status
                    WHEN 'ERROR' THEN 'cannot be refreshed'
                    WHEN 'SUSPENDED' THEN 'is suspended'
                    ELSE 'has not been filled'
                END
            ) AS problem
        FROM stoppage AS s
        WHERE s.stream_table <> s.culprit
        ORDER BY s.stream_table, s.status, s.name
    )

    -- From 1 on, only the first that holds, since the later ones follow from it.
    SELECT DISTINCT ON (t.id, f.place = 0) f.severity, 'stream_table' AS component, t.id, t.name, f.problem, f.next_step
    FROM watched AS t
    LEFT JOIN upstream AS u ON t.stream_table = u.stream_table
    LEFT JOIN trickle.rollups AS r ON t.stream_table = r.stream_table
    CROSS JOIN LATERAL (
        VALUES
        (
            0, r.is_in_doubt,
            'WARNING',
            'its frozen rows are in doubt, since changes may have been lost: '
            || coalesce(r.doubtful_range, 'its owner can see which'),
            'Call trickle.rewrite_history() with that condition, or with the same rows to accept them.'
        ),
        (
            1, t.status = 'ERROR' AND t.is_held_up,
            'ERROR', coalesce(u.problem, t.error, t.obstacle),
            coalesce(
                'See to ' || u.name || ' first.',
                'Refresh the stream tables that it reads, or have their owners do so, and then this one.'
            )
        ),
        (
            2, t.status = 'ERROR' AND t.has_failed,
            'ERROR', 'its refresh fails: ' || t.error,
            CASE
                WHEN t.last_initiator = 'MANUAL' AND t.error ~ 'SQLSTATE TK00[12][)]$'
                    THEN pg_catalog.format('Call trickle.repair_stream_table(%L).', t.name)
                WHEN t.last_initiator = 'MANUAL'
                    THEN pg_catalog.format('Mend the cause, then call trickle.refresh_stream_table(%L).', t.name)
                ELSE 'Mend the cause, which the server log has in full. The scheduler keeps trying.'
            END
        ),
        (
            3, t.is_cut_off AND t.lag IS NOT NULL,
            'ERROR', 'it has fallen further behind than trickle.max_retention allows',
            pg_catalog.format('Call trickle.repair_stream_table(%L).', t.name)
        ),
        (
            4, t.status = 'ERROR',
            'ERROR', t.obstacle,
            pg_catalog.format('Mend that, or call trickle.repair_stream_table(%L).', t.name)
        ),
        (
            5, t.status = 'SUSPENDED',
            'WARNING',
            'it is suspended' || coalesce(', and ' || trickle_store.briefly(nullif(t.lag, '0')) || ' behind', ''),
            pg_catalog.format('Call trickle.alter_stream_table(%L, status => ''ACTIVE'').', t.name)
        ),
        (
            6, t.status = 'INITIALIZING',
            'WARNING', 'it has not been filled yet',
            CASE
                WHEN t.is_external THEN 'Have its coordinator refresh it.'
                ELSE pg_catalog.format('Wait for its schedule, or call trickle.refresh_stream_table(%L).', t.name)
            END
        ),
        (
            7, t.lag > t.target_lag + patience AND NOT t.is_external,
            'WARNING',
            pg_catalog.format(
                'it is %s behind, with a target of %s%s', trickle_store.briefly(t.lag), t.schedule, ': ' || u.problem
            ),
            coalesce(
                'See to ' || u.name || ' first.',
                'Look in trickle.progress for a refresh that is slow or blocked, of this table or one that it reads.'
            )
        ),
        (
            8, t.is_fresh AND t.target_lag IS DISTINCT FROM interval '0'
            AND (trickle_store.read_counts(t.stream_table)).backlogged_at > pg_catalog.now() - interval '5 min',
            'WARNING', 'fresh reads have had to run its query, because too many changes were pending',
            pg_catalog.format('Give it a faster schedule than %s, with trickle.alter_stream_table().', t.schedule)
        )
    ) AS f (place, is_so, severity, problem, next_step)
    WHERE f.is_so
    ORDER BY t.id, f.place = 0, f.place;
END;

CREATE OR REPLACE FUNCTION trickle_store.group_findings(patience interval) RETURNS SETOF trickle_store.finding
LANGUAGE sql VOLATILE
BEGIN ATOMIC
    SELECT f.severity, f.component, g.id, g.name, f.problem, f.next_step
    FROM trickle_store.watched_group AS g
    CROSS JOIN LATERAL (
        SELECT
            CASE WHEN g.kind = 'sync' THEN 'sync' ELSE 'group' END AS component,
            coalesce(': ' || g.error, '') AS why,
            CASE
                WHEN g.kind = 'group'
                    THEN pg_catalog.format('trickle.alter_group(%L, %L, ''ACTIVE'')', g.stream_name, g.own_name)
                ELSE pg_catalog.format('trickle.alter_%s(%L, status => ''ACTIVE'')', g.kind, g.own_name)
            END AS resuming,
            CASE
                WHEN g.kind <> 'group' THEN 'Check that max_worker_processes has room, and that it can keep up.'
                WHEN g.is_leased THEN 'Check that its reader acknowledges what it reads.'
                ELSE 'Start its reader: nobody holds its lease.'
            END AS hurrying
    ) AS w
    CROSS JOIN LATERAL (
        VALUES
        (
            g.state = 'RESEED_REQUIRED',
            'ERROR', 'checkpoint', 'it cannot go on from its checkpoint: ' || g.reason,
            -- Neither skips a change that can still be read.
            pg_catalog.format(
                CASE
                    WHEN g.reason = 'its checkpoint is from before a failover or a recovery'
                        THEN 'Call trickle.reset_group(%L, %L, ''CHECKPOINT'', %2$L). '
                        || 'If this server may lack commits that its reader has seen, give RESUME instead.'
                    ELSE 'Call trickle.reset_group(%L, %L, ''RESUME'', %2$L).'
                END,
                g.stream_name, g.own_name
            )
        ),
        (
            g.state = 'PAUSED' AND g.poison_change IS NOT NULL,
            'ERROR', w.component, g.reason || w.why,
            pg_catalog.format(
                'Call trickle.resolve_poison(%L, %L, ''RETRY''), or ''QUARANTINE'' to go past it.',
                g.own_name, g.poison_change
            )
        ),
        (
            g.state IN ('PAUSED', 'FAILED') AND g.poison_change IS NULL,
            CASE WHEN g.reason = 'it was paused' THEN 'WARNING' ELSE 'ERROR' END, w.component,
            g.reason || w.why, 'When it may go on, call ' || w.resuming || '.'
        ),
        (
            g.state = 'SUSPENDED',
            'ERROR', 'sync', 'it is suspended: ' || g.reason,
            'If this database is the one to write to the destination, call ' || w.resuming || '.'
        ),
        (
            g.state = 'REBUILDING',
            'WARNING', 'sync', 'it stands still until its rebuild is swapped in: ' || g.reason,
            'Watch rebuild_status in trickle.syncs.'
        ),
        (
            g.state = 'RETRYING',
            'ERROR', 'retry', 'its tries have failed ' || g.failure_count || ' times in a row' || w.why,
            CASE
                WHEN pg_catalog.strpos(g.reason, 'on_existing') > 0
                    THEN pg_catalog.format(
                        'Empty the target, or call trickle.alter_sync(%L, ''{"on_existing": "replace"}'').', g.own_name
                    )
                ELSE 'Check the destination, and the sync''s server and user mapping. It keeps trying.'
            END
        ),
        (
            g.state = 'ACTIVE' AND g.snapshot_taken_at IS NULL AND g.lag > patience,
            'WARNING', w.component,
            pg_catalog.format(
                'it is %s behind, with %s transactions to go', trickle_store.briefly(g.lag), g.queued_transactions
            ),
            w.hurrying
        ),
        (
            g.state = 'ACTIVE' AND trickle_store.age_of(g.snapshot_taken_at) > patience,
            'WARNING', 'snapshot',
            pg_catalog.format(
                'it has yet to finish a snapshot of %s rows, taken %s ago',
                g.snapshot_rows, trickle_store.briefly(trickle_store.age_of(g.snapshot_taken_at))
            ),
            w.hurrying
        ),
        (
            g.kind = 'sync' AND g.state = 'ACTIVE' AND g.reason LIKE '%for its destination%',
            'WARNING', 'sync', g.reason, 'Look at the destination for a lock, an overload or a broken network.'
        ),
        (
            g.state = 'ACTIVE' AND g.reason LIKE 'its backfill%',
            'WARNING', 'snapshot', g.reason, 'Give the table a primary key, or call trickle.reset_group().'
        ),
        (
            g.warning IS NOT NULL,
            'WARNING', 'sync', 'within the last day, ' || g.warning, 'The manual''s page on destinations has the limits.'
        ),
        (
            g.quarantined > 0,
            'WARNING', 'quarantine',
            CASE WHEN g.kind = 'group' THEN 'dead letters' ELSE 'changes' END || ' in quarantine: ' || g.quarantined,
            'Have its owner look in trickle.quarantine, then call trickle.resolve_poison() with REPLAY.'
        ),
        (
            g.difference_count > 0,
            'WARNING', 'reconciliation', 'keys that differed at the last comparison: ' || g.difference_count,
            pg_catalog.format('Call trickle.reconcile_sync(%L, repair => true), then again to confirm.', g.own_name)
        )
    ) AS f (is_so, severity, component, problem, next_step)
    WHERE f.is_so;
END;

CREATE OR REPLACE VIEW trickle_store.node AS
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

CREATE OR REPLACE VIEW trickle_store.edge AS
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

CREATE OR REPLACE FUNCTION trickle_store.table_report(stream_table oid, with_plan boolean) RETURNS text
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

CREATE OR REPLACE FUNCTION trickle_store.overview() RETURNS text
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

DO $$
DECLARE
    item record;
    kept record;
BEGIN
    FOR item IN
        SELECT p.oid::regprocedure AS function, (g.value ->> 1)::aclitem[] AS grants
        FROM jsonb_each(current_setting('trickle_update.grants')::jsonb) AS g
        INNER JOIN pg_proc AS p ON p.pronamespace = 'trickle'::regnamespace AND p.proname = g.value ->> 0
        WHERE NOT EXISTS (SELECT FROM pg_proc AS same WHERE same.oid = g.key::oid)
    LOOP
        EXECUTE format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', item.function);
        FOR kept IN SELECT * FROM aclexplode(item.grants) LOOP
            EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s %s', item.function,
                           CASE kept.grantee WHEN 0 THEN 'PUBLIC' ELSE kept.grantee::regrole::text END,
                           CASE WHEN kept.is_grantable THEN 'WITH GRANT OPTION' END);
        END LOOP;
        -- They are the user's and not the extension's, so dumps must have them.
        DELETE FROM pg_init_privs WHERE classoid = 'pg_proc'::regclass AND objoid = item.function;
    END LOOP;
END
$$;

-- Token issuers.

CREATE TABLE trickle_store.token_issuer (
    name text COLLATE pg_catalog."C" PRIMARY KEY,
    -- The option's JSON, which may have secrets in it.
    keys text NOT NULL,
    key_descriptions jsonb NOT NULL,
    issuer text,
    audience text[],
    roles oid[] NOT NULL,
    anonymous_role oid,
    created_at timestamptz NOT NULL,
    -- These three are as in access_token.
    created_by oid NOT NULL,
    logins oid[] NOT NULL,
    member oid NOT NULL
);
-- pg_read_all_data may read pg_statistic.
ALTER TABLE trickle_store.token_issuer ALTER keys SET STATISTICS 0;

CREATE FUNCTION trickle.create_token_issuer(
    name text, options jsonb, if_not_exists boolean DEFAULT false, or_replace boolean DEFAULT false
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_create_token_issuer';
COMMENT ON FUNCTION trickle.create_token_issuer IS 'accept the JWTs of an application for live queries';

CREATE FUNCTION trickle.drop_token_issuer(name text, if_exists boolean DEFAULT false) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_token_issuer';
COMMENT ON FUNCTION trickle.drop_token_issuer IS 'stop accepting the JWTs of a token issuer';

CREATE FUNCTION trickle_store.is_issuer_in_force(name text) RETURNS boolean
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_is_issuer_in_force';

CREATE VIEW trickle.token_issuers WITH (security_barrier) AS
SELECT
    name COLLATE pg_catalog."default" AS name,
    key_descriptions AS keys,
    issuer,
    audience,
    roles::regrole[] AS roles,
    anonymous_role::regrole AS anonymous_role,
    created_by::regrole AS created_by,
    created_at,
    trickle_store.is_issuer_in_force(name) AS is_in_force
FROM trickle_store.token_issuer
WHERE pg_catalog.pg_has_role(created_by, 'USAGE') OR trickle_store.admin_role() = 'trickle_admin';
GRANT SELECT ON trickle.token_issuers TO public;
COMMENT ON VIEW trickle.token_issuers IS 'whose JWTs are accepted, and as which roles';

CREATE OR REPLACE FUNCTION trickle_store.live_findings(patience interval) RETURNS SETOF trickle_store.finding
LANGUAGE sql VOLATILE
BEGIN ATOMIC
    SELECT f.severity, f.component, q.id, q.name, f.problem, f.next_step
    FROM trickle_store.watched_live_query AS q
    CROSS JOIN LATERAL (
        VALUES
        (
            q.has_failed,
            'ERROR', 'live', 'the worker cannot follow it' || coalesce(': ' || q.error, ''),
            'Mend what last_error in trickle.live_queries tells its owner. The worker keeps trying.'
        ),
        (
            q.failing > 0,
            'ERROR', 'live', 'results whose requery fails: ' || q.failing || coalesce('. One cause: ' || q.cause, ''),
            'Have its owner look at last_error in trickle.live_subscriptions.'
        ),
        (
            q.lag > patience,
            'WARNING', 'live', 'it is ' || trickle_store.briefly(q.lag) || ' behind',
            'Look for a lock on its tables, or for a live query whose requeries need an index.'
        ),
        (
            q.oversized > 0,
            'ERROR', 'quota', 'results that are larger than their role may have: ' || q.oversized,
            'Raise trickle.max_live_result for the role.'
        ),
        (
            q.shortest_replay < '10s',
            'WARNING', 'replay',
            'a subscriber that is away for ' || trickle_store.briefly(q.shortest_replay) || ' can get a RESET',
            'Create it with a larger replay_events.'
        )
    ) AS f (is_so, severity, component, problem, next_step)
    WHERE f.is_so
    UNION ALL
    SELECT
        CASE WHEN r.used >= r.quota THEN 'ERROR' ELSE 'WARNING' END AS severity,
        'quota' AS component,
        NULL AS id,
        r.name,
        pg_catalog.format('the role has %s of the %s live subscriptions that it may', r.used, r.quota) AS problem,
        'Raise trickle.max_live_subscriptions for the role.' AS next_step
    FROM trickle_store.watched_quota AS r
    WHERE r.used >= 0.9 * r.quota
    UNION ALL
    SELECT
        'ERROR' AS severity,
        'http' AS component,
        NULL AS id,
        i.name,
        'the token issuer is not in force, so its JWTs are refused' AS problem,
        'Replace it as a role that can log in, and can SET ROLE to each of its roles.' AS next_step
    FROM trickle.token_issuers AS i
    WHERE NOT i.is_in_force;
END;

-- What no view needs any more.

DROP FUNCTION trickle_store.backlog;
DROP TABLE trickle_store.follower, trickle_control.old_quarantine, trickle_control.replay;
ALTER TABLE trickle_store.state DROP home, DROP reseed_count, DROP reseed_reason;
ALTER TABLE trickle_store.output_consumer DROP stream_table, DROP name, DROP owner;
ALTER TABLE trickle_control.progress DROP home;
ALTER TABLE trickle_control.generation DROP home;
ALTER TABLE trickle_control.consumer_group
DROP stream, DROP name, DROP owner, DROP reseed_count, DROP reseed_reason, DROP reader;

CREATE FUNCTION trickle_store.update_objects() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'trickle_update_objects';
SELECT trickle_store.update_objects();
DROP FUNCTION trickle_store.update_objects;

-- The delta relations come to read the view. They must not depend on the users' types and collations.
DO $$
DECLARE
    view regclass;
BEGIN
    FOR view IN SELECT c.oid FROM trickle_store.output_log AS l INNER JOIN pg_class AS c ON c.oid = l.delta_relation
    LOOP
        EXECUTE format('CREATE OR REPLACE VIEW %s AS %s', view, regexp_replace(
            pg_get_viewdef(view), '(\n\s+FROM trickle_store\.)output_chunk c,', '\1output_place c,'));
        DELETE FROM pg_depend
        WHERE classid = 'pg_rewrite'::regclass AND objid IN (SELECT oid FROM pg_rewrite WHERE ev_class = view)
            AND refclassid IN ('pg_type'::regclass, 'pg_collation'::regclass);
    END LOOP;
END
$$;
REVOKE SELECT (stream_table, token, first_ordinal) ON trickle_store.output_chunk FROM public;

CALL trickle_store.guard_relations();

DO $$
BEGIN
    EXECUTE format('ALTER SCHEMA trickle_control RENAME TO %I', current_setting('trickle.relay_schema'));
END
$$;
