\echo Use "ALTER EXTENSION trickle UPDATE" to load this file. \quit

SET LOCAL search_path = pg_catalog, pg_temp;

-- As in the install script, the relay's schema goes by one name until the end.
DO $$
DECLARE
    name text := (SELECT nspname FROM pg_namespace WHERE oid = (
        SELECT relnamespace FROM pg_class WHERE oid = (SELECT control_table FROM trickle_store.control_table)
    ));
BEGIN
    PERFORM set_config('trickle.relay_schema', name, true);
    EXECUTE format('ALTER SCHEMA %I RENAME TO trickle_control', name);
END
$$;

DO $$
BEGIN
    EXECUTE format('ALTER SCHEMA trickle_control RENAME TO %I', current_setting('trickle.relay_schema'));
END
$$;
