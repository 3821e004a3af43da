
-- Output deltas: a log for each table that has consumers, with one batch for each refresh.

CREATE TABLE trickle_store.output_log (
    stream_table oid PRIMARY KEY,
    -- Invalid while there is no consumer.
    delta_relation oid NOT NULL,
    identity_columns smallint[] NOT NULL,
    -- The latest batch's token, and the rows and bytes of all batches so far.
    head bigint NOT NULL,
    total_rows bigint NOT NULL,
    total_bytes bigint NOT NULL,
    advisory_bytes bigint NOT NULL,
    hard_bytes bigint NOT NULL
) WITH (fillfactor = 25);

CREATE TABLE trickle_store.output_batch (
    stream_table oid NOT NULL,
    token bigint NOT NULL,
    total_rows bigint NOT NULL,
    total_bytes bigint NOT NULL,
    refresh_id bigint NOT NULL,
    graph_refresh_id bigint NOT NULL,
    is_exact boolean NOT NULL,
    rows_inserted bigint NOT NULL,
    rows_deleted bigint NOT NULL,
    chunks bigint NOT NULL,
    source_boundary_digest bytea NOT NULL,
    created_at timestamptz NOT NULL,
    PRIMARY KEY (stream_table, token)
);

-- A batch's rows, packed as the feed's are.
CREATE TABLE trickle_store.output_chunk (
    stream_table oid NOT NULL,
    token bigint NOT NULL,
    first_ordinal bigint NOT NULL,
    bytes bytea NOT NULL,
    PRIMARY KEY (stream_table, token, first_ordinal)
) WITH (toast_tuple_target = 8160);
ALTER TABLE trickle_store.output_chunk ALTER bytes SET STORAGE EXTERNAL;

-- For the delta relations, which are their tables' owners' views, and so would be under the table's row security.
CREATE VIEW trickle_store.output_place AS SELECT stream_table, token, first_ordinal FROM trickle_store.output_chunk;
GRANT SELECT ON trickle_store.output_place TO public;

CREATE TABLE trickle_store.output_consumer (
    id uuid PRIMARY KEY,
    starts_current boolean NOT NULL,
    instance_id uuid NOT NULL,
    contract_digest bytea NOT NULL,
    contract_generation bigint NOT NULL,
    state text NOT NULL,
    reason text,
    -- Its cursor, with the log's totals as of that batch.
    acknowledged bigint NOT NULL,
    acknowledged_rows bigint NOT NULL,
    acknowledged_bytes bigint NOT NULL,
    discarded_through bigint NOT NULL,
    -- The transaction for which it keeps its place though it needs a resnapshot: the one that reset it or began one.
    bound_to xid8 NOT NULL,
    resnapshot_token uuid,
    -- Its id as a consumer of the feed, under which its name, its owner and its table are.
    consumer oid NOT NULL,
    -- With instance_id, the identity of the database in which it was registered (feed/identity.hpp).
    system_identifier bigint NOT NULL,
    database oid NOT NULL,
    timeline bigint NOT NULL,
    data_directory bigint NOT NULL
) WITH (fillfactor = 50);
CREATE INDEX output_consumer_by_number ON trickle_store.output_consumer (consumer);

CREATE FUNCTION trickle_store.output_rows(stream_table oid, token bigint, first_ordinal bigint) RETURNS SETOF record
LANGUAGE c STABLE STRICT PARALLEL UNSAFE ROWS 100 AS 'MODULE_PATHNAME', 'trickle_output_rows';

-- A type, because its columns have the names of the function's arguments.
CREATE TYPE trickle.output_delta_registration AS (
    consumer_id uuid,
    stream_table regclass,
    consumer_name text,
    delta_relation regclass,
    acknowledged_batch_token bigint,
    output_contract_digest bytea,
    row_identity_version smallint,
    state text,
    state_reason text
);
COMMENT ON TYPE trickle.output_delta_registration IS 'what register_output_delta_consumer() returns';

CREATE FUNCTION trickle.register_output_delta_consumer(
    stream_table regclass,
    consumer_name text,
    expected_contract_digest bytea,
    start_position text DEFAULT 'RESNAPSHOT_REQUIRED'
) RETURNS trickle.output_delta_registration
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_register_output_delta_consumer';
COMMENT ON FUNCTION trickle.register_output_delta_consumer IS 'start to read the changes of an EXTERNAL stream table';

CREATE FUNCTION trickle.output_delta_batches(consumer_id uuid, through_token bigint DEFAULT NULL)
RETURNS TABLE (
    batch_token bigint,
    producing_refresh_id bigint,
    graph_refresh_id bigint,
    mode text,
    row_count bigint,
    rows_inserted bigint,
    rows_deleted bigint,
    output_contract_digest bytea,
    row_identity_version smallint,
    source_boundary_digest bytea,
    created_at timestamptz
)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_output_delta_batches';
COMMENT ON FUNCTION trickle.output_delta_batches IS 'the batches that a consumer has yet to acknowledge, in order';

CREATE FUNCTION trickle.ack_output_delta(consumer_id uuid, through_token bigint, disposition text DEFAULT 'APPLIED')
RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_ack_output_delta';
COMMENT ON FUNCTION trickle.ack_output_delta IS 'move a consumer past the batches that it has dealt with';

CREATE FUNCTION trickle.begin_output_delta_resnapshot(
    consumer_id uuid,
    OUT stream_table regclass,
    OUT batch_token bigint,
    OUT resnapshot_token uuid
)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_begin_output_delta_resnapshot';
COMMENT ON FUNCTION trickle.begin_output_delta_resnapshot IS 'hold a stream table still, to read it whole';

CREATE FUNCTION trickle.ack_output_delta_resnapshot(consumer_id uuid, resnapshot_token uuid) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_ack_output_delta_resnapshot';
COMMENT ON FUNCTION trickle.ack_output_delta_resnapshot IS 'make a consumer ACTIVE from the rows that it has read';

CREATE FUNCTION trickle.set_output_delta_consumer_state(consumer_id uuid, state text) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_set_output_delta_consumer_state';
COMMENT ON FUNCTION trickle.set_output_delta_consumer_state IS 'pause, resume or reset a consumer';

CREATE FUNCTION trickle.set_output_delta_limits(stream_table regclass, advisory_bytes bigint, hard_bytes bigint)
RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_set_output_delta_limits';
COMMENT ON FUNCTION trickle.set_output_delta_limits IS 'bound what the consumers of a stream table may hold back';

CREATE FUNCTION trickle.drop_output_delta_consumer(consumer_id uuid, if_exists boolean DEFAULT false) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_output_delta_consumer';
COMMENT ON FUNCTION trickle.drop_output_delta_consumer IS 'remove a consumer, and the batches that only it needs';

CREATE FUNCTION trickle.output_delta_consumer_status()
RETURNS TABLE (
    consumer_id uuid,
    stream_table regclass,
    consumer_name text,
    delta_relation regclass,
    acknowledged_batch_token bigint,
    output_contract_digest bytea,
    row_identity_version smallint,
    state text,
    state_reason text,
    discarded_through_token bigint,
    lag_batches bigint,
    lag_rows bigint,
    lag_bytes bigint,
    lag_age interval
)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_output_delta_consumer_status';
COMMENT ON FUNCTION trickle.output_delta_consumer_status IS 'each consumer of the stream tables that the role owns';
