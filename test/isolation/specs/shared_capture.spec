# Two stream tables start or stop capturing one source at once. Whichever remain must go on following it.
setup {
    CREATE TABLE item (a int, b int);
    CREATE PROCEDURE follow(name text) LANGUAGE sql
        AS $$ SELECT trickle.create_stream_table(name, format('SELECT sum(%s) FROM item', name), 'manual') $$;
}
teardown { SET client_min_messages = warning; DROP TABLE item CASCADE; DROP PROCEDURE follow; }

session first
step begin { BEGIN; }
step create_a { CALL follow('a'); }
step drop_a { DROP TABLE a; }
step commit { COMMIT; }
step rollback { ROLLBACK; }

session second
step create_b { CALL follow('b'); }
step drop_b { DROP TABLE b; }
step write { INSERT INTO item VALUES (1, 2); }
step check {
    SELECT stream_table, action, rows_inserted
    FROM trickle.stream_tables, trickle.refresh_stream_table(stream_table) ORDER BY stream_table::text;
}
step sources { SELECT source, captured_columns FROM trickle.sources; }

permutation begin create_a create_b commit write check sources
permutation begin create_a create_b rollback write check sources
permutation create_a begin drop_a create_b commit write check sources
permutation create_b begin create_a drop_b commit write check sources
permutation create_a create_b begin drop_a drop_b commit write sources
