-- What the views show before and after a refresh. Backlogs count only what has been committed.
SELECT no_plan();

CREATE TABLE item (id int PRIMARY KEY, kind int);
SELECT trickle.create_stream_table('kinds', 'SELECT kind, count(*) FROM item GROUP BY kind', 'MANUAL', 'auto', false);
SELECT results_eq(
    'SELECT status, schedule, refresh_mode, lag, data_timestamp, last_action FROM trickle.stream_tables',
    $$VALUES ('INITIALIZING', 'manual', 'AUTO', NULL::interval, NULL::timestamptz, NULL)$$,
    'before the first fill'
);
SELECT is(action, 'REINITIALIZE', 'the first fill') FROM trickle.refresh_stream_table('kinds');
SELECT is(lag, '0', 'no lag without changes') FROM trickle.stream_tables;

SELECT clock_timestamp() AS before_write \gset
INSERT INTO item VALUES (1, 1), (2, 1), (3, 2);
SELECT ok(lag > '0' AND lag <= clock_timestamp() - :'before_write', 'lag counts from the oldest change not shown')
FROM trickle.stream_tables;
SELECT ok(data_timestamp < :'before_write', 'the data is older than the write') FROM trickle.stream_tables;
SELECT ok(queued_changes = 3 AND queued_bytes = retained_bytes AND retained_bytes > 0, 'the backlog')
FROM trickle.subscriptions JOIN trickle.sources USING (source);

SELECT refresh_id AS id, duration FROM trickle.refresh_stream_table('kinds') \gset
SELECT ok(
    status = 'ACTIVE' AND lag = '0' AND last_action = 'DIFFERENTIAL'
        AND data_timestamp BETWEEN :'before_write' AND last_refresh_at,
    'after a refresh'
)
FROM trickle.stream_tables;
SELECT results_eq('SELECT retained_bytes FROM trickle.sources', ARRAY[0::bigint], 'nothing is retained');
SELECT results_eq(
    'SELECT duration, changes_read::int, rows_inserted::int FROM trickle.refresh_history WHERE refresh_id = ' || :id,
    format('VALUES (%L::interval, 3, 2)', :'duration'),
    'the history agrees with the result'
);
SELECT results_eq(
    $$SELECT row_count::int, latest_refresh_id::int, bytes > 0 FROM trickle.arrangements WHERE kind = 'fold'$$,
    format('VALUES (2, %s, true)', :id),
    'the state of the groups'
);
SELECT results_eq(
    $$SELECT trickle.explain_stream_table('kinds')$$,
    'SELECT trickle.explain(query) FROM trickle.stream_tables',
    'a table is explained as its query is'
);

SELECT trickle.create_stream_table('follower', 'TABLE kinds', 'manual');
INSERT INTO item VALUES (4, 4);
SELECT ok(lag > '0', 'lag reaches through a chain') FROM trickle.stream_tables WHERE stream_table::text = 'follower';

SELECT * FROM finish();
