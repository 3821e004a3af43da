-- A new shop concerns only the customers around it.
-- setup
CREATE TABLE shop (id int PRIMARY KEY, place point NOT NULL);
CREATE TABLE customer (id int PRIMARY KEY, place point NOT NULL);
INSERT INTO shop SELECT i, point(i / 20 * 10 + sin(i), i % 20 * 10 + cos(i)) FROM generate_series(1, :n / 40) i;
INSERT INTO customer SELECT i, point(i / 40 * 5 + cos(i * 3), i % 40 * 5 + sin(i * 7)) FROM generate_series(1, :n / 10) i;
INSERT INTO customer VALUES (0, point(-100000, 0));
-- query
SELECT c.id, (SELECT id FROM shop ORDER BY place <-> c.place LIMIT 1) AS shop FROM customer c
-- change
INSERT INTO shop VALUES (-:i, point(:i * 20 + 5.3, 55.1));
