-- Each use of a table has conditions of its own, and a change may matter to any one of them.
-- expect: incremental
-- setup
CREATE TABLE node (id int PRIMARY KEY, parent int, kind text, size int);
CREATE TABLE label (id int PRIMARY KEY, shown boolean);
INSERT INTO node VALUES (1, NULL, 'dir', 1), (2, 1, 'file', 5), (3, 1, 'link', 20), (4, 2, 'file', 20);
INSERT INTO label VALUES (2, true);
-- query
SELECT c.id, p.id AS parent, l.shown
FROM node c JOIN node p ON p.id = c.parent LEFT JOIN label l ON l.id = c.id
WHERE ((c.kind = 'file' AND p.kind = 'dir') OR (c.kind = 'link' AND 100 / p.size > 10)) AND l.shown IS NOT FALSE
-- step
UPDATE node SET kind = 'dir' WHERE id = 2;
-- step
INSERT INTO label VALUES (3, false);
-- step
UPDATE node SET kind = 'other' WHERE id = 1; DELETE FROM label WHERE id = 3;
-- step
INSERT INTO node VALUES (5, 1, 'other', 0); DELETE FROM node WHERE id = 5; UPDATE node SET size = 50 WHERE id = 1;
