-- The table shows a count and sums of values that are never null, and stores nothing else.
-- expect: incremental
-- setup
CREATE TABLE sale (id int PRIMARY KEY, shop text, small int NOT NULL, big bigint NOT NULL, price numeric(8, 2) NOT NULL);
INSERT INTO sale VALUES (1, 'a', 1, 9223372036854775807, 1.5), (2, 'a', -1, 9223372036854775807, -1.5), (3, NULL, 4, -7, 2);
-- query
SELECT shop, sum(price) AS price, sum(big) AS big, count(*) AS n, avg(small) AS mean, sum(small) AS small FROM sale GROUP BY shop
-- step
INSERT INTO sale VALUES (4, 'a', 3, 9223372036854775807, 0), (5, NULL, 0, -9223372036854775807, 'NaN'), (6, 'b', 1, 1, 1);
-- step
INSERT INTO sale VALUES (7, NULL, 0, -9223372036854775807, 3);
-- step
DELETE FROM sale WHERE id IN (1, 5, 6);
-- step
UPDATE sale SET shop = 'a', price = 0;
