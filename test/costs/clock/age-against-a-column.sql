-- The clock is mixed in with the row.
-- setup
CREATE TABLE offer (id int PRIMARY KEY, opened timestamptz NOT NULL, lasts interval NOT NULL);
INSERT INTO offer SELECT i, now() - i * interval '24 hours', (i % 50) * interval '2400 hours' + interval '12 hours'
FROM generate_series(1, :n) i;
-- query
SELECT count(*) FILTER (WHERE now() - opened < lasts) AS open FROM offer
-- change
UPDATE offer SET lasts = lasts + interval '24 hours' WHERE id = :i;
