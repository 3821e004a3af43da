-- In the total, the function gets a null. As a subquery it would see the column that the key is made from.
-- expect: correct
-- setup
CREATE TABLE step (id int PRIMARY KEY, height int);
INSERT INTO step VALUES (1, 10), (2, 20);
CREATE FUNCTION next_after(x int) RETURNS int STABLE LANGUAGE sql AS 'SELECT id FROM step WHERE height > x ORDER BY height';
-- query
SELECT next_after(height - 1) AS next, count(*) FROM step GROUP BY ROLLUP (height - 1)
-- step
INSERT INTO step VALUES (3, 30);
