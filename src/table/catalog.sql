
-- What is known of each stream table.

CREATE TABLE trickle_store.definition (
    stream_table oid PRIMARY KEY,
    -- As the user wrote it; NULL after a restore. The query itself is in the table's rule, with a copy of its options.
    query_text text,
    schedule text NOT NULL,
    refresh_mode text NOT NULL,
    is_suspended boolean NOT NULL,
    -- Column names of the query, in the order of the primary key; NULL if the key is left to inference.
    declared_key text[],
    -- name=value
    pinned_settings text[] NOT NULL,
    notify_channel text,
    -- True only within an ALTER TABLE, while the rule lacks the query.
    is_set_aside boolean NOT NULL,
    is_external boolean NOT NULL
);

CREATE TABLE trickle_store.state (
    stream_table oid PRIMARY KEY,
    refresh_count bigint NOT NULL,
    fingerprint bigint NOT NULL,
    own_file oid NOT NULL,
    is_polled boolean NOT NULL,
    -- The primary key that the extension added, which it may also take away.
    own_key_columns smallint[] NOT NULL,
    -- The snapshot of the base tables that the rows belong to. NULL before the first refresh.
    moment bytea,
    data_timestamp timestamptz,
    last_refresh_at timestamptz,
    last_action text,
    last_reason text,
    last_error text,
    differential_ms_per_change double precision NOT NULL,
    full_ms_per_source_row double precision NOT NULL,
    -- The tables whose rows it was made from.
    parts bytea NOT NULL,
    -- It came from a dump, and has not been refreshed since.
    is_restored boolean NOT NULL,
    -- The database and the timeline in which it was last refreshed.
    home bigint NOT NULL,
    -- How often it has been built anew since it was first filled, and why last.
    reseed_count bigint NOT NULL,
    reseed_reason text,
    -- The cursor that its rows belong to. If the feed has another, one of the two rows has been put back.
    cursor bytea,
    -- Changes with the version of a collation that it uses. NULL if that is not known.
    collation_versions bigint
) WITH (fillfactor = 25);

CREATE TABLE trickle_store.arrangement (
    stream_table oid NOT NULL,
    stage integer NOT NULL,
    relation oid NOT NULL,
    kind text NOT NULL,
    generation bigint NOT NULL,
    latest_refresh_id bigint NOT NULL,
    row_count bigint NOT NULL,
    changes_in bigint NOT NULL,
    deltas_out bigint NOT NULL,
    PRIMARY KEY (stream_table, stage)
) WITH (fillfactor = 25);

-- The IMMEDIATE tables that writers maintain, and the relations through which their sources can be changed.
CREATE TABLE trickle_store.immediate (
    stream_table oid PRIMARY KEY,
    relations oid[] NOT NULL,
    -- Whether the query has a function or an enum of the users'.
    uses_definitions boolean NOT NULL
);

CREATE SEQUENCE trickle_store.refresh_id;

-- A ring of slots for each table, overwritten in place.
CREATE TABLE trickle_store.history (
    stream_table oid NOT NULL,
    slot integer NOT NULL,
    refresh_id bigint NOT NULL,
    started_at timestamptz NOT NULL,
    duration interval NOT NULL,
    initiated_by text NOT NULL,
    action text,
    reason text,
    changes_read bigint,
    rows_inserted bigint,
    rows_deleted bigint,
    error text,
    PRIMARY KEY (stream_table, slot)
) WITH (fillfactor = 70);

CREATE FUNCTION trickle_store.refuse_write() RETURNS trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_refuse_write';

CREATE FUNCTION trickle_store.forget_dropped() RETURNS event_trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_forget_dropped';

CREATE EVENT TRIGGER trickle_forget_dropped ON sql_drop EXECUTE FUNCTION trickle_store.forget_dropped();
ALTER EVENT TRIGGER trickle_forget_dropped ENABLE ALWAYS;

CREATE FUNCTION trickle_store.before_ddl() RETURNS event_trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_before_ddl';

CREATE EVENT TRIGGER trickle_before_ddl ON ddl_command_start
WHEN TAG IN ('ALTER TABLE', 'ALTER FOREIGN TABLE', 'CREATE RULE', 'ALTER RULE', 'DROP RULE', 'DROP TABLE', 'DROP OWNED')
EXECUTE FUNCTION trickle_store.before_ddl();
ALTER EVENT TRIGGER trickle_before_ddl ENABLE ALWAYS;

CREATE FUNCTION trickle_store.after_ddl() RETURNS event_trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_after_ddl';

CREATE EVENT TRIGGER trickle_after_ddl ON ddl_command_end
WHEN TAG IN (
    'ALTER TABLE', 'ALTER FOREIGN TABLE', 'CREATE TABLE', 'CREATE FOREIGN TABLE', 'CREATE SCHEMA', 'CREATE RULE',
    'GRANT'
)
EXECUTE FUNCTION trickle_store.after_ddl();
ALTER EVENT TRIGGER trickle_after_ddl ENABLE ALWAYS;
