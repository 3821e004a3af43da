\echo Use "CREATE EXTENSION trickle" to load this file. \quit

CREATE SCHEMA trickle;
GRANT USAGE ON SCHEMA trickle TO public;
COMMENT ON SCHEMA trickle IS 'stream tables and the change feed';

CREATE SCHEMA trickle_store;
COMMENT ON SCHEMA trickle_store IS 'private state of the trickle extension';
