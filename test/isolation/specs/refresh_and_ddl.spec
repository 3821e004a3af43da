# A refresh and a command that changes its table, or its source, take turns in either order.
setup {
    CREATE TABLE item (amount int);
    INSERT INTO item VALUES (1);
    SELECT FROM trickle.create_stream_table('total', 'SELECT sum(amount) FROM item', 'manual');
}
setup { INSERT INTO item VALUES (2); }
teardown { SET client_min_messages = warning; DROP TABLE item CASCADE; }

session refresher
step r_begin { BEGIN; }
step refresh { SELECT action FROM trickle.refresh_stream_table('total'); }
step r_commit { COMMIT; }
step read { TABLE total; }

session admin
step a_begin { BEGIN; }
step truncate { TRUNCATE item; INSERT INTO item VALUES (7); }
step alter { DO $$ BEGIN PERFORM trickle.alter_stream_table('total', 'SELECT sum(-amount) FROM item'); END $$; }
step drop { DROP TABLE total; }
step a_commit { COMMIT; }
step a_rollback { ROLLBACK; }

permutation r_begin refresh truncate r_commit refresh read
permutation a_begin truncate refresh a_commit read
permutation r_begin refresh alter r_commit read
permutation a_begin alter refresh a_commit read
permutation r_begin refresh drop r_commit
permutation a_begin drop refresh a_rollback read
