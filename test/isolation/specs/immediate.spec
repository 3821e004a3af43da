# Writers of an IMMEDIATE table's sources take turns, and what each isolation level makes of that.

setup
{
    CREATE TABLE parent (id int PRIMARY KEY, name text);
    CREATE TABLE child (id int PRIMARY KEY, parent int);
    INSERT INTO parent VALUES (1, 'one');
    INSERT INTO child VALUES (1, 1);
    SELECT FROM trickle.create_stream_table('pairs', 'SELECT name, c.id FROM parent p JOIN child c ON p.id = parent',
                                            refresh_mode => 'IMMEDIATE');
}

teardown { DROP TABLE pairs, child, parent; }

session first
step first_begin { BEGIN; }
step add_parent { INSERT INTO parent VALUES (2, 'two'); }
step rename { UPDATE parent SET name = 'uno' WHERE id = 1; }
step first_commit { COMMIT; }
step first_rollback { ROLLBACK; }

session second
step read_committed { BEGIN; }
step repeatable_read { BEGIN ISOLATION LEVEL REPEATABLE READ; }
step serializable { BEGIN ISOLATION LEVEL SERIALIZABLE; }
step add_child { INSERT INTO child VALUES (2, 2), (3, 1); }
step widen { ALTER TABLE child ADD note text; }
step second_read { SELECT * FROM pairs ORDER BY id; }
step second_end { COMMIT; }

session reader
step look { SELECT * FROM pairs ORDER BY id; }

# Neither sees the other's row when its statement starts, and the pair must be there all the same.
permutation first_begin read_committed add_parent add_child look first_commit second_read look second_end look
permutation first_begin repeatable_read add_parent add_child first_commit second_end look
permutation first_begin serializable add_parent add_child first_commit second_end look
permutation first_begin repeatable_read add_parent add_child first_rollback second_read second_end look
# DDL on a source waits for a writer of the other, and they do not deadlock.
permutation first_begin add_parent widen rename first_commit look
