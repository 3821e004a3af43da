
-- The server wants a trigger for each event. They all go to the dispatcher in events.cpp.

CREATE FUNCTION trickle_store.on_ddl() RETURNS event_trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_on_ddl';

CREATE EVENT TRIGGER trickle_ddl_command_start ON ddl_command_start EXECUTE FUNCTION trickle_store.on_ddl();
ALTER EVENT TRIGGER trickle_ddl_command_start ENABLE ALWAYS;

CREATE EVENT TRIGGER trickle_ddl_command_end ON ddl_command_end EXECUTE FUNCTION trickle_store.on_ddl();
ALTER EVENT TRIGGER trickle_ddl_command_end ENABLE ALWAYS;

CREATE EVENT TRIGGER trickle_sql_drop ON sql_drop EXECUTE FUNCTION trickle_store.on_ddl();
ALTER EVENT TRIGGER trickle_sql_drop ENABLE ALWAYS;

CREATE EVENT TRIGGER trickle_table_rewrite ON table_rewrite EXECUTE FUNCTION trickle_store.on_ddl();
ALTER EVENT TRIGGER trickle_table_rewrite ENABLE ALWAYS;
