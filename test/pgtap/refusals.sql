-- Calls and writes that are refused, by SQLSTATE.
BEGIN;
SELECT no_plan();

CREATE TABLE item (id int PRIMARY KEY);
SELECT trickle.create_stream_table('copy', 'TABLE item', 'manual');

SELECT throws_ok(format('SELECT trickle.%s(%s)', function, argument), sqlstate, NULL, function || ' of ' || argument)
FROM unnest(ARRAY[
    'alter_stream_table', 'refresh_stream_table', 'drop_stream_table', 'repair_stream_table', 'verify_stream_table',
    'explain_stream_table', 'wait_until_fresh'
]) AS function,
(VALUES ($$'item'$$, '42809'), ($$'nowhere'$$, '42P01'), ('1::regclass', '42P01'), ('NULL', '22004'))
    AS bad (argument, sqlstate);

SELECT throws_ok(statement, sqlstate, NULL, statement)
FROM (VALUES
    ('INSERT INTO copy VALUES (1)', '42809'),
    ('UPDATE copy SET id = 2', '42809'),
    ('DELETE FROM copy', '42809'),
    ('TRUNCATE copy', '42809'),
    ($$SELECT trickle.drop_stream_table('item', if_exists => true)$$, '42809'),
    ($$SELECT trickle.wait_until_fresh('copy', '-1s')$$, '22023'),
    ($$SELECT trickle.explain('DROP TABLE item')$$, '0A000'),
    ($$SELECT trickle.create_stream_table('nested', 'SELECT action FROM trickle.refresh_stream_table(''copy'')')$$,
        '42501'),
    ($$CREATE TRIGGER forged AFTER INSERT ON item FOR EACH ROW EXECUTE FUNCTION trickle_store.capture();
       INSERT INTO item VALUES (1)$$, '39P01')
) AS bad (statement, sqlstate);

SELECT throws_ok('SET LOCAL transaction_read_only = on; SELECT trickle.' || call, '25006', NULL, 'read-only ' || call)
FROM unnest(ARRAY[
    $$create_stream_table('other', 'TABLE item')$$, $$alter_stream_table('copy')$$, $$refresh_stream_table('copy')$$,
    $$repair_stream_table('copy')$$, $$verify_stream_table('copy')$$, $$drop_stream_table('copy')$$
]) AS call;

SELECT * FROM finish();
ROLLBACK;
