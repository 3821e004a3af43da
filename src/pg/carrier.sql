
-- The constant by which a rule or a view carries a definition through a dump; see carrier.hpp.

CREATE TYPE trickle.definition;

CREATE FUNCTION trickle_store.definition_in(cstring) RETURNS trickle.definition
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_definition_in';

CREATE FUNCTION trickle_store.definition_out(trickle.definition) RETURNS cstring
LANGUAGE c STABLE STRICT PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'trickle_definition_out';

CREATE TYPE trickle.definition (
    INPUT = trickle_store.definition_in, OUTPUT = trickle_store.definition_out, LIKE = pg_catalog.text
);
COMMENT ON TYPE trickle.definition IS 'carries part of a definition through a dump';
