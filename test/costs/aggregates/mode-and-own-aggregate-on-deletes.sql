-- A deletion redoes one page of a tree.
-- setup
CREATE TABLE entry (id bigint PRIMARY KEY, account int NOT NULL, booked timestamptz NOT NULL, amount numeric(12,2) NOT NULL);
INSERT INTO entry SELECT i, i % 4, timestamptz '2024-01-01' + i * interval '1 min', i * 7 % 20011 FROM generate_series(1, :n) i;
CREATE AGGREGATE highest(numeric) (sfunc = numeric_larger, stype = numeric, combinefunc = numeric_larger);
-- query
SELECT account, mode() WITHIN GROUP (ORDER BY amount), highest(amount), bit_xor(id) FROM entry GROUP BY account
-- change
DELETE FROM entry WHERE id = :i * 101;
