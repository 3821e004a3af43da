-- ORDER BY repeats the column of PARTITION BY, so all the rows of a partition are peers.
-- expect: incremental
-- setup
CREATE TABLE r (id int2 PRIMARY KEY, g bool);
INSERT INTO r VALUES (4, true), (0, true), (7, false);
-- query
SELECT g, lag(1) OVER w AS previous, count(*) OVER w AS others
FROM r WINDOW w AS (PARTITION BY g ORDER BY g DESC ROWS BETWEEN 1 PRECEDING AND 1 FOLLOWING EXCLUDE GROUP)
-- step
INSERT INTO r VALUES (2, true), (3, true);
-- step
DELETE FROM r WHERE id = 0;
