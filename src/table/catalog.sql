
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
    is_external boolean NOT NULL,
    -- The condition of a rollup, and the width of a partitioned table's partitions.
    frozen text,
    partition_width text,
    is_fresh boolean NOT NULL DEFAULT false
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
    data_snapshot bytea,
    data_timestamp timestamptz,
    last_refresh_at timestamptz,
    last_action text,
    last_reason text,
    last_error text,
    differential_ms_per_change double precision NOT NULL,
    full_ms_per_source_row double precision NOT NULL,
    -- It came from a dump, and has not been refreshed since.
    is_restored boolean NOT NULL,
    -- The cursor that its rows belong to. If the feed has another, one of the two rows has been put back.
    cursor bytea,
    -- Changes with the version of a collation that it uses. NULL if that is not known.
    collation_versions bigint,
    -- The identity of the database at its last refresh (feed/identity.hpp).
    system_identifier bigint NOT NULL,
    database oid NOT NULL,
    instance_id uuid NOT NULL,
    timeline bigint NOT NULL,
    data_directory bigint NOT NULL,
    -- Until then the clock changes none of its rows. NULL if that is not known.
    due_at timestamptz,
    -- Of a refresh that followed few changes, and took longer than FULL (core/scheduling/cost.hpp).
    excess_ms double precision NOT NULL DEFAULT 0,
    slow_changes bigint NOT NULL DEFAULT 0,
    slow_sources bigint NOT NULL DEFAULT 0,
    -- How its circuit is tuned (plan/tuning/tuning.hpp), and a bit for each source that this was checked against.
    tuning_choices smallint[] NOT NULL DEFAULT '{}',
    costly_tables oid[] NOT NULL DEFAULT '{}',
    reviewed_sources bigint NOT NULL DEFAULT 0,
    -- Of its row in the next table. Zero if that is not known.
    partitions_digest bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 25);

-- The tables whose rows it was made from. They can be thousands, and seldom change.
CREATE TABLE trickle_store.partition_list (
    stream_table oid PRIMARY KEY,
    partitions bytea NOT NULL
);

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
    -- In milliseconds.
    last_time double precision NOT NULL DEFAULT 0,
    total_time double precision NOT NULL DEFAULT 0,
    PRIMARY KEY (stream_table, stage)
) WITH (fillfactor = 25);

-- The stages that a stream table could share, and the arrangements that are shared (table/refresh/shared.hpp).
CREATE TABLE trickle_store.stage_holder (
    relation oid NOT NULL,
    digest bigint NOT NULL,
    is_shared boolean NOT NULL,
    PRIMARY KEY (relation, digest)
);
CREATE INDEX stage_holder_by_digest ON trickle_store.stage_holder (digest, is_shared);

-- The IMMEDIATE tables that writers maintain, and the relations through which their sources can be changed.
CREATE TABLE trickle_store.immediate (
    stream_table oid PRIMARY KEY,
    relations oid[] NOT NULL,
    -- Whether the query has a function or an enum of the users'.
    uses_definitions boolean NOT NULL
);

CREATE TABLE trickle_store.rollup (
    stream_table oid PRIMARY KEY,
    -- The side of its condition that has the columns.
    key text NOT NULL,
    -- A place among the keys is stored as what holds for those below it, such as '< 2026-09-01'. NULL is before all.
    -- The rows below the first are frozen, and the stages hold nothing below the second.
    boundary text,
    state_from text,
    -- The changes that this frontier covers have been counted for the frozen rows, whatever the table's cursor is.
    examined bytea,
    -- The rows between those two places, and when there last were none.
    held_rows bigint NOT NULL,
    released_at timestamptz NOT NULL,
    late_inserts bigint NOT NULL,
    late_deletes bigint NOT NULL,
    -- The ranges of those rows, and the one that is in doubt. Each is empty if it has no end.
    inserted_from text,
    inserted_to text,
    deleted_from text,
    deleted_to text,
    doubt_from text,
    doubt_to text
) WITH (fillfactor = 25);

-- The partitions that a rollup's sources have lost since its last refresh (table/rollups/rollup.hpp).
CREATE TABLE trickle_store.departure (
    stream_table oid NOT NULL,
    partition oid NOT NULL,
    is_released boolean NOT NULL,
    feeds_live_rows boolean NOT NULL,
    PRIMARY KEY (stream_table, partition)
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

CREATE FUNCTION trickle_store.skip_write() RETURNS trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_skip_write';
