
CREATE FUNCTION trickle_store.follow_ddl() RETURNS event_trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_follow_ddl';

CREATE EVENT TRIGGER trickle_relay_ddl ON ddl_command_end
WHEN TAG IN (
    'ALTER TABLE', 'CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO', 'CREATE SCHEMA', 'CREATE VIEW', 'ALTER VIEW',
    'ALTER TYPE', 'CREATE PUBLICATION', 'ALTER PUBLICATION'
)
EXECUTE FUNCTION trickle_store.follow_ddl();
ALTER EVENT TRIGGER trickle_relay_ddl ENABLE ALWAYS;

CREATE FUNCTION trickle_store.follow_rewrite() RETURNS event_trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_follow_rewrite';

CREATE EVENT TRIGGER trickle_relay_rewrite ON table_rewrite EXECUTE FUNCTION trickle_store.follow_rewrite();
ALTER EVENT TRIGGER trickle_relay_rewrite ENABLE ALWAYS;

CREATE FUNCTION trickle_store.follow_drops() RETURNS event_trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_follow_drops';

CREATE EVENT TRIGGER trickle_relay_drops ON sql_drop EXECUTE FUNCTION trickle_store.follow_drops();
ALTER EVENT TRIGGER trickle_relay_drops ENABLE ALWAYS;
