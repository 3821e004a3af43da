
-- The roles belong to the cluster, so another database may have made them, and they outlast the extension.

DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['trickle_viewer', 'trickle_operator', 'trickle_admin'] LOOP
        BEGIN
            EXECUTE pg_catalog.format('CREATE ROLE %I', name);
        EXCEPTION WHEN duplicate_object OR unique_violation THEN
            NULL;
        END;
    END LOOP;
END
$$;

-- The highest of them that the current role has.
CREATE FUNCTION trickle_store.admin_role() RETURNS text
LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_duty';
