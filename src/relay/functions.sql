
-- Streams, their groups, and transformations.

CREATE FUNCTION trickle.create_stream(
    name text,
    tables regclass[] DEFAULT NULL,
    options jsonb DEFAULT '{}',
    if_not_exists boolean DEFAULT false,
    or_replace boolean DEFAULT false
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_create_stream';
COMMENT ON FUNCTION trickle.create_stream IS 'start to put the transactions of some tables in order';

CREATE FUNCTION trickle.alter_stream(
    name text, tables regclass[] DEFAULT NULL, options jsonb DEFAULT NULL, status text DEFAULT NULL
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_alter_stream';
COMMENT ON FUNCTION trickle.alter_stream IS 'change a stream''s tables or options, or pause or resume its groups';

CREATE FUNCTION trickle.drop_stream(name text, if_exists boolean DEFAULT false, confirm text DEFAULT NULL) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_stream';
COMMENT ON FUNCTION trickle.drop_stream IS 'drop a stream, with its groups and transformations';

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

CREATE FUNCTION trickle.alter_group(
    stream text,
    group_name text,
    status text DEFAULT NULL,
    options jsonb DEFAULT NULL
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_alter_group';
COMMENT ON FUNCTION trickle.alter_group IS 'pause or resume a group, or change some of its options';

CREATE FUNCTION trickle.reset_group(
    stream text, group_name text, start text, confirm text, at text DEFAULT NULL
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_reset_group';
COMMENT ON FUNCTION trickle.reset_group IS 'start a group again';

CREATE FUNCTION trickle.backfill_group(stream text, group_name text, tables regclass[]) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_backfill_group';
COMMENT ON FUNCTION trickle.backfill_group IS 'give a group the rows of some tables, in pieces between its changes';

CREATE FUNCTION trickle.drop_group(
    stream text, group_name text, if_exists boolean DEFAULT false, confirm text DEFAULT NULL
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_group';
COMMENT ON FUNCTION trickle.drop_group IS 'drop a group, and let go of what is kept for it';

CREATE FUNCTION trickle.acquire_lease(
    stream text,
    group_name text,
    holder text,
    ttl interval DEFAULT '30s',
    last_change_id text DEFAULT NULL
) RETURNS bigint
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_acquire_lease';
COMMENT ON FUNCTION trickle.acquire_lease IS 'take or renew the right to read for a group; NULL if another has it';

CREATE FUNCTION trickle.release_lease(stream text, group_name text, fencing_token bigint) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_release_lease';
COMMENT ON FUNCTION trickle.release_lease IS 'let another consumer take a group at once';

CREATE FUNCTION trickle.read_stream(
    stream text,
    group_name text,
    fencing_token bigint,
    max_rows integer DEFAULT 1000,
    after_position bigint DEFAULT NULL,
    after_ordinal bigint DEFAULT NULL
) RETURNS TABLE (
    epoch bigint,
    stream_position bigint,
    ordinal bigint,
    is_last boolean,
    change_id text,
    xid xid8,
    commit_lsn pg_lsn,
    committed_at timestamptz,
    relation text,
    op text,
    key jsonb,
    old jsonb,
    new jsonb,
    column_states jsonb,
    changed_columns text[]
)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_read_stream';
COMMENT ON FUNCTION trickle.read_stream IS 'read a page of the changes that a group has not acknowledged';

CREATE FUNCTION trickle.ack_stream(
    stream text,
    group_name text,
    fencing_token bigint,
    through_position bigint
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_ack_stream';
COMMENT ON FUNCTION trickle.ack_stream IS 'move a group past the transactions that have been applied';

CREATE FUNCTION trickle.reject_change(
    stream text, group_name text, fencing_token bigint, change_id text, reason text
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_reject_change';
COMMENT ON FUNCTION trickle.reject_change IS 'set a change aside in the quarantine, with the reason';

CREATE FUNCTION trickle.wait_for_stream(
    stream text, group_name text, timeout interval DEFAULT '10s', fencing_token bigint DEFAULT NULL
) RETURNS boolean
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_wait_for_stream';
COMMENT ON FUNCTION trickle.wait_for_stream IS 'wait until a group has something to read';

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

CREATE FUNCTION trickle.alter_transformation(
    name text,
    status text DEFAULT NULL,
    options jsonb DEFAULT NULL
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_alter_transformation';
COMMENT ON FUNCTION trickle.alter_transformation IS 'pause or resume a transformation, or change its options';

CREATE FUNCTION trickle.drop_transformation(name text, if_exists boolean DEFAULT false, confirm text DEFAULT NULL)
RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_transformation';
COMMENT ON FUNCTION trickle.drop_transformation IS 'drop a transformation, with what it has in quarantine';
