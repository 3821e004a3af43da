
-- The relay's tables. Their schema gets its name at the end of the script.

CREATE SCHEMA trickle_control;
COMMENT ON SCHEMA trickle_control IS 'private state of the trickle extension''s relay';

CREATE SCHEMA trickle_streams;
GRANT USAGE ON SCHEMA trickle_streams TO public;
COMMENT ON SCHEMA trickle_streams IS 'a view for each stream: SELECT on it is the right to read the stream';

CREATE TABLE trickle_control.stream (
    -- Its view.
    stream oid PRIMARY KEY,
    tables oid[] NOT NULL,
    publication text,
    resume_window interval NOT NULL,
    -- The consumer that holds back the feed for the resume window.
    window_consumer oid NOT NULL,
    -- In place of the tables' OIDs, from a restore until the stream is first used.
    restored_tables text[]
);

-- Shows which schema the others are in.
CREATE TABLE trickle_store.control_table (control_table oid PRIMARY KEY);
INSERT INTO trickle_store.control_table VALUES ('trickle_control.stream'::regclass);

-- A restored stream has no row here until it is first used.
CREATE TABLE trickle_control.progress (
    stream oid PRIMARY KEY,
    epoch bigint NOT NULL,
    -- The last position given out, with the totals and the greatest commit LSN up to there.
    head bigint NOT NULL,
    changes bigint NOT NULL,
    bytes bigint NOT NULL,
    commit_lsn pg_lsn NOT NULL,
    -- What follows these positions is kept: for anyone, and for the resume window.
    retained_after bigint NOT NULL,
    window_after bigint NOT NULL,
    -- Changes were lost just before this position.
    restarted_at bigint NOT NULL,
    restart_reason text,
    -- Why the relay cannot go on, and whether that is because the owner may not read a table.
    error text,
    is_denied boolean NOT NULL,
    -- The identity of the database in that epoch (feed/identity.hpp).
    system_identifier bigint NOT NULL,
    database oid NOT NULL,
    instance_id uuid NOT NULL,
    timeline bigint NOT NULL,
    data_directory bigint NOT NULL,
    -- No transaction that was committed after this has been let go of.
    retained_since timestamptz NOT NULL,
    -- The standbys that must each have a position before any reader can see it.
    standbys text[]
) WITH (fillfactor = 25);

-- A stream's past epochs.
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

CREATE TABLE trickle_control.envelope (
    stream oid NOT NULL,
    last_position bigint NOT NULL,
    first_position bigint NOT NULL,
    epoch bigint NOT NULL,
    ordered_at timestamptz NOT NULL,
    changes_before bigint NOT NULL,
    bytes_before bigint NOT NULL,
    -- It covers none of these transactions.
    frontier bytea NOT NULL,
    transactions bytea NOT NULL,
    PRIMARY KEY (stream, last_position)
) WITH (toast_tuple_target = 8160);
ALTER TABLE trickle_control.envelope ALTER transactions SET STORAGE EXTERNAL;

-- The stream's tables from a position on. No transaction has that position.
CREATE TABLE trickle_control.shape (
    stream oid NOT NULL,
    stream_position bigint NOT NULL,
    -- Up to here, transactions may have changes to the tables that are marked as gone.
    round_end bigint NOT NULL,
    tables bytea NOT NULL,
    -- The transactions whose DDL is known to have had a part in it, eight bytes each.
    causes bytea NOT NULL,
    PRIMARY KEY (stream, stream_position)
);

-- One of the stream's tables as a transaction's DDL left it, until the relay has come to that transaction.
CREATE TABLE trickle_control.alteration (
    stream oid NOT NULL,
    xid xid8 NOT NULL,
    relation oid NOT NULL,
    shape bytea NOT NULL,
    PRIMARY KEY (stream, xid, relation)
);

-- A transformation is a group with a handler.
CREATE TABLE trickle_control.consumer_group (
    -- Its id as a consumer of the feed, under which its stream, its name and its owner are.
    id oid PRIMARY KEY,
    start text NOT NULL,
    options jsonb NOT NULL,
    handler text,
    -- For the handler, the callback and the names in the options.
    search_path text NOT NULL,
    is_paused boolean NOT NULL,
    poison_change text,
    poison_position bigint,
    error text,
    -- Whose those two functions were when they were named.
    function_owners oid[] NOT NULL,
    -- What a sync needs to have in dumps.
    reader_options jsonb NOT NULL,
    -- The SQLSTATE of the error, which unlike its text quotes no data.
    error_code text
);

-- A group with no row here takes everything.
CREATE TABLE trickle_control.selection (
    group_id oid NOT NULL,
    -- 0 for a row that says that tables with no row of their own are left out.
    relation oid NOT NULL,
    column_numbers smallint[],
    key_columns smallint[],
    -- An array with an array for each key.
    keys jsonb,
    -- The option "where": as it was given, as a tree (relay/groups/condition.hpp), and the columns that it reads.
    condition text,
    condition_tree text,
    condition_columns oid[],
    condition_names text[],
    -- The option "partition_by", with the name that the table had. NULL stands for the key.
    partition_table text,
    partition_columns oid[],
    partition_names text[],
    PRIMARY KEY (group_id, relation)
);

-- A restored group has none.
CREATE TABLE trickle_control.checkpoint (
    group_id oid PRIMARY KEY,
    format_version integer NOT NULL,
    system_identifier bigint NOT NULL,
    database oid NOT NULL,
    instance_id uuid NOT NULL,
    timeline bigint NOT NULL,
    -- NULL if no table is captured from the WAL.
    slot text,
    plugin text,
    tables_fingerprint bigint NOT NULL,
    mapping_fingerprint bigint NOT NULL,
    stream_position bigint NOT NULL,
    generation bigint NOT NULL,
    -- Up to here, neither a schema change, a decoding failure nor a gap stops the group.
    tolerated_through bigint NOT NULL,
    -- Where the group started. It is not given what the frontier covers, nor told of the mapping that it had then.
    started_at bigint NOT NULL,
    start_frontier bytea,
    start_mapping bigint NOT NULL,
    -- The snapshot that it has yet to acknowledge, or 0.
    snapshot_id bigint NOT NULL,
    snapshot_epoch bigint NOT NULL,
    -- A snapshot that it gets after its backlog, or 0, with that snapshot's position.
    later_snapshot_id bigint NOT NULL,
    later_snapshot_position bigint NOT NULL,
    later_snapshot_epoch bigint NOT NULL,
    -- Of the snapshot that it has acknowledged at its position, or 0.
    last_ordinal bigint NOT NULL,
    -- The last part of the identity of the database (feed/identity.hpp).
    data_directory bigint NOT NULL
) WITH (fillfactor = 25);

CREATE TABLE trickle_control.lease (
    group_id oid NOT NULL,
    -- NULL once it is released.
    holder text,
    fencing_token bigint NOT NULL,
    expires_at timestamptz NOT NULL,
    -- A group has as many as it has partitions, or else one.
    seat integer NOT NULL,
    PRIMARY KEY (group_id, seat)
) WITH (fillfactor = 25);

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

-- What the relay has found out about a group. Apart from the checkpoint, so that neither waits for the other.
CREATE TABLE trickle_control.hold (
    group_id oid PRIMARY KEY,
    -- Between its checkpoint and here there is nothing for it.
    skipped_through bigint NOT NULL,
    is_cut_off boolean NOT NULL,
    -- The first for each of its partitions, eight bytes each.
    partition_skips bytea NOT NULL,
    -- The tables that were added to the stream up to here have had their backfills asked for.
    backfilled_through bigint NOT NULL,
    -- The position of the latest piece of a backfill. Pieces are kept only until they are acknowledged.
    last_piece bigint NOT NULL
) WITH (fillfactor = 25);

-- What the relay has yet to put between a stream's transactions for one group.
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

CREATE TABLE trickle_control.snapshot (
    stream oid NOT NULL,
    id bigint NOT NULL,
    frontier bytea NOT NULL,
    tables bytea NOT NULL,
    row_count bigint NOT NULL,
    bytes bigint NOT NULL,
    taken_at timestamptz NOT NULL,
    -- Zero unless it is a piece of this group's backfill. Its id is then its position, negated.
    group_id oid NOT NULL,
    PRIMARY KEY (stream, id)
);

CREATE TABLE trickle_control.snapshot_batch (
    stream oid NOT NULL,
    snapshot_id bigint NOT NULL,
    last_row bigint NOT NULL,
    first_row bigint NOT NULL,
    source oid NOT NULL,
    batch bytea NOT NULL,
    PRIMARY KEY (stream, snapshot_id, last_row)
) WITH (toast_tuple_target = 8160);
ALTER TABLE trickle_control.snapshot_batch ALTER batch SET STORAGE EXTERNAL;

-- The transactions in which a transformation wrote to its own stream's tables.
CREATE TABLE trickle_control.own_write (
    group_id oid NOT NULL,
    xid xid8 NOT NULL,
    PRIMARY KEY (group_id, xid)
);

-- What a group has set aside: a change that its reader has rejected, a record of a sync, or a transaction in the parts
-- in which its handler would get it.
-- A sync reads these for each batch, so what is large is in quarantine_row.
CREATE TABLE trickle_control.quarantine (
    group_id oid NOT NULL,
    stream_position bigint NOT NULL,
    ordinal bigint NOT NULL,
    part integer NOT NULL,
    state text NOT NULL,
    -- These two are zero for a transaction. The second is a hash of the table and the key, or for a rejected change
    -- that which decides its partition.
    relation oid NOT NULL,
    row_hash bigint NOT NULL,
    -- A hash of the change id.
    name_hash bigint NOT NULL,
    -- The position at which a rejected change that is due comes again, or zero.
    replayed_at bigint NOT NULL,
    PRIMARY KEY (group_id, stream_position, ordinal, part)
);
CREATE INDEX quarantine_by_state ON trickle_control.quarantine (group_id, state COLLATE "C", stream_position);

CREATE TABLE trickle_control.quarantine_row (
    group_id oid NOT NULL,
    stream_position bigint NOT NULL,
    ordinal bigint NOT NULL,
    part integer NOT NULL,
    change_id text NOT NULL,
    operation integer NOT NULL,
    error text NOT NULL,
    found_at timestamptz NOT NULL,
    changes jsonb NOT NULL,
    -- A record's source row as text, by column number. NULL if it is not known whole.
    cells text[],
    -- The SQLSTATE with which it first failed.
    error_code text,
    PRIMARY KEY (group_id, stream_position, ordinal, part)
);
