\echo Use "ALTER EXTENSION trickle_opensearch UPDATE" to load this file. \quit

-- Only the module has changed.
