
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
    -- The timeline and the data directory in which it was last allowed to run.
    home bigint NOT NULL,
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
    difference_count bigint NOT NULL
) WITH (fillfactor = 25);

-- A record that could not be written. The worker reads these for each batch, so what is large is in poison_row.
CREATE TABLE trickle_control.poison (
    group_id oid NOT NULL,
    stream_position bigint NOT NULL,
    ordinal bigint NOT NULL,
    part integer NOT NULL,
    state text NOT NULL,
    relation oid NOT NULL,
    -- A hash of the table and the key, or 0 if there is none.
    row_hash bigint NOT NULL,
    -- A hash of the change id.
    name_hash bigint NOT NULL,
    PRIMARY KEY (group_id, stream_position, ordinal, part)
);

CREATE TABLE trickle_control.poison_row (
    group_id oid NOT NULL,
    stream_position bigint NOT NULL,
    ordinal bigint NOT NULL,
    part integer NOT NULL,
    change_id text NOT NULL,
    operation integer NOT NULL,
    error text NOT NULL,
    found_at timestamptz NOT NULL,
    changes jsonb NOT NULL,
    -- The source row as text, by column number. NULL if it is not known whole.
    cells text[],
    PRIMARY KEY (group_id, stream_position, ordinal, part)
);
