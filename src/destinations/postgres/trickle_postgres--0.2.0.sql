\echo Use "CREATE EXTENSION trickle_postgres" to load this file. \quit

CREATE FUNCTION trickle_store.validate_postgres(options text[], catalog oid) RETURNS boolean
LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
RETURN trickle.validate_destination('trickle_postgres', options, catalog);

CREATE FOREIGN DATA WRAPPER trickle_postgres VALIDATOR trickle_store.validate_postgres
OPTIONS (trickle_destination 'MODULE_PATHNAME');
