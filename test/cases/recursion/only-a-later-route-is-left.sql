-- A row loses its earliest derivation twice: first with a longer route left, and then with only its own descendant.
-- expect: incremental
-- setup
CREATE TABLE edge (a int, b int);
INSERT INTO edge VALUES (1, 2), (2, 3), (3, 2), (1, 4), (4, 5), (5, 2);
-- query
WITH RECURSIVE reached (node) AS (SELECT 1 UNION SELECT b FROM reached JOIN edge ON a = node) TABLE reached
-- step
DELETE FROM edge WHERE (a, b) = (1, 2);
-- step
DELETE FROM edge WHERE (a, b) = (5, 2);
-- step
INSERT INTO edge VALUES (5, 3);
