\echo Use "CREATE EXTENSION trickle_webhook" to load this file. \quit

CREATE FUNCTION trickle_store.validate_webhook(options text[], catalog oid) RETURNS boolean
LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
RETURN trickle.validate_destination('trickle_webhook', options, catalog);

CREATE FOREIGN DATA WRAPPER trickle_webhook VALIDATOR trickle_store.validate_webhook
OPTIONS (trickle_destination 'MODULE_PATHNAME');
