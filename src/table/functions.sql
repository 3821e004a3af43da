
-- Managing stream tables.

CREATE FUNCTION trickle.create_stream_table(
    name text,
    query text,
    schedule text DEFAULT '1s',
    refresh_mode text DEFAULT 'AUTO',
    initialize boolean DEFAULT true,
    orchestration_mode text DEFAULT 'MANAGED',
    key text[] DEFAULT NULL,
    if_not_exists boolean DEFAULT false,
    notify_channel text DEFAULT NULL,
    or_replace boolean DEFAULT false,
    reads text DEFAULT 'STORED',
    frozen text DEFAULT NULL,
    partition_by text DEFAULT NULL
) RETURNS regclass
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_create_stream_table';
COMMENT ON FUNCTION trickle.create_stream_table IS 'create a table that follows a query';

CREATE FUNCTION trickle.compare_stream_table(
    stream_table regclass,
    query text,
    schedule text DEFAULT '1s',
    refresh_mode text DEFAULT 'AUTO',
    orchestration_mode text DEFAULT 'MANAGED',
    key text[] DEFAULT NULL,
    notify_channel text DEFAULT NULL,
    reads text DEFAULT 'STORED',
    frozen text DEFAULT NULL,
    partition_by text DEFAULT NULL
) RETURNS text[]
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_compare_stream_table';
COMMENT ON FUNCTION trickle.compare_stream_table IS 'the arguments in which or_replace would change a stream table';

CREATE FUNCTION trickle.convert_materialized_view(materialized_view regclass, schedule text DEFAULT '1s')
RETURNS regclass
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_convert_materialized_view';
COMMENT ON FUNCTION trickle.convert_materialized_view IS 'turn a materialized view into a stream table, in place';

CREATE FUNCTION trickle.alter_stream_table(
    stream_table regclass,
    query text DEFAULT NULL,
    schedule text DEFAULT NULL,
    refresh_mode text DEFAULT NULL,
    status text DEFAULT NULL,
    key text[] DEFAULT NULL,
    notify_channel text DEFAULT NULL,
    reads text DEFAULT NULL,
    frozen text DEFAULT NULL,
    confirm text DEFAULT NULL
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_alter_stream_table';
COMMENT ON FUNCTION trickle.alter_stream_table IS 'change the options of a stream table that are not given as NULL';

CREATE FUNCTION trickle.rewrite_history(
    stream_table regclass,
    condition text,
    rows text DEFAULT NULL,
    confirm text DEFAULT NULL,
    OUT rows_inserted bigint,
    OUT rows_deleted bigint
)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_rewrite_history';
COMMENT ON FUNCTION trickle.rewrite_history IS 'replace frozen rows with those of the query, or of another SELECT';

CREATE FUNCTION trickle.refresh_stream_table(
    stream_table regclass,
    force_full boolean DEFAULT false,
    upstream boolean DEFAULT true,
    OUT refresh_id bigint,
    OUT action text,
    OUT reason text,
    OUT rows_inserted bigint,
    OUT rows_deleted bigint,
    OUT duration interval
)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_refresh_stream_table';
COMMENT ON FUNCTION trickle.refresh_stream_table IS 'bring a stream table up to date in this transaction';

CREATE FUNCTION trickle.drop_stream_table(
    stream_table regclass,
    cascade boolean DEFAULT false,
    if_exists boolean DEFAULT false
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_stream_table';
COMMENT ON FUNCTION trickle.drop_stream_table(regclass, boolean, boolean) IS 'drop a stream table';

-- The name of a table that does not exist is no regclass, so if_exists needs this form.
CREATE FUNCTION trickle.drop_stream_table(
    stream_table text,
    cascade boolean DEFAULT false,
    if_exists boolean DEFAULT false
) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_stream_table_by_name';
COMMENT ON FUNCTION trickle.drop_stream_table(text, boolean, boolean) IS 'drop a stream table by name';

CREATE FUNCTION trickle.repair_stream_table(stream_table regclass) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_repair_stream_table';
COMMENT ON FUNCTION trickle.repair_stream_table IS 'mend the capture of a stream table''s sources, and refill it';

CREATE FUNCTION trickle.verify_stream_table(stream_table regclass, OUT missing_rows bigint, OUT extra_rows bigint)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_verify_stream_table';
COMMENT ON FUNCTION trickle.verify_stream_table IS 'refresh a stream table, and compare it with its query';

CREATE FUNCTION trickle.set_capture(source regclass, method text) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_set_capture';
COMMENT ON FUNCTION trickle.set_capture IS 'capture the changes of a table by TRIGGER or from the WAL';

CREATE FUNCTION trickle.fresh_reads() RETURNS boolean
LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_fresh_reads';
COMMENT ON FUNCTION trickle.fresh_reads IS 'loads the library for whoever plans a query of a FRESH table';

CREATE FUNCTION trickle.explain(query text) RETURNS SETOF text
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_explain';
COMMENT ON FUNCTION trickle.explain IS 'show how a query would be maintained';

CREATE FUNCTION trickle.explain_stream_table(stream_table regclass) RETURNS SETOF text
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_explain_stream_table';
COMMENT ON FUNCTION trickle.explain_stream_table IS 'show how a stream table is maintained';
