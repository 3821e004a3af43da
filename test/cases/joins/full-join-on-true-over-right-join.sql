-- Each column of a subquery keeps its own type when outer joins above and below it fill it with NULLs.
-- expect: incremental
-- setup
CREATE TABLE s (id int, name text, price numeric, tags jsonb);
CREATE TABLE t (id int, flag bool);
INSERT INTO s VALUES (1, 'one', 1.50, '["a"]');
-- query
SELECT q.*, b.id AS second, c.flag AS third
FROM (SELECT s.name, a.flag, s.price, s.tags, a.id FROM t a RIGHT JOIN s ON s.id = a.id) q
FULL JOIN t b ON true LEFT JOIN t c ON true
-- step
INSERT INTO t VALUES (1, true), (2, NULL);
-- step
DELETE FROM s;
-- step
INSERT INTO s VALUES (2, NULL, 2, '{}'), (3, 'three', NULL, NULL);
DELETE FROM t WHERE id = 1;
-- step
DELETE FROM t;
