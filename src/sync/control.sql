
-- A sync is a group whose reader is SYNC; while it is being rebuilt, two. Each of them is a generation.

-- One that came from a dump has no row here until it is resumed.
CREATE TABLE trickle_control.generation (
    group_id oid PRIMARY KEY,
    number bigint NOT NULL,
    server oid NOT NULL,
    -- What the mapping makes of each table.
    targets jsonb NOT NULL,
    -- Grows with each command that makes what the worker is doing void.
    revision bigint NOT NULL,
    -- The latest that this database has given out. A greater one at the destination is a copy's.
    fencing_token bigint NOT NULL,
    -- Someone has resumed it, so it may displace such a writer.
    may_take_over boolean NOT NULL,
    -- Of the latest batch that is acknowledged, and of the earliest from which the stream can be replayed.
    written_version bigint NOT NULL,
    earliest_version bigint NOT NULL,
    halt text NOT NULL,
    halt_reason text,
    halt_position bigint NOT NULL,
    failure_count bigint NOT NULL,
    written_at timestamptz,
    reconciled_at timestamptz,
    difference_count bigint NOT NULL,
    -- The identity of the database in which it was last allowed to run (feed/identity.hpp).
    system_identifier bigint NOT NULL,
    database oid NOT NULL,
    instance_id uuid NOT NULL,
    timeline bigint NOT NULL,
    data_directory bigint NOT NULL,
    -- The latest that the destination has given about a batch, or why a scheduled reconciling has failed.
    warning text,
    warned_at timestamptz,
    -- How many tables the scheduled reconciling that is under way has compared, and what it has found in them.
    compared_tables bigint NOT NULL DEFAULT 0,
    differences_so_far bigint NOT NULL DEFAULT 0,
    -- The same within the next table (TableProgress in definition/generation.hpp).
    next_leaf oid NOT NULL DEFAULT 0,
    next_file oid NOT NULL DEFAULT 0,
    next_block bigint NOT NULL DEFAULT 0,
    next_cursor text,
    differences_in_table bigint NOT NULL DEFAULT 0,
    -- Those that stand still until a rebuild is swapped in, while the others go on.
    stale_tables oid[],
    -- Where the checkpoint is kept here: the last position of the latest batch that was sent.
    sent_through bigint NOT NULL DEFAULT 0,
    -- The destination has asked to be left alone until then.
    retry_at timestamptz
) WITH (fillfactor = 25);

-- The checkpoints of destinations that cannot store their own.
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
