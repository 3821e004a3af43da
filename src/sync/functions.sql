
-- Syncs and their destinations.

CREATE FUNCTION trickle.create_sync(
    name text,
    stream text,
    server name,
    options jsonb DEFAULT '{}',
    if_not_exists boolean DEFAULT false,
    or_replace boolean DEFAULT false
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_create_sync';
COMMENT ON FUNCTION trickle.create_sync IS 'keep a copy of a stream''s tables current in another store';

CREATE FUNCTION trickle.alter_sync(name text, options jsonb DEFAULT NULL, status text DEFAULT NULL) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_alter_sync';
COMMENT ON FUNCTION trickle.alter_sync IS 'pause or resume a sync, or change some of its options';

CREATE FUNCTION trickle.rebuild_sync(name text, options jsonb DEFAULT NULL) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_rebuild_sync';
COMMENT ON FUNCTION trickle.rebuild_sync IS 'build a sync''s copy anew, and swap it in once it is verified';

CREATE FUNCTION trickle.drop_sync(name text, if_exists boolean DEFAULT false, confirm text DEFAULT NULL) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_sync';
COMMENT ON FUNCTION trickle.drop_sync IS 'drop a sync, and leave its destination as it is';

CREATE FUNCTION trickle.reconcile_sync(name text, repair boolean DEFAULT false)
RETURNS TABLE (relation text, key jsonb, problem text)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_reconcile_sync';
COMMENT ON FUNCTION trickle.reconcile_sync IS 'list the keys that are missing, extra or different at the destination';

CREATE FUNCTION trickle.resolve_poison(name text, change_id text, action text) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_resolve_poison';
COMMENT ON FUNCTION trickle.resolve_poison IS 'retry, quarantine, replay or drop a change that could not be applied';

CREATE FUNCTION trickle.validate_destination(wrapper name, options text[], catalog oid) RETURNS boolean
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_validate_destination';
COMMENT ON FUNCTION trickle.validate_destination IS 'the body of a destination''s validator';

CREATE FUNCTION trickle.check_destination(server name) RETURNS TABLE (test text, passed boolean, detail text)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_check_destination';
COMMENT ON FUNCTION trickle.check_destination IS 'run the conformance kit against a destination';
