-- The life of a stream table, as psql shows it.
CREATE TABLE customer (id int PRIMARY KEY, region text NOT NULL);
CREATE TABLE purchase (id int PRIMARY KEY, customer int NOT NULL, amount numeric);
INSERT INTO customer VALUES (1, 'north'), (2, 'south');
INSERT INTO purchase VALUES (1, 1, 10), (2, 1, 5), (3, 2, 7);

SELECT trickle.create_stream_table('revenue', $$
    SELECT region, count(*), sum(amount) FROM purchase p JOIN customer c ON c.id = p.customer GROUP BY region
$$, schedule => 'manual');
TABLE revenue ORDER BY region;

UPDATE customer SET region = 'west' WHERE id = 2;
INSERT INTO purchase VALUES (4, 1, 1);
SELECT kind, consumer, source, state, queued_changes FROM trickle.subscriptions ORDER BY source::text;
SELECT source, capture, retained_changes, captured_columns FROM trickle.sources ORDER BY source::text;

SELECT action, reason, rows_inserted, rows_deleted FROM trickle.refresh_stream_table('revenue');
TABLE revenue ORDER BY region;
SELECT action, reason, rows_inserted, rows_deleted FROM trickle.refresh_stream_table('revenue');
SELECT action, reason, rows_inserted, rows_deleted FROM trickle.refresh_stream_table('revenue', force_full => true);
SELECT * FROM trickle.verify_stream_table('revenue');

SELECT trickle.alter_stream_table('revenue', refresh_mode => 'differential', status => 'suspended');
SELECT stream_table, status, refresh_mode, schedule, lag, last_action, last_error FROM trickle.stream_tables;
SELECT initiated_by, action, reason, changes_read FROM trickle.refresh_history ORDER BY refresh_id;

SELECT trickle.drop_stream_table('revenue');
SELECT trickle.drop_stream_table('revenue', if_exists => true);
DROP TABLE customer, purchase;
