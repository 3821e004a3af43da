
-- Keeping others out of the extension's tables.

CREATE FUNCTION trickle_store.is_granted_select(relation oid) RETURNS boolean
LANGUAGE c STABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_is_granted_select';

CREATE FUNCTION trickle_store.refuse_view_write() RETURNS trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_refuse_view_write';

-- The install script and each update script end with this, while the relay's schema has its provisional name.
CREATE PROCEDURE trickle_store.guard_relations() LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own regnamespace[] := '{trickle, trickle_store, trickle_control}';
    item record;
BEGIN
    -- pg_read_all_data and pg_write_all_data pass over grants, but not over row security.
    FOR item IN
        SELECT oid::regclass AS name FROM pg_class
        WHERE relnamespace = ANY (own) AND relkind = 'r' AND NOT relrowsecurity
    LOOP
        EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', item.name);
    END LOOP;

    -- A write through a view would have the rights of its owner, who is a superuser.
    FOR item IN
        SELECT oid::regclass AS name FROM pg_class
        WHERE relnamespace = ANY (own) AND relkind = 'v' AND pg_relation_is_updatable(oid, false) <> 0
    LOOP
        EXECUTE format('CREATE OR REPLACE TRIGGER refuse_write INSTEAD OF INSERT OR UPDATE OR DELETE ON %s '
                       'FOR EACH ROW EXECUTE FUNCTION trickle_store.refuse_view_write()', item.name);
    END LOOP;

    -- We write rows as the server does its catalogs, which fires no trigger. A tool that copies a table by triggers,
    -- such as pg_repack, would lose those writes. It passes over a table whose every key allows nulls.
    FOR item IN
        SELECT i.indrelid::regclass AS name, c.conname, a.attname,
            pg_get_indexdef(i.indexrelid) AS definition
        FROM pg_index AS i
        INNER JOIN pg_class AS t ON t.oid = i.indrelid
        INNER JOIN pg_attribute AS a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[0]
        LEFT JOIN pg_constraint AS c ON c.conindid = i.indexrelid
        WHERE t.relnamespace = ANY (own) AND i.indisunique AND a.attnotnull
    LOOP
        IF item.conname IS NOT NULL THEN
            EXECUTE format('ALTER TABLE %s DROP CONSTRAINT %I', item.name, item.conname);
            EXECUTE item.definition;
        END IF;
        EXECUTE format('ALTER TABLE %s ALTER %I DROP NOT NULL', item.name, item.attname);
    END LOOP;
END
$$;
REVOKE ALL ON PROCEDURE trickle_store.guard_relations FROM public;
