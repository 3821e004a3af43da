-- The sum of a change, or of the first rows, can be too large for numeric where the whole sum is not.
-- expect: incremental
-- setup
CREATE TABLE reading (id int, a numeric);
INSERT INTO reading VALUES (1, 9e131071), (2, 9e131071), (3, -9e131071), (4, 0.25);
-- query
SELECT md5(sum(a)::text) AS total, md5(avg(a)::text) AS mean FROM reading
-- step
UPDATE reading SET a = -a;
-- step
INSERT INTO reading VALUES (5, -9e131071), (5, -9e131071), (5, -9e131071), (6, 'NaN');
-- step
DELETE FROM reading WHERE id >= 4;
-- step
DELETE FROM reading WHERE id = 1;
