\echo Use "CREATE EXTENSION trickle_nats" to load this file. \quit

CREATE FUNCTION trickle_store.validate_nats(options text[], catalog oid) RETURNS boolean
LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
RETURN trickle.validate_destination('trickle_nats', options, catalog);

CREATE FOREIGN DATA WRAPPER trickle_nats VALIDATOR trickle_store.validate_nats
OPTIONS (trickle_destination 'MODULE_PATHNAME');
