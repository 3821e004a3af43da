-- Below the join, one factor of the product is a key of the groups, though the column in it is not.
-- expect: incremental
-- setup
SET trickle.tuning_seed = 1;
CREATE TABLE product (id int PRIMARY KEY, price int);
CREATE TABLE sale (product int, quantity int);
INSERT INTO product VALUES (1, 10), (2, NULL);
INSERT INTO sale VALUES (1, 1), (1, 3), (2, 1), (1, NULL);
-- query
SELECT s.quantity % 2 AS odd, count(s.quantity % 2 * p.price) AS priced FROM product p JOIN sale s ON s.product = p.id GROUP BY 1
-- step
UPDATE product SET price = 20 WHERE id = 2;
INSERT INTO sale VALUES (2, 2);
