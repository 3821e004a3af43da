-- What explain says of each kind of stage: its key, its method, and the indexes that it wants.
\pset format unaligned
\pset tuples_only on
CREATE TABLE author (id int PRIMARY KEY, mentor int);
CREATE TABLE post (id int PRIMARY KEY, author int NOT NULL, score int NOT NULL, at timestamptz NOT NULL);

-- Lookups.
SELECT trickle.explain('SELECT a.id, p.score FROM author a LEFT JOIN post p ON p.author = a.id');
SELECT trickle.explain('SELECT id FROM author a WHERE NOT EXISTS (SELECT FROM post WHERE author = a.id)');

-- Thresholds.
SELECT trickle.explain('SELECT id FROM post WHERE score > (SELECT max(id) FROM author)');
SELECT trickle.explain($$SELECT id FROM post WHERE at > now() - interval '1 hour'$$);

-- Folds.
SELECT trickle.explain('SELECT author, max(score) FROM post GROUP BY author');
SELECT trickle.explain('SELECT id FROM author EXCEPT SELECT author FROM post');

-- Top-k.
SELECT trickle.explain('SELECT id FROM post ORDER BY score DESC LIMIT 10');
SELECT trickle.explain('SELECT * FROM (SELECT id, rank() OVER (PARTITION BY author ORDER BY score) FROM post) p
                        WHERE rank <= 3');

-- Windows and trees.
SELECT trickle.explain('SELECT id, lag(score) OVER (PARTITION BY author ORDER BY at) FROM post');
SELECT trickle.explain('SELECT id, lag(score) OVER (ORDER BY at) FROM post');
SELECT trickle.explain('SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY score) FROM post');

-- Keyed recompute, which warns where there is no key.
SELECT trickle.explain('SELECT array_agg(score ORDER BY id) FROM post');

-- Nearest, which warns where no index finds the answers that a change can alter.
SELECT trickle.explain('SELECT id, (SELECT max(at) FROM post WHERE author = p.author AND at < p.at) FROM post p');
SELECT trickle.explain('SELECT id, (SELECT id FROM post ORDER BY abs(score - a.id) LIMIT 1) AS best FROM author a');

-- The clock, which warns where it cannot tell when a row changes.
SELECT trickle.explain($$SELECT id FROM post WHERE now() - at < score * interval '1 hour'$$);
SELECT trickle.explain('SELECT id FROM post WHERE extract(hour FROM now() - at) = 3');

-- Fixpoint.
SELECT trickle.explain('WITH RECURSIVE school AS (SELECT id FROM author WHERE mentor IS NULL
                            UNION SELECT a.id FROM author a JOIN school s ON a.mentor = s.id) TABLE school');

-- Recompute.
SELECT trickle.explain('SELECT author, count(*) FROM (SELECT author FROM post WHERE random() < 0.5) p GROUP BY author');

DROP TABLE author, post;
