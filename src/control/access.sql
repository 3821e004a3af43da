
-- Access tokens, token issuers, and the one operation that has no layer of its own.

CREATE TABLE trickle_store.access_token (
    -- SHA-256 of the token, which is not stored.
    digest bytea PRIMARY KEY,
    role_id oid NOT NULL,
    created_by oid NOT NULL,
    created_at timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    scope jsonb NOT NULL,
    format_version integer NOT NULL,
    -- The roles by whose login it was made. It ends with any of those logins.
    logins oid[] NOT NULL,
    -- The role that had become created_by, and has to stay able to.
    member oid NOT NULL
);
CREATE INDEX access_token_by_expiry ON trickle_store.access_token (expires_at);

CREATE FUNCTION trickle.create_access_token(role regrole, ttl interval DEFAULT '1 hour', scope jsonb DEFAULT '{}')
RETURNS text
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_create_access_token';
COMMENT ON FUNCTION trickle.create_access_token IS 'make a token with which HTTP requests run as a role';

CREATE FUNCTION trickle.revoke_access_token(token text) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_revoke_access_token';
COMMENT ON FUNCTION trickle.revoke_access_token IS 'end an access token, given it or its id';

CREATE VIEW trickle.access_tokens WITH (security_barrier) AS
SELECT
    pg_catalog.encode(pg_catalog.substr(digest, 1, 12), 'hex') AS token_id,
    role_id::regrole AS role_name,
    created_by::regrole AS created_by,
    created_at,
    expires_at,
    scope ->> 'live_query' AS live_query
FROM trickle_store.access_token
WHERE expires_at > pg_catalog.clock_timestamp()
    AND (pg_catalog.pg_has_role(created_by, 'USAGE') OR trickle_store.admin_role() = 'trickle_admin');
GRANT SELECT ON trickle.access_tokens TO public;
COMMENT ON VIEW trickle.access_tokens IS 'the access tokens that are in force';

CREATE TABLE trickle_store.token_issuer (
    name text COLLATE pg_catalog."C" PRIMARY KEY,
    -- The option's JSON, which may have secrets in it.
    keys text NOT NULL,
    key_descriptions jsonb NOT NULL,
    issuer text,
    audience text[],
    roles oid[] NOT NULL,
    anonymous_role oid,
    created_at timestamptz NOT NULL,
    -- These three are as in access_token.
    created_by oid NOT NULL,
    logins oid[] NOT NULL,
    member oid NOT NULL
);
-- pg_read_all_data may read pg_statistic.
ALTER TABLE trickle_store.token_issuer ALTER keys SET STATISTICS 0;

CREATE FUNCTION trickle.create_token_issuer(
    name text, options jsonb, if_not_exists boolean DEFAULT false, or_replace boolean DEFAULT false
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_create_token_issuer';
COMMENT ON FUNCTION trickle.create_token_issuer IS 'accept the JWTs of an application for live queries';

CREATE FUNCTION trickle.drop_token_issuer(name text, if_exists boolean DEFAULT false) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_token_issuer';
COMMENT ON FUNCTION trickle.drop_token_issuer IS 'stop accepting the JWTs of a token issuer';

CREATE FUNCTION trickle_store.is_issuer_in_force(name text) RETURNS boolean
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_is_issuer_in_force';

CREATE VIEW trickle.token_issuers WITH (security_barrier) AS
SELECT
    name COLLATE pg_catalog."default" AS name,
    key_descriptions AS keys,
    issuer,
    audience,
    roles::regrole[] AS roles,
    anonymous_role::regrole AS anonymous_role,
    created_by::regrole AS created_by,
    created_at,
    trickle_store.is_issuer_in_force(name) AS is_in_force
FROM trickle_store.token_issuer
WHERE pg_catalog.pg_has_role(created_by, 'USAGE') OR trickle_store.admin_role() = 'trickle_admin';
GRANT SELECT ON trickle.token_issuers TO public;
COMMENT ON VIEW trickle.token_issuers IS 'whose JWTs are accepted, and as which roles';

CREATE FUNCTION trickle.drop_slot(confirm text) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_slot';
COMMENT ON FUNCTION trickle.drop_slot IS 'give up the replication slot, and capture by triggers instead';
