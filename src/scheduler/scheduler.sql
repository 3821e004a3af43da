
-- Waiting for the scheduler.

CREATE FUNCTION trickle.wait_until_fresh(stream_table regclass, timeout interval DEFAULT '10s') RETURNS boolean
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_wait_until_fresh';
COMMENT ON FUNCTION trickle.wait_until_fresh IS 'wait until a stream table shows all earlier commits';
