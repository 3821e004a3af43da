-- The partition's maximum stays, so only the changed row's share moves.
-- setup
CREATE TABLE entry (id bigint PRIMARY KEY, account int NOT NULL, booked timestamptz NOT NULL, amount numeric(12,2) NOT NULL);
INSERT INTO entry SELECT i, i % 4, timestamptz '2024-01-01' + i * interval '1 min', i * 7 % 20011 FROM generate_series(1, :n) i;
-- query
SELECT id, amount / max(amount) OVER (PARTITION BY account) AS share FROM entry
-- change
UPDATE entry SET amount = 5 WHERE id = :i + 10;
