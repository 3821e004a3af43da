
CALL trickle_store.guard_relations();

-- Last, since the parts before this know the schema by one name.

DO $$
BEGIN
    EXECUTE pg_catalog.format(
        'ALTER SCHEMA trickle_control RENAME TO %I', pg_catalog.current_setting('trickle.relay_schema')
    );
END
$$;
