
-- The change feed.

-- The decoder reads this as it reads the server's catalogs: as it was when each change was made.
CREATE TABLE trickle_store.source (
    source oid PRIMARY KEY,
    -- TRIGGER, WAL, or REFRESH for a stream table, whose refresh records its changes itself.
    method text NOT NULL,
    wants_wal boolean NOT NULL,
    -- What shows that the method has worked throughout: a stamp of the triggers, or the origin of the slot.
    proof bigint NOT NULL,
    -- The tables that make up its buffer, oldest first, and the one that is written to now.
    segments oid[] NOT NULL,
    active_segment oid NOT NULL,
    is_logged boolean NOT NULL,
    -- False while it has no subscriber, and nothing is recorded.
    is_read boolean NOT NULL,
    -- The columns that are captured; and, negated, those that no subscriber of the next kind has a use for.
    column_numbers smallint[] NOT NULL,
    layout_version bigint NOT NULL,
    -- A subscriber wants the order of its changes, and all the columns that it does not name.
    is_ordered boolean NOT NULL
) WITH (user_catalog_table = true);
-- Vacuum does not keep out-of-line values for the decoder.
ALTER TABLE trickle_store.source ALTER column_numbers SET STORAGE MAIN;

-- Apart from the source's row, which writers read and cleanup must not churn.
CREATE TABLE trickle_store.retention (
    source oid PRIMARY KEY,
    cleaned_through bytea NOT NULL,
    -- The frontier at which the latest column was added.
    widened_at bytea NOT NULL
) WITH (fillfactor = 25);

CREATE TABLE trickle_store.subscription (
    consumer oid NOT NULL,
    source oid NOT NULL,
    column_numbers smallint[] NOT NULL,
    -- Only for a consumer that wants the order of changes: the frontier at which it began with this source.
    ordered_since bytea,
    PRIMARY KEY (consumer, source)
);
CREATE INDEX subscription_by_source ON trickle_store.subscription (source);

-- Consumers that are no relation, and have a cursor of their own on the subscriptions of a leader, if not zero.
CREATE TABLE trickle_store.follower (
    consumer oid PRIMARY KEY,
    leader oid NOT NULL,
    owner oid NOT NULL,
    -- NULL for one whose being cut off is no news.
    description text
);
CREATE INDEX follower_by_leader ON trickle_store.follower (leader);

CREATE TABLE trickle_store.consumer_cursor (
    consumer oid PRIMARY KEY,
    frontier bytea NOT NULL
) WITH (fillfactor = 25);

-- Sources that were dropped, and left their rows in their buffers as deletions.
CREATE TABLE trickle_store.remains (
    source oid PRIMARY KEY,
    file oid NOT NULL,
    capture_stamp bigint NOT NULL,
    column_names text[] NOT NULL
);

-- How far the database's replication slot has been decoded into the buffers.
CREATE TABLE trickle_store.slot (
    database oid PRIMARY KEY,
    -- Where the slot began, which tells it from any other of its name.
    origin pg_lsn NOT NULL,
    stored_through pg_lsn NOT NULL
) WITH (fillfactor = 25);

CREATE FUNCTION trickle_store.capture() RETURNS trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_capture';
REVOKE ALL ON FUNCTION trickle_store.capture() FROM public;

CREATE FUNCTION trickle_store.note_damage() RETURNS trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_note_damage';

-- Writers call it, from the condition of a trigger.
CREATE FUNCTION trickle_store.capture_at_once(source oid, old_position tid, new_position tid) RETURNS boolean
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_capture_at_once';
GRANT EXECUTE ON FUNCTION trickle_store.capture_at_once TO public;

CREATE FUNCTION trickle_store.backlog(
    source oid,
    consumer oid,
    OUT is_locked boolean,
    OUT transactions bigint,
    OUT changes bigint,
    OUT bytes bigint,
    OUT oldest timestamptz
)
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_backlog';

CREATE VIEW trickle.sources AS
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
GRANT SELECT ON trickle.sources TO public;
COMMENT ON VIEW trickle.sources IS 'tables whose changes are captured, and how much of their feed is retained';
