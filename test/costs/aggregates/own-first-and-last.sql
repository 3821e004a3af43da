-- The aggregates that people define for the opening and the closing price.
-- setup
CREATE TABLE tick (id bigint PRIMARY KEY, symbol int NOT NULL, price numeric NOT NULL);
INSERT INTO tick SELECT i, i % 3, i % 997 FROM generate_series(1, :n) i;
CREATE FUNCTION earlier(anyelement, anyelement) RETURNS anyelement IMMUTABLE STRICT LANGUAGE sql AS 'SELECT $1';
CREATE FUNCTION later(anyelement, anyelement) RETURNS anyelement IMMUTABLE STRICT LANGUAGE sql AS 'SELECT $2';
CREATE AGGREGATE first(anyelement) (sfunc = earlier, stype = anyelement);
CREATE AGGREGATE last(anyelement) (sfunc = later, stype = anyelement);
-- query
SELECT symbol, first(price ORDER BY id), last(price ORDER BY id) FROM tick GROUP BY symbol
-- change
DELETE FROM tick WHERE id = :i;
