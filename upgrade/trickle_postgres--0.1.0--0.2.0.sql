\echo Use "ALTER EXTENSION trickle_postgres UPDATE" to load this file. \quit

-- Only the module has changed.
