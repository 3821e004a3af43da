
-- Which database this is, as opposed to its copies. A dump has no row of this table, so a restore draws a new seed.

CREATE TABLE trickle_store.instance (
    seed uuid NOT NULL,
    adopted_at timestamptz
);
ALTER TABLE trickle_store.instance REPLICA IDENTITY FULL;
INSERT INTO trickle_store.instance VALUES (pg_catalog.gen_random_uuid(), NULL);

-- A database that is made from a template has the template's seed, and an OID of its own.
CREATE VIEW trickle.instance AS
SELECT
    pg_catalog.left(
        pg_catalog.encode(pg_catalog.sha256(pg_catalog.uuid_send(i.seed) || pg_catalog.oidsend(d.oid)), 'hex'), 32
    )::uuid AS instance_id,
    i.adopted_at
FROM trickle_store.instance AS i
INNER JOIN pg_catalog.pg_database AS d ON d.datname = pg_catalog.current_database();
GRANT SELECT ON trickle.instance TO public;
COMMENT ON VIEW trickle.instance IS 'the identity that tells this database from its copies';

CREATE FUNCTION trickle.adopt_instance(confirm text) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_adopt_instance';
COMMENT ON FUNCTION trickle.adopt_instance IS 'declare this database a physical clone, with an identity of its own';
