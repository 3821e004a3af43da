\echo Use "CREATE EXTENSION trickle_sqlite" to load this file. \quit

CREATE FUNCTION validate_sqlite(options text[], catalog oid) RETURNS boolean
LANGUAGE sql RETURN trickle.validate_destination('trickle_sqlite', options, catalog);

CREATE FOREIGN DATA WRAPPER trickle_sqlite VALIDATOR validate_sqlite
OPTIONS (trickle_destination 'MODULE_PATHNAME');
