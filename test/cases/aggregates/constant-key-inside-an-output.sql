-- Whether the total row shows the constant or a null differs between versions of PostgreSQL.
-- expect: incremental
-- setup
CREATE TABLE t (a int);
INSERT INTO t VALUES (1);
-- query
SELECT lower(chr(66)) AS letter, count(*) FROM t GROUP BY ROLLUP (chr(66))
-- step
INSERT INTO t VALUES (2);
