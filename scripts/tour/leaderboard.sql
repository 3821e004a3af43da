-- A live query for the browser. It reads the stream table, so each requery is cheap.

CREATE INDEX ON customer_totals (total DESC, customer_id);
SELECT trickle.alter_stream_table('customer_totals', schedule => '200ms') \gset
SELECT trickle.create_live_query('leaderboard', $$
    SELECT t.customer_id AS id, c.name, c.region, t.total
    FROM customer_totals t JOIN customers c ON c.id = t.customer_id
    ORDER BY t.total DESC, t.customer_id LIMIT 10
$$, '{id}') \gset

CREATE ROLE visitor;
GRANT SELECT ON customers, customer_totals TO visitor;
GRANT EXECUTE ON FUNCTION trickle_live.leaderboard TO visitor;
