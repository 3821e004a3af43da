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

-- New and changed functions and views, as the install script has them.

CREATE TYPE trickle.definition;

CREATE FUNCTION trickle_store.definition_in(cstring) RETURNS trickle.definition
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_definition_in';

CREATE FUNCTION trickle_store.definition_out(trickle.definition) RETURNS cstring
LANGUAGE c STABLE STRICT PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'trickle_definition_out';

CREATE TYPE trickle.definition (
    INPUT = trickle_store.definition_in, OUTPUT = trickle_store.definition_out, LIKE = pg_catalog.text
);
COMMENT ON TYPE trickle.definition IS 'carries part of a definition through a dump';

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

CREATE FUNCTION trickle_store.note_damage() RETURNS trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_note_damage';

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
CROSS JOIN LATERAL trickle_store.backlog(s.source, 0) AS b
WHERE (s.is_read OR s.wants_wal)
    AND (pg_catalog.has_any_column_privilege(s.source, 'SELECT') OR trickle_store.duty() IS NOT NULL);

ALTER TABLE trickle_store.instance REPLICA IDENTITY FULL;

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
        WHEN s.moment IS NULL THEN 'INITIALIZING'
        WHEN o.obstacle IS NOT NULL THEN 'ERROR'
        ELSE 'ACTIVE'
    END AS status,
    CASE WHEN s.moment IS NOT NULL THEN o.obstacle END AS obstacle
FROM trickle_store.definition AS d
INNER JOIN trickle_store.state AS s ON d.stream_table = s.stream_table
CROSS JOIN LATERAL trickle_store.obstacle_of(d.stream_table) AS o (obstacle);

CREATE OR REPLACE VIEW trickle.stream_tables WITH (security_barrier) AS
SELECT
    d.stream_table::regclass AS stream_table,
    t.status,
    d.refresh_mode,
    d.schedule,
    CASE WHEN s.moment IS NOT NULL THEN trickle_store.lag_of(d.stream_table) END AS lag,
    s.data_timestamp,
    s.last_refresh_at,
    s.last_action,
    coalesce(CASE WHEN v.is_own THEN s.last_error END, t.obstacle) AS last_error,
    CASE WHEN v.is_own THEN s.last_reason END AS last_reason,
    v.owner::regrole AS owner,
    trickle_store.query_of(d.stream_table) AS query,
    d.notify_channel,
    CASE WHEN d.is_external THEN 'EXTERNAL' ELSE 'MANAGED' END AS orchestration_mode
FROM trickle_store.definition AS d
INNER JOIN trickle_store.state AS s ON d.stream_table = s.stream_table
INNER JOIN trickle_store.table_status AS t ON d.stream_table = t.stream_table
INNER JOIN trickle_store.visible_table AS v ON d.stream_table = v.stream_table;

DROP EVENT TRIGGER trickle_version_start;
CREATE EVENT TRIGGER trickle_version_start ON ddl_command_start
WHEN TAG IN ('ALTER TABLE', 'CREATE RULE', 'ALTER RULE', 'DROP EXTENSION', 'DROP OWNED', 'DROP SCHEMA')
EXECUTE FUNCTION trickle_store.follow_version();
ALTER EVENT TRIGGER trickle_version_start ENABLE ALWAYS;

DROP FUNCTION trickle.drop_stream;
CREATE FUNCTION trickle.drop_stream(name text, if_exists boolean DEFAULT false, confirm text DEFAULT NULL) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_stream';
COMMENT ON FUNCTION trickle.drop_stream IS 'drop a stream, with its groups and transformations';

DROP FUNCTION trickle.drop_transformation;
CREATE FUNCTION trickle.drop_transformation(name text, if_exists boolean DEFAULT false, confirm text DEFAULT NULL)
RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_transformation';
COMMENT ON FUNCTION trickle.drop_transformation IS 'drop a transformation, with what it has in quarantine';

CREATE OR REPLACE VIEW trickle_store.visible_stream AS
SELECT
    c.oid AS stream,
    c.relname::text COLLATE pg_catalog."default" AS name,
    c.relowner AS owner,
    pg_catalog.pg_has_role(c.relowner, 'USAGE') AS is_own
FROM trickle_control.stream AS s
INNER JOIN pg_catalog.pg_class AS c ON s.stream = c.oid
WHERE trickle_store.is_granted_select(c.oid) OR trickle_store.duty() IS NOT NULL;

CREATE OR REPLACE VIEW trickle_store.visible_group WITH (security_barrier) AS
SELECT
    g.id,
    v.stream,
    v.name AS stream_name,
    v.is_own,
    g.name COLLATE pg_catalog."default" AS name,
    coalesce(nullif(g.owner, 0), v.owner)::regrole AS owner,
    g.start,
    -- Keys are values from rows.
    CASE WHEN trickle_store.is_granted_select(v.stream) THEN g.options ELSE g.options - 'keys' END AS options,
    g.handler,
    g.reader,
    g.reader_options,
    g.poison_change,
    -- It can quote rows.
    CASE WHEN v.is_own OR pg_catalog.pg_has_role(nullif(g.owner, 0), 'USAGE') THEN g.error END AS error,
    g.reseed_count,
    g.reseed_reason,
    s.state,
    s.reason,
    s.delivered_position,
    s.acknowledged_position,
    s.transactions AS queued_transactions,
    s.changes AS queued_changes,
    s.bytes AS queued_bytes,
    greatest(pg_catalog.clock_timestamp() - s.oldest, interval '0') AS lag
FROM trickle_control.consumer_group AS g
INNER JOIN trickle_store.visible_stream AS v ON g.stream = v.stream
CROSS JOIN LATERAL trickle_store.group_status(g.id) AS s;

CREATE OR REPLACE VIEW trickle.groups WITH (security_barrier) AS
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
    c.snapshot_id <> 0 OR c.later_snapshot_id <> 0 AS is_in_snapshot,
    pg_catalog.pg_has_role(g.owner::oid, 'USAGE') AS is_own,
    CASE WHEN pg_catalog.pg_has_role(g.owner::oid, 'USAGE') THEN g.error END AS error
FROM trickle_store.visible_group AS g
LEFT JOIN trickle_control.generation AS n ON g.id = n.group_id
LEFT JOIN trickle_control.checkpoint AS c ON g.id = c.group_id
LEFT JOIN pg_catalog.pg_foreign_server AS s ON n.server = s.oid
WHERE g.reader = 'SYNC';

ALTER TABLE trickle_store.live_key REPLICA IDENTITY FULL;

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
    CASE WHEN s.moment IS NOT NULL THEN trickle_store.lag_of(d.stream_table, true) END AS lag,
    c.is_cut_off,
    -- The text can quote data, and the code cannot.
    CASE
        WHEN v.is_own THEN s.last_error ELSE pg_catalog.substring(s.last_error, '[(](SQLSTATE .....)[)]$')
    END AS error,
    s.refresh_count,
    s.reseed_count,
    s.last_refresh_at,
    h.duration AS last_duration,
    s.last_error IS NOT NULL AS has_failed,
    t.obstacle
FROM trickle_store.definition AS d
INNER JOIN trickle_store.state AS s ON d.stream_table = s.stream_table
INNER JOIN trickle_store.table_status AS t ON d.stream_table = t.stream_table
INNER JOIN trickle_store.visible_table AS v ON d.stream_table = v.stream_table
CROSS JOIN LATERAL trickle_store.observe_cursor(d.stream_table) AS c
LEFT JOIN trickle_store.history AS h ON d.stream_table = h.stream_table AND h.slot = (s.refresh_count - 1) % 100;

CREATE OR REPLACE FUNCTION trickle_store.table_findings(patience interval) RETURNS SETOF trickle_store.finding
LANGUAGE sql VOLATILE
BEGIN ATOMIC
    -- Only the first that holds, since the later ones follow from it.
    SELECT DISTINCT ON (t.id) f.severity, 'stream_table' AS component, t.id, t.name, f.problem, f.next_step
    FROM trickle_store.watched_table AS t
    CROSS JOIN LATERAL (
        VALUES
        (
            1, t.status = 'ERROR' AND t.has_failed,
            'ERROR', 'its refresh fails: ' || coalesce(t.error, 'its owner can see why'),
            'Mend the cause, which the server log has in full. The scheduler keeps trying.'
        ),
        (
            2, t.is_cut_off AND t.lag IS NOT NULL,
            'ERROR', 'it has fallen further behind than trickle.max_retention allows',
            pg_catalog.format('Call trickle.repair_stream_table(%L).', t.name)
        ),
        (
            3, t.status = 'ERROR',
            'ERROR', t.obstacle,
            pg_catalog.format('Mend that, or call trickle.repair_stream_table(%L).', t.name)
        ),
        (
            4, t.status = 'SUSPENDED',
            'WARNING',
            'it is suspended' || coalesce(', and ' || trickle_store.briefly(nullif(t.lag, '0')) || ' behind', ''),
            pg_catalog.format('Call trickle.alter_stream_table(%L, status => ''ACTIVE'').', t.name)
        ),
        (
            5, t.status = 'INITIALIZING',
            'WARNING', 'it has not been filled yet',
            CASE
                WHEN t.is_external THEN 'Have its coordinator refresh it.'
                ELSE pg_catalog.format('Wait for its schedule, or call trickle.refresh_stream_table(%L).', t.name)
            END
        ),
        (
            6, t.lag > t.target_lag + patience AND NOT t.is_external,
            'WARNING',
            pg_catalog.format('it is %s behind, with a target of %s', trickle_store.briefly(t.lag), t.schedule),
            'Look in trickle.progress for a refresh that is slow or blocked, of this table or one that it reads.'
        )
    ) AS f (place, is_so, severity, problem, next_step)
    WHERE f.is_so
    ORDER BY t.id, f.place;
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
            g.quarantined > 0,
            'WARNING', 'quarantine', 'changes in quarantine: ' || g.quarantined,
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
