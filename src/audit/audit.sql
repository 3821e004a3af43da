
-- The audit log.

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
WHERE trickle_store.admin_role() IS NOT NULL OR actor = current_user;
GRANT SELECT ON trickle.audit_log TO public;
COMMENT ON VIEW trickle.audit_log IS 'who has changed what, and the HTTP requests that were refused';
