-- A window over groups, with a frame of peers.
-- setup
CREATE TABLE entry (id bigint PRIMARY KEY, account int NOT NULL, booked timestamptz NOT NULL, amount numeric(12,2) NOT NULL);
INSERT INTO entry SELECT i, i % 4, timestamptz '2024-01-01' + i * interval '1 min', i * 7 % 20011 FROM generate_series(1, :n) i;
-- query
SELECT day, account, sum(total) OVER (ORDER BY day GROUPS BETWEEN 1 PRECEDING AND 1 FOLLOWING) AS around
FROM (SELECT date_trunc('hour', booked) AS day, account, sum(amount) AS total FROM entry GROUP BY 1, 2) d
-- change
UPDATE entry SET amount = amount + 1 WHERE id = :n / 2 + :i * 200;
