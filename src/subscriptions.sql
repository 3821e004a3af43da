
-- This view draws on every layer that reads the feed.

CREATE VIEW trickle.subscriptions WITH (security_barrier) AS
SELECT
    'STREAM_TABLE' AS kind,
    s.consumer::regclass::text AS consumer,
    s.source::regclass AS source,
    CASE WHEN b.is_locked OR b.changes IS NOT NULL THEN 'ACTIVE' ELSE 'RESEED_REQUIRED' END AS state,
    b.transactions AS queued_transactions,
    b.changes AS queued_changes,
    b.bytes AS queued_bytes,
    t.refresh_count AS delivered_position,
    t.refresh_count AS acknowledged_position,
    CASE
        WHEN b.is_locked IS NOT true THEN greatest(pg_catalog.clock_timestamp() - b.oldest, interval '0')
    END AS lag,
    t.reseed_count,
    CASE WHEN v.is_own THEN t.reseed_reason END AS reseed_reason
FROM trickle_store.subscription AS s
INNER JOIN trickle_store.state AS t ON s.consumer = t.stream_table
INNER JOIN trickle_store.visible_table AS v ON s.consumer = v.stream_table
CROSS JOIN LATERAL trickle_store.backlog(s.source, s.consumer) AS b
UNION ALL
SELECT
    coalesce(reader, CASE WHEN handler IS NULL THEN 'GROUP' ELSE 'TRANSFORMATION' END) AS kind,
    name AS consumer,
    stream::regclass AS source,
    state,
    queued_transactions,
    queued_changes,
    queued_bytes,
    delivered_position,
    acknowledged_position,
    lag,
    reseed_count,
    CASE WHEN state = 'RESEED_REQUIRED' THEN reason ELSE reseed_reason END AS reseed_reason
FROM trickle_store.visible_group
UNION ALL
SELECT
    'LIVE' AS kind,
    q.name COLLATE pg_catalog."default" AS consumer,
    s.source::regclass AS source,
    CASE WHEN b.is_locked OR b.changes IS NOT NULL THEN 'ACTIVE' ELSE 'RESEED_REQUIRED' END AS state,
    b.transactions AS queued_transactions,
    b.changes AS queued_changes,
    b.bytes AS queued_bytes,
    NULL AS delivered_position,
    NULL AS acknowledged_position,
    CASE
        WHEN b.is_locked IS NOT true THEN greatest(pg_catalog.clock_timestamp() - b.oldest, interval '0')
    END AS lag,
    NULL AS reseed_count,
    NULL AS reseed_reason
FROM trickle_store.subscription AS s
INNER JOIN trickle_store.live_query AS q ON s.consumer = q.consumer
INNER JOIN trickle_store.visible_live_query AS v ON q.name = v.name
CROSS JOIN LATERAL trickle_store.backlog(s.source, s.consumer) AS b;
COMMENT ON VIEW trickle.subscriptions IS 'each cursor on the feed, and what it has yet to read';
GRANT SELECT ON trickle.subscriptions TO public;
