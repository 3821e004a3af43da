
-- The change feed.

CREATE TABLE trickle_store.source (
    source oid PRIMARY KEY,
    buffer oid NOT NULL,
    -- False for a stream table, whose refresh records its changes itself.
    uses_triggers boolean NOT NULL,
    column_numbers smallint[] NOT NULL,
    layout_version bigint NOT NULL,
    -- The frontier at which the latest column was added.
    widened_at bytea NOT NULL
);

-- Apart from the source's row, which writers read and cleanup must not churn.
CREATE TABLE trickle_store.retention (
    source oid PRIMARY KEY,
    cleaned_through bytea NOT NULL
) WITH (fillfactor = 25);

CREATE TABLE trickle_store.subscription (
    consumer oid NOT NULL,
    source oid NOT NULL,
    column_numbers smallint[] NOT NULL,
    PRIMARY KEY (consumer, source)
);
CREATE INDEX subscription_by_source ON trickle_store.subscription (source);

CREATE TABLE trickle_store.consumer_cursor (
    consumer oid PRIMARY KEY,
    frontier bytea NOT NULL
) WITH (fillfactor = 25);

CREATE FUNCTION trickle_store.capture() RETURNS trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_capture';
REVOKE ALL ON FUNCTION trickle_store.capture() FROM public;

CREATE FUNCTION trickle_store.backlog(
    source oid,
    consumer oid,
    OUT batches bigint,
    OUT changes bigint,
    OUT bytes bigint,
    OUT oldest timestamptz
)
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_backlog';

CREATE VIEW trickle.sources AS
SELECT
    s.source::regclass AS source,
    CASE WHEN s.uses_triggers THEN 'TRIGGER' ELSE 'REFRESH' END AS capture,
    b.bytes AS retained_bytes,
    b.changes AS retained_changes,
    ARRAY(
        SELECT a.attname::text
        FROM pg_catalog.pg_attribute AS a
        WHERE a.attrelid = s.source AND a.attnum = ANY(s.column_numbers) AND NOT a.attisdropped
        ORDER BY a.attnum
    ) AS captured_columns
FROM trickle_store.source AS s
CROSS JOIN LATERAL trickle_store.backlog(s.source, 0) AS b
WHERE pg_catalog.has_any_column_privilege(s.source, 'SELECT');
GRANT SELECT ON trickle.sources TO public;
COMMENT ON VIEW trickle.sources IS 'tables whose changes are captured, and how much of their feed is retained';
