-- The errors that a new user meets first say what is wrong, and what to do instead.
CREATE TABLE item (id int PRIMARY KEY, amount int);

SELECT trickle.create_stream_table('copy', 'SELECT id, amuont FROM item');
SELECT trickle.create_stream_table('copy', 'DELETE FROM item');
SELECT trickle.create_stream_table('copy', 'SELECT id, id FROM item');
SELECT trickle.create_stream_table('copy', 'TABLE item', 'often');
SELECT trickle.create_stream_table('copy', 'TABLE item', refresh_mode => 'fast');
SELECT trickle.create_stream_table('copy', 'TABLE item', key => '{ID}');
SELECT trickle.create_stream_table('copy', NULL);
SELECT trickle.refresh_stream_table('item');

SELECT trickle.create_stream_table('copy', 'TABLE item', 'manual');
SELECT trickle.create_stream_table('copy', 'TABLE item', 'manual', if_not_exists => true);
INSERT INTO copy VALUES (1, 1);
SELECT trickle.alter_stream_table('copy', query => 'TABLE copy');
INSERT INTO item VALUES (1, 1);
SELECT trickle.wait_until_fresh('copy');

DROP TABLE copy, item;
