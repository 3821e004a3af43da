
-- Which database this is, as opposed to its copies. A dump has no row of this table, so a restore draws a new seed.

CREATE TABLE trickle_store.instance (
    seed uuid PRIMARY KEY,
    adopted_at timestamptz
);
-- For a publication of all tables, since SQL updates it.
ALTER TABLE trickle_store.instance REPLICA IDENTITY FULL;
INSERT INTO trickle_store.instance VALUES (pg_catalog.gen_random_uuid(), NULL);

CREATE FUNCTION trickle_store.instance_id() RETURNS uuid
LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_instance_id';

CREATE VIEW trickle.instance AS
SELECT
    trickle_store.instance_id() AS instance_id,
    i.adopted_at
FROM trickle_store.instance AS i;
GRANT SELECT ON trickle.instance TO public;
COMMENT ON VIEW trickle.instance IS 'the identity that tells this database from its copies';

CREATE FUNCTION trickle.adopt_instance(confirm text) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_adopt_instance';
COMMENT ON FUNCTION trickle.adopt_instance IS 'declare this database a physical clone, with an identity of its own';
