-- The input has one row, so neither the window nor a key gives it an order.
-- expect: incremental
-- setup
CREATE TABLE r (n int);
INSERT INTO r VALUES (1), (2);
-- query
SELECT total, rank() OVER (), lag(total) OVER () FROM (SELECT sum(n) AS total FROM r) s
-- step
INSERT INTO r VALUES (3);
