\echo Use "CREATE EXTENSION trickle_opensearch" to load this file. \quit

CREATE FUNCTION trickle_store.validate_opensearch(options text[], catalog oid) RETURNS boolean
LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
RETURN trickle.validate_destination('trickle_opensearch', options, catalog);

CREATE FOREIGN DATA WRAPPER trickle_opensearch VALIDATOR trickle_store.validate_opensearch
OPTIONS (trickle_destination 'MODULE_PATHNAME');
