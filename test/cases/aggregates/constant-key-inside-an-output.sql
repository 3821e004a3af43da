-- PostgreSQL folds the output before it looks for keys in it, so the total row shows the constant.
-- expect: incremental
-- setup
CREATE TABLE t (a int);
INSERT INTO t VALUES (1);
-- query
SELECT lower(chr(66)) AS letter, count(*) FROM t GROUP BY ROLLUP (chr(66))
-- step
INSERT INTO t VALUES (2);
