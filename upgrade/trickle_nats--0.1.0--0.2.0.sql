\echo Use "ALTER EXTENSION trickle_nats UPDATE" to load this file. \quit

-- Only the module has changed.
