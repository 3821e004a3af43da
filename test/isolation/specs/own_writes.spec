# Two transactions each write and refresh. The second waits, then shows both writes; a reader waits for neither.
setup {
    CREATE TABLE item (amount int);
    SELECT FROM trickle.create_stream_table('total', 'SELECT sum(amount) FROM item', 'manual');
}
teardown { DROP TABLE total, item; }

session first
step write_1 { BEGIN; INSERT INTO item VALUES (1); }
step refresh_1 { SELECT action FROM trickle.refresh_stream_table('total'); }
step write_again { INSERT INTO item VALUES (100); }
step commit_1 { COMMIT; }
step rollback_1 { ROLLBACK; }

session second
step write_2 { BEGIN; INSERT INTO item VALUES (10); }
step stable_write_2 { BEGIN ISOLATION LEVEL REPEATABLE READ; INSERT INTO item VALUES (10); }
step refresh_2 { SELECT action FROM trickle.refresh_stream_table('total'); }
step end_2 { COMMIT; }

session reader
step read { TABLE total; }

permutation write_1 write_2 refresh_1 refresh_2 write_again read commit_1 end_2 read
permutation write_1 write_2 refresh_1 refresh_2 rollback_1 end_2 read
permutation write_1 stable_write_2 refresh_1 refresh_2 commit_1 end_2 read
