
-- What is stored for live queries. They are known by name, since pg_upgrade gives a function another OID.

CREATE SCHEMA trickle_live;
GRANT USAGE ON SCHEMA trickle_live TO public;
COMMENT ON SCHEMA trickle_live IS 'a function for each live query: EXECUTE on it is the right to subscribe';

-- One that came from a dump has no row until it has had a subscriber.
CREATE TABLE trickle_store.live_query (
    name text COLLATE "C" PRIMARY KEY,
    -- Its id as a consumer of the feed.
    consumer oid NOT NULL,
    -- Those that its functions have been seen to read.
    found_tables oid[] NOT NULL,
    -- While one of these has changes that the worker has not got to, no event is delivered.
    guards oid[] NOT NULL,
    -- Counts, by the enum Requery.
    requeries bigint[] NOT NULL,
    -- Why its result can change with no captured write.
    polled_for text,
    error text,
    -- Its requeries are made by a task of its own, so that they delay no others.
    is_slow boolean NOT NULL DEFAULT false,
    -- What it reads, and a digest of their files and children as all its results show them; zero while some may not.
    relations oid[] NOT NULL DEFAULT '{}',
    layout bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 25);

-- What the subscriptions with one identity share. Once it is committed, only the worker changes it.
CREATE TABLE trickle_store.live_result (
    id bigint PRIMARY KEY,
    live_query text COLLATE "C" NOT NULL,
    identity_digest bytea NOT NULL,
    role_id oid NOT NULL,
    settings text[] NOT NULL,
    parameters text[] NOT NULL,
    policy_version bigint NOT NULL,
    created_by bigint NOT NULL,
    -- Versions, which name a state of the rows: the present one, and the first that can be replayed from. They follow
    -- the clock, so a crash or a failover that loses a diff does not give its version to another.
    head bigint NOT NULL,
    oldest bigint NOT NULL,
    replay_events bigint NOT NULL,
    replay_bytes bigint NOT NULL,
    row_count bigint NOT NULL,
    bytes bigint NOT NULL,
    requeries bigint[] NOT NULL,
    -- Of the query's found tables, as of the last requery.
    access_digest bigint NOT NULL,
    -- How often a diff has gone for lack of room.
    overflow_count bigint NOT NULL,
    error_code text,
    error text,
    -- The snapshot of the last requery that succeeded.
    frontier bytea
) WITH (fillfactor = 70);
CREATE INDEX live_result_by_identity ON trickle_store.live_result (identity_digest, id);
CREATE INDEX live_result_by_query ON trickle_store.live_result (live_query);

-- Apart, so that counting a requery does not write them again.
CREATE TABLE trickle_store.live_rows (
    result_id bigint PRIMARY KEY,
    packed bytea NOT NULL
) WITH (fillfactor = 70);

CREATE TABLE trickle_store.live_diff (
    result_id bigint NOT NULL,
    from_version bigint NOT NULL,
    to_version bigint NOT NULL,
    packed bytea NOT NULL,
    frontier bytea,
    PRIMARY KEY (result_id, from_version)
);

CREATE TABLE trickle_store.live_subscription (
    id bigint PRIMARY KEY,
    live_query text COLLATE "C" NOT NULL,
    identity_digest bytea NOT NULL,
    role_id oid NOT NULL,
    created_at timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    -- A hash of what tells the role's users apart. Zero if nothing does.
    user_digest bigint NOT NULL DEFAULT 0
);
CREATE INDEX live_subscription_by_identity ON trickle_store.live_subscription (identity_digest);
CREATE INDEX live_subscription_by_role ON trickle_store.live_subscription (role_id, user_digest);
CREATE INDEX live_subscription_by_expiry ON trickle_store.live_subscription (expires_at);

-- Asks the worker to look at an identity, which has got a result or lost a subscription.
CREATE TABLE trickle_store.live_notice (
    live_query text COLLATE "C" NOT NULL,
    id bigint NOT NULL,
    identity_digest bytea NOT NULL,
    PRIMARY KEY (live_query, id)
);

-- The keys that sign resume tokens. A dump has no row of this table, so a restore draws a new one.
CREATE TABLE trickle_store.live_key (
    secret text COLLATE "C" PRIMARY KEY,
    previous text
);
-- For a publication of all tables, since SQL updates it.
ALTER TABLE trickle_store.live_key REPLICA IDENTITY FULL;
INSERT INTO trickle_store.live_key VALUES (pg_catalog.gen_random_uuid()::text || pg_catalog.gen_random_uuid(), NULL);
