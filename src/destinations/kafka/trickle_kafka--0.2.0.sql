\echo Use "CREATE EXTENSION trickle_kafka" to load this file. \quit

CREATE FUNCTION trickle_store.validate_kafka(options text[], catalog oid) RETURNS boolean
LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
RETURN trickle.validate_destination('trickle_kafka', options, catalog);

CREATE FOREIGN DATA WRAPPER trickle_kafka VALIDATOR trickle_store.validate_kafka
OPTIONS (trickle_destination 'MODULE_PATHNAME');
