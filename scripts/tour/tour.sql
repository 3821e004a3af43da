\pset footer off

\echo '\n1. A stream table is an ordinary table that follows a query.\n'
\set ECHO queries
SELECT trickle.create_stream_table('revenue_by_region', $$
    SELECT c.region, count(*) AS orders, sum(o.amount) AS revenue
    FROM orders o JOIN customers c ON c.id = o.customer_id
    GROUP BY c.region
$$);
SELECT * FROM revenue_by_region ORDER BY region;
\set ECHO none

\echo '2. Write to your tables as usual. It catches up in the background.\n'
\set ECHO queries
INSERT INTO customers VALUES (20001, 'Roald', 'Antarctica');
INSERT INTO orders (customer_id, amount) VALUES (20001, 999.99), (20001, 0.01);
UPDATE customers SET region = 'Antarctica' WHERE id = 7;
DELETE FROM orders WHERE customer_id = 8;
SELECT trickle.wait_until_fresh('revenue_by_region');
SELECT * FROM revenue_by_region ORDER BY region;
\set ECHO none

\echo '3. A refresh costs what the change costs. Here is a total per customer, kept both ways, after 200 new orders.\n'
\set totals 'SELECT customer_id, count(*) AS orders, sum(amount) AS total FROM orders GROUP BY customer_id'
SELECT trickle.create_stream_table('customer_totals', :'totals', schedule => 'manual') \gset
CREATE MATERIALIZED VIEW customer_totals_view AS :totals;

-- Each side is timed on its second run: the view's first was its creation.
INSERT INTO orders (customer_id, amount) SELECT 89 * i, 25 FROM generate_series(1, 200) AS i;
SELECT action FROM trickle.refresh_stream_table('customer_totals') \gset
INSERT INTO orders (customer_id, amount) SELECT 97 * i, 25 FROM generate_series(1, 200) AS i;

SELECT clock_timestamp() AS started \gset
SELECT action FROM trickle.refresh_stream_table('customer_totals') \gset
SELECT clock_timestamp() AS halfway \gset
REFRESH MATERIALIZED VIEW customer_totals_view;
SELECT clock_timestamp() AS finished \gset

SELECT refresh, round(1000 * extract(EPOCH FROM took), 1) AS milliseconds, orders
FROM (
    SELECT 'trickle.refresh_stream_table', :'halfway'::timestamptz - :'started', sum(orders) FROM customer_totals
    UNION ALL
    SELECT 'REFRESH MATERIALIZED VIEW', :'finished'::timestamptz - :'halfway', sum(orders) FROM customer_totals_view
) AS timings (refresh, took, orders)
ORDER BY took;

\echo '4. A rollup outlives its sources. Rows that meet its condition are frozen, so old visits can go.\n'
CREATE TABLE visits AS
SELECT current_date - i % 10 AS day, 1 + i % 500 AS customer_id FROM generate_series(1, 5000) AS i;
\set ECHO queries
SELECT trickle.create_stream_table('daily_visits', $$
    SELECT day, count(*) AS visits, count(DISTINCT customer_id) AS visitors FROM visits GROUP BY day
$$, frozen => 'day < current_date - 3');
DELETE FROM visits WHERE day < current_date - 4;
SELECT trickle.wait_until_fresh('daily_visits');
SELECT * FROM daily_visits ORDER BY day;
\set ECHO none
