-- The whole text for a join and for a GROUP BY.
CREATE TABLE customer (id int PRIMARY KEY, region text NOT NULL);
CREATE TABLE purchase (id int PRIMARY KEY, customer int NOT NULL, amount numeric);

SELECT trickle.explain('SELECT p.id, region FROM purchase p JOIN customer c ON c.id = p.customer');
SELECT trickle.explain('SELECT customer, count(*), sum(amount) FROM purchase GROUP BY customer');

-- Advice ends once it is taken, and explaining captures nothing.
CREATE INDEX ON purchase (customer);
SELECT count(*) FROM trickle.explain('SELECT p.id, region FROM purchase p JOIN customer c ON c.id = p.customer') line
WHERE line LIKE '%CREATE INDEX%';
SELECT count(*) FROM trickle.sources;

DROP TABLE customer, purchase;
