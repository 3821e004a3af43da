\echo Use "ALTER EXTENSION trickle_redis UPDATE" to load this file. \quit

-- Only the module has changed.
