-- Merged, the two sides would multiply into more joins than can be planned in good time.
-- expect: incremental
-- setup
CREATE TABLE r1 (i1 int, i2 int8, n3 numeric NOT NULL, d4 date, n5 numeric);
INSERT INTO r1 VALUES (2, NULL, '1.0', '2001-02-01', '1'), (0, 1, '1', NULL, '1'), (1, 0, '2.5', '2001-01-01', '1'), (0, 2, '2.5', '2001-01-01', '1');
CREATE TABLE r2 (i1 int8, i2 int, n3 numeric NOT NULL, d4 date, n5 numeric NOT NULL, PRIMARY KEY (i1));
INSERT INTO r2 VALUES (1, 1, '1', NULL, '1'), (3, NULL, '1e20', '2001-02-01', '2.5'), (5, NULL, '1.0', '2001-02-01', '2.5'), (2, NULL, '2.5', '2001-01-01', '2.5') ON CONFLICT DO NOTHING;
-- query
WITH w1 AS MATERIALIZED (SELECT (CASE WHEN (x3.i2 IN (SELECT x4.i2 AS i1 FROM r1 x4 WHERE (x4.i1 = x3.i1) AND (x4.n5 = x3.n3))) THEN x2.i2 ELSE 0 END * x2.i2 % 5) AS i1, x2.i1 AS i2 FROM (r2 x2 FULL JOIN r2 x3 ON (x2.i2 = x3.i2))) SELECT sum(DISTINCT x5.i2)::int8 AS i1, avg((x6.i1 % 8 * 0.5::float8))::numeric AS n2, avg((x6.i1 % 8 * 0.5::float8))::numeric AS n3, sum(DISTINCT x5.i2)::int8 AS i4 FROM (w1 x5 JOIN w1 x6 ON ((coalesce(x5.i1, 0) = x6.i1) AND ((('2001-01-01'::date + (x5.i1 % 3)::int) <= '2001-01-02'::date) OR (x5.i2 BETWEEN x6.i1 AND 3))))
-- step
DELETE FROM r1 WHERE d4 IS NULL;
INSERT INTO r2 VALUES (5, NULL, '1', '2001-01-01', '2.5') ON CONFLICT DO NOTHING;
INSERT INTO r1 VALUES (3, NULL, '1.0', '2001-01-02', '1'), (2, 1, '2.5', '2001-01-02', NULL), (0, 2, '1.0', '2001-01-02', NULL);
INSERT INTO r2 VALUES (5, (-1), '1', '2001-01-01', '2.5'), (3, 4, '1e20', '2000-02-29', '2.5') ON CONFLICT DO NOTHING;
