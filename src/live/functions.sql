
-- Registering live queries, and subscribing to them.

CREATE FUNCTION trickle.create_live_query(
    name text, query text, key text[] DEFAULT NULL, options jsonb DEFAULT '{}', if_not_exists boolean DEFAULT false,
    or_replace boolean DEFAULT false
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_create_live_query';
COMMENT ON FUNCTION trickle.create_live_query IS 'register a query that roles can subscribe to';

CREATE FUNCTION trickle.drop_live_query(name text, if_exists boolean DEFAULT false) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_live_query';
COMMENT ON FUNCTION trickle.drop_live_query IS 'drop a live query and its subscriptions';

CREATE FUNCTION trickle.live_subscribe(name text, parameters jsonb DEFAULT '[]') RETURNS text
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_live_subscribe';
COMMENT ON FUNCTION trickle.live_subscribe IS 'subscribe to a live query, and get the first resume token';

CREATE FUNCTION trickle.live_events(
    resume_token text,
    wait interval DEFAULT '0',
    OUT sequence bigint,
    OUT event text,
    OUT key jsonb,
    OUT row_index int,
    OUT data jsonb,
    OUT is_last boolean,
    OUT resume_token text,
    OUT snapshot pg_snapshot,
    with_progress boolean DEFAULT false
) RETURNS SETOF record
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_live_events';
COMMENT ON FUNCTION trickle.live_events IS 'the events of a subscription that follow a resume token';

CREATE FUNCTION trickle.live_unsubscribe(resume_token text) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_live_unsubscribe';
COMMENT ON FUNCTION trickle.live_unsubscribe IS 'end a subscription';

CREATE FUNCTION trickle.rotate_live_key(keep_previous boolean DEFAULT true) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_rotate_live_key';
COMMENT ON FUNCTION trickle.rotate_live_key IS 'sign resume tokens with a new key';
