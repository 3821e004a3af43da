
-- What the engine's queries and indexes call.

CREATE FUNCTION trickle.row_hash(VARIADIC "any") RETURNS bigint
LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_row_hash';
COMMENT ON FUNCTION trickle.row_hash("any") IS 'hash of binary images, indexed where a stream table has no primary key';

-- n hops are n days less as many times 24 hours, so all values are equal. Of the rows that differ only in such a
-- column, a recursive UNION keeps the first that it finds, which has the fewest hops. So does a stream table's.
CREATE DOMAIN trickle.hops AS interval;
COMMENT ON DOMAIN trickle.hops IS 'the length of a walk, in the SQL that ANY SHORTEST becomes';

CREATE FUNCTION trickle_store.accumulate_step(internal, integer, bigint, anyelement) RETURNS internal
LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_accumulate_step';

CREATE FUNCTION trickle_store.accumulate_combine(internal, internal) RETURNS internal
LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_accumulate_combine';

CREATE FUNCTION trickle_store.accumulate_send(internal) RETURNS bytea
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_accumulate_send';

CREATE FUNCTION trickle_store.accumulate_receive(bytea, internal) RETURNS internal
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_accumulate_receive';

CREATE FUNCTION trickle_store.accumulate_final(internal) RETURNS bytea
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_accumulate_final';

-- The state of one accumulator of a fold over (kind, weight, value).
CREATE AGGREGATE trickle_store.accumulate(integer, bigint, anyelement) (
    SFUNC = trickle_store.accumulate_step,
    STYPE = internal,
    SSPACE = 128,
    FINALFUNC = trickle_store.accumulate_final,
    COMBINEFUNC = trickle_store.accumulate_combine,
    SERIALFUNC = trickle_store.accumulate_send,
    DESERIALFUNC = trickle_store.accumulate_receive,
    PARALLEL = SAFE
);

CREATE FUNCTION trickle_store.key_hash(VARIADIC "any") RETURNS bigint
LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_key_hash';

CREATE FUNCTION trickle_store.image("any") RETURNS bytea
LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_image';

CREATE FUNCTION trickle_store.is_short(VARIADIC "any") RETURNS boolean
LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_is_short';

CREATE FUNCTION trickle_store.tile(row_number bigint, row_count bigint, tiles bigint) RETURNS integer
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_tile';

CREATE FUNCTION trickle_store.names_no_moment(input text) RETURNS boolean
LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_names_no_moment';

CREATE FUNCTION trickle_store.seconds("any") RETURNS double precision
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_seconds';

CREATE FUNCTION trickle_store.calendar_seconds(span interval) RETURNS double precision
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_calendar_seconds';

CREATE FUNCTION trickle_store.changes_near(
    outcome boolean,
    due double precision,
    clock double precision,
    slack double precision
) RETURNS boolean
LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_changes_near';

CREATE FUNCTION trickle_store.is_single_row(row_count bigint) RETURNS boolean
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_is_single_row';

CREATE FUNCTION trickle_store.last_place(skipped bigint, taken bigint) RETURNS bigint
LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_last_place';

CREATE FUNCTION trickle_store.spread(
    value_count bigint,
    total numeric,
    total_of_squares numeric,
    is_of_sample boolean,
    is_deviation boolean
) RETURNS numeric
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_spread';
