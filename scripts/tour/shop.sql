\echo '==> loading a shop with 20,000 customers and 500,000 orders'

CREATE TABLE customers (
    id int PRIMARY KEY,
    name text NOT NULL,
    region text NOT NULL
);

CREATE TABLE orders (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer_id int NOT NULL,
    amount numeric(10, 2) NOT NULL
);

INSERT INTO customers
SELECT i, 'Customer ' || i, (ARRAY['East', 'North', 'South', 'West'])[1 + i % 4]
FROM generate_series(1, 20000) AS i;

INSERT INTO orders (customer_id, amount)
SELECT 1 + i % 20000, 5 + i % 997 / 10.0
FROM generate_series(1, 500000) AS i;

CREATE INDEX ON orders (customer_id);
VACUUM ANALYZE;
