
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
    widened_at bytea NOT NULL,
    -- The frontier at which its capture last began with an empty buffer. NULL if that is not known.
    started_at bytea
) WITH (fillfactor = 25);

CREATE TABLE trickle_store.subscription (
    consumer oid NOT NULL,
    source oid NOT NULL,
    column_numbers smallint[] NOT NULL,
    -- Only for a consumer that wants the order of changes: the frontier at which it began with this source.
    ordered_since bytea,
    -- The values that a changed row must have to concern the consumer (feed/source.hpp).
    route bytea NOT NULL DEFAULT '',
    PRIMARY KEY (consumer, source)
);
CREATE INDEX subscription_by_source ON trickle_store.subscription (source);

-- How far a source's changes have been compared with the routes of its subscriptions.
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

-- Every consumer, of any kind.
CREATE TABLE trickle_store.consumer (
    -- The OID of a stream table or a stream, or else a number below that of any user's relation.
    id oid PRIMARY KEY,
    kind text NOT NULL,
    -- The stream or the stream table whose changes it reads, or zero if it has subscriptions of its own.
    leader oid NOT NULL,
    -- NULL for a relation, and for a stream's resume window.
    name text COLLATE "C",
    -- The role whose cap it counts against. Zero stands for the owner of its leader, or of the relation that it is.
    owner oid NOT NULL,
    -- How often it has had to start again from the tables' rows, and why last.
    reseed_count bigint NOT NULL,
    reseed_reason text
);
CREATE UNIQUE INDEX consumer_by_leader ON trickle_store.consumer (leader, name);

-- What a consumer no longer needs of the buffers.
CREATE TABLE trickle_store.consumer_cursor (
    consumer oid PRIMARY KEY,
    frontier bytea NOT NULL,
    -- How often it has moved.
    cursor_position bigint NOT NULL
) WITH (fillfactor = 25);

-- Sources that were dropped, and left their rows in their buffers as deletions.
CREATE TABLE trickle_store.remains (
    source oid PRIMARY KEY,
    file oid NOT NULL,
    capture_stamp bigint NOT NULL,
    column_names text[] NOT NULL
);

-- The tables that were captured from the WAL for a restored consumer, by name, until they are captured again.
CREATE TABLE trickle_store.restored_method (
    name text COLLATE "C" NOT NULL,
    consumer oid NOT NULL,
    PRIMARY KEY (name, consumer)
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

CREATE FUNCTION trickle_store.retained(source oid, OUT changes bigint, OUT bytes bigint)
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_retained';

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
CROSS JOIN LATERAL trickle_store.retained(s.source) AS b
WHERE (s.is_read OR s.wants_wal)
    AND (pg_catalog.has_any_column_privilege(s.source, 'SELECT') OR trickle_store.admin_role() IS NOT NULL);
GRANT SELECT ON trickle.sources TO public;
COMMENT ON VIEW trickle.sources IS 'tables whose changes are captured, and how much of their feed is retained';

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

CREATE VIEW trickle.subscriptions AS SELECT s.* FROM trickle_store.subscriptions() AS s;
COMMENT ON VIEW trickle.subscriptions IS 'each cursor on the feed, and what it has yet to read';
GRANT SELECT ON trickle.subscriptions TO public;
