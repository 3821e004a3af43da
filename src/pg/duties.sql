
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
CREATE FUNCTION trickle_store.duty() RETURNS text
LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_duty';

CREATE TABLE trickle_store.audit (
    id bigint PRIMARY KEY,
    recorded_at timestamptz NOT NULL,
    -- Names, which outlast their roles.
    actor text,
    login text,
    -- NULL for SQL.
    client text,
    action text NOT NULL,
    target text,
    outcome text NOT NULL,
    details jsonb NOT NULL
);
CREATE SEQUENCE trickle_store.audit_id;

CREATE FUNCTION trickle_store.keep_audit() RETURNS trigger
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_keep_audit';

CREATE TRIGGER keep_audit BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON trickle_store.audit
FOR EACH STATEMENT EXECUTE FUNCTION trickle_store.keep_audit();
ALTER TABLE trickle_store.audit ENABLE ALWAYS TRIGGER keep_audit;

CREATE VIEW trickle.audit_log WITH (security_barrier) AS
SELECT
    id,
    recorded_at,
    actor,
    login,
    CASE WHEN client IS NULL THEN 'SQL' ELSE 'HTTP' END AS origin,
    client,
    action,
    target,
    outcome,
    details
FROM trickle_store.audit
WHERE trickle_store.duty() IS NOT NULL OR actor = current_user;
GRANT SELECT ON trickle.audit_log TO public;
COMMENT ON VIEW trickle.audit_log IS 'who has changed what, and the HTTP requests that were refused';
