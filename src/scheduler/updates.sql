
-- Updating the extension.

CREATE FUNCTION trickle_store.follow_version() RETURNS event_trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_follow_version';

CREATE EVENT TRIGGER trickle_version_start ON ddl_command_start
WHEN TAG IN ('ALTER TABLE', 'CREATE RULE', 'ALTER RULE', 'DROP EXTENSION', 'DROP OWNED', 'DROP SCHEMA')
EXECUTE FUNCTION trickle_store.follow_version();
ALTER EVENT TRIGGER trickle_version_start ENABLE ALWAYS;

CREATE EVENT TRIGGER trickle_version_ddl ON ddl_command_end
WHEN TAG IN (
    'ALTER EXTENSION', 'ALTER TABLE', 'ALTER FOREIGN TABLE', 'ALTER VIEW', 'ALTER MATERIALIZED VIEW', 'ALTER TYPE',
    'CREATE TABLE', 'CREATE FOREIGN TABLE', 'CREATE SCHEMA'
)
EXECUTE FUNCTION trickle_store.follow_version();
ALTER EVENT TRIGGER trickle_version_ddl ENABLE ALWAYS;

CREATE EVENT TRIGGER trickle_version_drops ON sql_drop EXECUTE FUNCTION trickle_store.follow_version();
ALTER EVENT TRIGGER trickle_version_drops ENABLE ALWAYS;
