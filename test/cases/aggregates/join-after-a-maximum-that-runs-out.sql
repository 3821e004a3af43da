-- A group's maximum runs out in only one of the refreshes, and a later join keeps its plan between them.
-- expect: incremental
-- setup
CREATE TABLE r1 (i1 int, i2 int8, f3 float8, s4 timestamptz NOT NULL);
INSERT INTO r1 VALUES (NULL, NULL, '0', '2001-01-01 12:30Z'), (2, 4, '1', '2000-06-01'), (1, NULL, '1', '2001-01-01 00:00Z');
CREATE TABLE r2 (i1 int, i2 int8, f3 float8, s4 timestamptz NOT NULL, PRIMARY KEY (i1));
INSERT INTO r2 VALUES (0, 2, '0', '2000-06-01'), (3, 1, '0', '2001-01-01 00:00Z'), (4, 2, NULL, '2001-01-02 00:00Z'), (2, 0, '0', '2001-01-01 12:30Z'), (3, 1, NULL, '2001-01-01 00:00Z'), (6, 0, '1', '2001-01-01 12:30Z'), (1, 0, '1', '2000-06-01'), (1, 0, '0.5', '2001-01-01 12:30Z') ON CONFLICT DO NOTHING;
CREATE TABLE r3 (i1 int, i2 int, f3 float8, s4 timestamptz);
INSERT INTO r3 VALUES (1, (-1), '0', '2001-01-01 00:00Z'), (NULL, 1, '2', '2001-01-01 00:00Z'), (1, 1, '0.5', NULL), (2, 4, '1', '2001-01-01 12:30Z'), (0, NULL, '-1.25', '2001-01-01 00:00Z'), (0, 4, '-1.25', '2001-01-01 00:00Z'), (3, NULL, '1024', NULL), (1, 4, '1', '2001-01-01 00:00Z');
-- query
SELECT 1 AS i1 FROM (SELECT 1 AS i2 FROM (SELECT count(*) AS i1 FROM (r3 x3 CROSS JOIN r2 x4) GROUP BY x3.f3) x5 WHERE ((x5.i1 % 8 * 0.5::float8) > (SELECT sum(x8.f3) AS f1 FROM (((r3 x6 LEFT JOIN r2 x7 ON (x6.i1 < x7.i1)) LEFT JOIN r1 x8 ON true) FULL JOIN r1 x9 ON (x7.i2 = x9.i2)) WHERE (x9.s4 >= '2001-01-01 00:00Z'::timestamptz)))) x10
-- step
INSERT INTO r2 VALUES (2, 2, '2', '2000-06-01'), (5, 0, '1', '2001-01-01 00:00Z'), (2, 2, '2', '2000-06-01') ON CONFLICT DO NOTHING;
INSERT INTO r1 VALUES (0, NULL, '1', '2001-01-01 00:00Z'), (1, 0, '-1.25', '2001-01-01 00:00Z');
-- step
DELETE FROM r2;

