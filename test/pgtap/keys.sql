-- A stream table has exactly its query's columns, and a primary key where one is declared or proven.
BEGIN;
SELECT no_plan();

CREATE TABLE parent (id int PRIMARY KEY, code varchar(8) COLLATE "C" NOT NULL UNIQUE, nickname text UNIQUE);
CREATE TABLE child (id int PRIMARY KEY, parent int NOT NULL, price numeric(6, 2));
CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE);

CREATE FUNCTION key_of(relation regclass) RETURNS text LANGUAGE sql
RETURN (SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = relation AND contype = 'p');

SELECT is(key_of(trickle.create_stream_table(name, query, 'manual')), 'PRIMARY KEY ' || key, name)
FROM (VALUES
    ('filtered', 'SELECT price, id FROM child WHERE price > 0', '(id)'),
    ('by_unique', 'SELECT code FROM parent', '(code)'),
    ('many_to_one', 'SELECT c.id, p.code FROM child c JOIN parent p ON p.id = c.parent', '(id)'),
    ('crossed', 'SELECT c.id AS a, p.id AS b FROM child c, parent p', '(a, b)'),
    ('grouped', 'SELECT parent, count(*) FROM child GROUP BY parent', '(parent)'),
    ('one_to_many', 'SELECT p.id, c.price FROM child c JOIN parent p ON p.id = c.parent', NULL),
    ('nullable_unique', 'SELECT nickname FROM parent', NULL),
    ('nullable_group', 'SELECT price, count(*) FROM child GROUP BY price', NULL),
    ('twice', 'SELECT id FROM child UNION ALL SELECT id FROM child', NULL),
    ('by_deferrable', 'TABLE deferred', NULL)
) AS expected (name, query, key);

SELECT trickle.create_stream_table('declared', 'SELECT c.id, code, price FROM child c, parent', 'manual',
                                   key => '{code, id}');
SELECT is(key_of('declared'), 'PRIMARY KEY (code, id)', 'a declared key keeps its order');
SELECT columns_are('declared', ARRAY['id', 'code', 'price']);
SELECT col_type_is('declared', 'price', 'numeric(6,2)');
SELECT is(pg_collation_for((SELECT code FROM declared)), '"C"', 'the collation is kept');

SELECT trickle.alter_stream_table('declared', key => '{id, code}');
SELECT is(key_of('declared'), 'PRIMARY KEY (id, code)', 'a key can be reordered');
SELECT trickle.alter_stream_table('declared', key => '{price}');
SELECT is(key_of('declared'), 'PRIMARY KEY (price)', 'a key can be replaced');
SELECT col_is_null('declared', 'code');

ALTER TABLE child DROP CONSTRAINT child_pkey;
INSERT INTO child VALUES (1, 1, 1), (1, 1, 2);
SELECT is(rows_inserted, 2::bigint, 'an inferred key goes with its proof') FROM trickle.refresh_stream_table('filtered');

SELECT * FROM finish();
ROLLBACK;
