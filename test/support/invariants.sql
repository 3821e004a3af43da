-- The invariants of stored state that the READMEs in src/ give. It lists those that are broken.
WITH
consumer AS (TABLE trickle_store.consumer),
typed AS (
    SELECT stream_table AS id, 'STREAM_TABLE' AS kind FROM trickle_store.definition
    UNION ALL SELECT consumer, 'OUTPUT_DELTA' FROM trickle_store.output_consumer
    UNION ALL SELECT consumer, 'LIVE' FROM trickle_store.live_query
    UNION ALL SELECT stream, 'STREAM' FROM trickle_relay.stream
    UNION ALL SELECT window_consumer, 'RESUME_WINDOW' FROM trickle_relay.stream
    UNION ALL SELECT id, 'GROUP' FROM trickle_relay.consumer_group
)
SELECT invariant FROM (VALUES
    ('each consumer has the row of its kind, and the reverse', EXISTS (
        SELECT FROM consumer AS c FULL JOIN typed AS t USING (id)
        WHERE t.kind IS DISTINCT FROM CASE WHEN c.kind IN ('SYNC', 'TRANSFORMATION') THEN 'GROUP' ELSE c.kind END)),
    ('a leader, a cursor or a subscription belongs to a consumer', EXISTS (
        SELECT leader FROM consumer WHERE leader <> 0
        UNION SELECT consumer FROM trickle_store.consumer_cursor
        UNION SELECT consumer FROM trickle_store.subscription
        EXCEPT SELECT id FROM consumer)),
    ('a source captures all that its subscribers need', EXISTS (
        SELECT FROM trickle_store.subscription AS s LEFT JOIN trickle_store.source AS o USING (source)
        WHERE (o.is_read AND CASE WHEN s.ordered_since IS NULL THEN s.column_numbers <@ o.column_numbers
            ELSE o.is_ordered END) IS NOT true)),
    ('a stream table or shared arrangement has its state, and nothing outlives it', EXISTS (
        SELECT FROM (
            SELECT stream_table FROM trickle_store.definition
            UNION SELECT source FROM trickle_store.subscription
            WHERE source IN (SELECT oid FROM pg_class WHERE relnamespace = 'trickle_store'::regnamespace)
        ) AS d FULL JOIN (
            SELECT stream_table FROM trickle_store.state
            UNION SELECT stream_table FROM trickle_store.partition_list
            UNION SELECT relation FROM trickle_store.stage_holder
            UNION SELECT stream_table FROM trickle_store.arrangement
            UNION SELECT stream_table FROM trickle_store.output_log
        ) AS s USING (stream_table) WHERE d.stream_table IS NULL OR s.stream_table IS NULL)),
    ('a stream keeps nothing past its head', EXISTS (
        SELECT FROM trickle_relay.envelope AS e LEFT JOIN trickle_relay.progress AS p USING (stream)
        WHERE (e.last_position <= p.head AND p.retained_after <= p.head) IS NOT true)),
    ('nothing outlives its group', EXISTS (
        SELECT group_id FROM trickle_relay.checkpoint
        UNION SELECT group_id FROM trickle_relay.lease
        UNION SELECT group_id FROM trickle_relay.partition
        UNION SELECT group_id FROM trickle_relay.insertion
        UNION SELECT group_id FROM trickle_relay.generation
        UNION SELECT group_id FROM trickle_relay.tally WHERE until <> 0
        UNION SELECT group_id FROM trickle_relay.quarantine
        EXCEPT SELECT id FROM trickle_relay.consumer_group)),
    ('what is in quarantine has its changes', EXISTS (
        SELECT FROM trickle_relay.quarantine AS q
        FULL JOIN trickle_relay.quarantine_row AS r USING (group_id, stream_position, ordinal, part)
        WHERE q.state IS NULL OR r.changes IS NULL)),
    ('a live result has its rows, and no rows or diffs outlive it', EXISTS (
        SELECT FROM trickle_store.live_result AS r FULL JOIN (
            SELECT result_id FROM trickle_store.live_rows UNION SELECT result_id FROM trickle_store.live_diff
        ) AS s ON r.id = s.result_id WHERE r.id IS NULL OR s.result_id IS NULL))
) AS checks (invariant, is_broken)
WHERE is_broken
