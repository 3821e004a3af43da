-- DISTINCT applies to the groups, whose key is not in the select list.
-- expect: incremental
-- setup
CREATE TABLE t (k int8 NOT NULL);
-- query
SELECT DISTINCT 'a'::text FROM t GROUP BY k
-- step
INSERT INTO t VALUES (1), (2), (2);
-- step
DELETE FROM t WHERE k = 2;
-- step
DELETE FROM t;
