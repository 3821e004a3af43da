\echo Use "CREATE EXTENSION trickle_redis" to load this file. \quit

CREATE FUNCTION trickle_store.validate_redis(options text[], catalog oid) RETURNS boolean
LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
RETURN trickle.validate_destination('trickle_redis', options, catalog);

CREATE FOREIGN DATA WRAPPER trickle_redis VALIDATOR trickle_store.validate_redis
OPTIONS (trickle_destination 'MODULE_PATHNAME');
