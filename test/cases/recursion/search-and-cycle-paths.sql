-- The paths of SEARCH and CYCLE are stored as text, so their values must survive quotes, nulls and a cycle that closes.
-- expect: incremental
-- setup
CREATE TABLE link (src text, dst text);
INSERT INTO link VALUES ('a', 'b "1"'), ('b "1"', '{c,\}'), ('a', ''), ('', NULL);
-- query
WITH RECURSIVE walk (node, depth) AS (
    SELECT 'a'::text, 0 UNION ALL SELECT dst, depth + 1 FROM walk JOIN link ON src = node
) SEARCH BREADTH FIRST BY node SET place CYCLE node SET is_cycle USING path
SELECT node, is_cycle, path::text AS path, place::text AS place FROM walk
-- step
INSERT INTO link VALUES ('{c,\}', 'a'), ('', '');
-- step
UPDATE link SET dst = '' WHERE dst = '{c,\}';
-- step
DELETE FROM link WHERE src = 'a' AND dst = '';
