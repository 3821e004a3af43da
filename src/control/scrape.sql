
-- The metrics, in Prometheus's text format.

CREATE TYPE trickle_store.sample AS (name text, help text, labels text[], value numeric);

CREATE FUNCTION trickle_store.samples() RETURNS SETOF trickle_store.sample
LANGUAGE sql VOLATILE
BEGIN ATOMIC
    SELECT 'problems' AS name, 'Problems that health() reports.' AS help, ARRAY['severity', s.name] AS labels,
        pg_catalog.count(f.severity)::numeric AS value
    FROM pg_catalog.unnest(ARRAY['WARNING', 'ERROR']) AS s (name)
    LEFT JOIN trickle_store.findings() AS f ON s.name = f.severity
    GROUP BY s.name
    UNION ALL
    SELECT 'slot_retained_bytes' AS name, 'WAL that the replication slot holds back.' AS help, '{}' AS labels,
        o.held_wal
    FROM trickle_store.observe_server() AS o
    UNION ALL
    SELECT 'buffer_bytes' AS name, 'Disk space of a change buffer.' AS help, ARRAY['source', s.name] AS labels, s.bytes
    FROM trickle_store.watched_source AS s
    UNION ALL
    SELECT 'stream_table_' || m.name AS name, m.help, ARRAY['stream_table', t.name] AS labels, m.value
    FROM trickle_store.watched_table AS t
    CROSS JOIN LATERAL (
        VALUES
        ('lag_seconds', 'Age of the oldest change that a stream table does not show.', extract(EPOCH FROM t.lag)),
        ('target_lag_seconds', 'The lag that its schedule allows.', extract(EPOCH FROM t.target_lag)),
        ('last_refresh_seconds', 'How long its latest refresh took.', extract(EPOCH FROM t.last_duration)),
        ('refreshes_total', 'Its refreshes, failed ones included.', t.refresh_count),
        ('rebuilds_total', 'How often it was built anew.', t.reseed_count),
        ('failing', 'Whether its latest scheduled refresh failed.', (t.status = 'ERROR')::int),
        ('suspended', 'Whether it is suspended.', (t.status = 'SUSPENDED')::int)
    ) AS m (name, help, value)
    UNION ALL
    SELECT 'stream_position_total' AS name, 'Transactions and markers that a stream has put in order.' AS help,
        ARRAY['stream', s.name] AS labels, s.head_position
    FROM trickle_store.watched_stream AS s
    UNION ALL
    SELECT 'consumer_' || m.name AS name, m.help, ARRAY['kind', c.kind, 'consumer', c.name] AS labels, m.value
    FROM (
        SELECT g.kind, g.name, g.state, g.lag, g.queued_transactions, g.queued_bytes, g.quarantined, g.failure_count,
            g.difference_count
        FROM trickle_store.watched_group AS g
        UNION ALL
        SELECT 'output_consumer' AS kind, o.name, o.state, o.lag, NULL AS queued_transactions, o.bytes,
            NULL AS quarantined, NULL AS failure_count, NULL AS difference_count
        FROM trickle_store.watched_output_consumer AS o
    ) AS c
    CROSS JOIN LATERAL (
        VALUES
        ('active', 'Whether a consumer is active.', (c.state = 'ACTIVE')::int),
        ('lag_seconds', 'Age of the oldest change that it has not acknowledged.', extract(EPOCH FROM c.lag)),
        ('queued_transactions', 'Transactions that it has not acknowledged.', c.queued_transactions),
        ('queued_bytes', 'Their size.', c.queued_bytes),
        ('quarantined_changes', 'Changes that it has set aside.', c.quarantined),
        ('failed_tries', 'Tries of a sync since one succeeded.', c.failure_count),
        ('differing_keys', 'What the latest reconciliation of a sync found.', c.difference_count)
    ) AS m (name, help, value)
    UNION ALL
    SELECT 'live_' || m.name AS name, m.help, ARRAY['live_query', q.name] AS labels, m.value
    FROM trickle_store.watched_live_query AS q
    CROSS JOIN LATERAL (
        VALUES
        ('subscriptions', 'Subscriptions to a live query.', q.subscriptions),
        ('lag_seconds', 'Age of the oldest change whose events are not stored.', extract(EPOCH FROM q.lag)),
        ('failing_results', 'Its results whose requery fails.', q.failing + q.oversized),
        ('full_requeries_total', 'Its full requeries.', q.full_requeries),
        ('key_requeries_total', 'Its requeries by key.', q.key_requeries)
    ) AS m (name, help, value)
    UNION ALL
    SELECT 'live_quota_used_ratio' AS name, 'How much of its quota of subscriptions a role has.' AS help,
        ARRAY['role', r.name] AS labels, pg_catalog.round(r.used::numeric / greatest(r.quota, 1), 4) AS value
    FROM trickle_store.watched_quota AS r;
END;

-- Of names and values in turn, after the database's.
CREATE FUNCTION trickle_store.label_text(labels text[]) RETURNS text
LANGUAGE sql STABLE PARALLEL SAFE
RETURN (
    SELECT pg_catalog.string_agg(
        CASE
            WHEN l.place % 2 = 1 THEN CASE WHEN l.place > 1 THEN ',' ELSE '' END || l.part || '='
            ELSE '"' || pg_catalog.replace(
                pg_catalog.replace(pg_catalog.replace(l.part, E'\\', E'\\\\'), '"', E'\\"'), E'\n', E'\\n'
            ) || '"'
        END,
        '' ORDER BY l.place
    )
    FROM pg_catalog.unnest(ARRAY['database', pg_catalog.current_database()::text] || labels)
    WITH ORDINALITY AS l (part, place)
);

CREATE FUNCTION trickle_store.metrics() RETURNS text
LANGUAGE sql VOLATILE
SET jit = off
RETURN (
    SELECT pg_catalog.string_agg(f.family, '' ORDER BY f.name)
    FROM (
        SELECT
            s.name,
            pg_catalog.format(
                E'# HELP trickle_%s %s\n# TYPE trickle_%1$s %3$s\n', s.name, s.help,
                CASE WHEN s.name ~ '_total$' THEN 'counter' ELSE 'gauge' END
            ) || pg_catalog.string_agg(
                pg_catalog.format(E'trickle_%s{%s} %s\n', s.name, trickle_store.label_text(s.labels), s.value),
                '' ORDER BY s.labels
            ) AS family
        FROM trickle_store.samples() AS s
        WHERE s.value IS NOT NULL AND pg_catalog.array_position(s.labels, NULL) IS NULL
        GROUP BY s.name, s.help
    ) AS f
);
