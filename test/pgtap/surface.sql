-- The names, arguments and columns that programs are written against. More may follow those listed.
BEGIN;
SELECT no_plan();

SELECT ok(
    EXISTS (
        SELECT FROM pg_proc
        WHERE pronamespace = 'trickle'::regnamespace AND proname = name
            AND starts_with(replace(pg_get_function_arguments(oid), '::text', ''), arguments)
            AND pg_get_function_result(oid) = result
    ),
    name
)
FROM (VALUES
    ('create_stream_table',
        $$name text, query text, schedule text DEFAULT '1s', refresh_mode text DEFAULT 'AUTO', $$
        || $$initialize boolean DEFAULT true, orchestration_mode text DEFAULT 'MANAGED', key text[] DEFAULT NULL$$,
        'regclass'),
    ('alter_stream_table',
        'stream_table regclass, query text DEFAULT NULL, schedule text DEFAULT NULL, '
        'refresh_mode text DEFAULT NULL, status text DEFAULT NULL',
        'void'),
    ('refresh_stream_table',
        'stream_table regclass, force_full boolean DEFAULT false, upstream boolean DEFAULT true, '
        'OUT refresh_id bigint, OUT action text, OUT reason text, OUT rows_inserted bigint, '
        'OUT rows_deleted bigint, OUT duration interval',
        'record'),
    ('drop_stream_table', 'stream_table regclass, cascade boolean DEFAULT false, if_exists boolean', 'void'),
    ('repair_stream_table', 'stream_table regclass', 'void'),
    ('verify_stream_table', 'stream_table regclass, OUT missing_rows bigint, OUT extra_rows bigint', 'record'),
    ('wait_until_fresh', $$stream_table regclass, timeout interval DEFAULT '00:00:10'$$, 'boolean'),
    ('explain', 'query text', 'SETOF text'),
    ('explain_stream_table', 'stream_table regclass', 'SETOF text')
) AS expected (name, arguments, result);

SELECT has_column('trickle', view, name, view || '.' || name)
FROM (VALUES
    ('stream_tables', '{stream_table, status, refresh_mode, schedule, lag, data_timestamp}'::name[]),
    ('stream_tables', '{last_refresh_at, last_action, last_error}'),
    ('sources', '{source, capture, retained_bytes}')
) AS expected (view, names), unnest(names) AS name;

SELECT is_empty(
    $$SELECT oid::regprocedure FROM pg_proc
      WHERE pronamespace = 'trickle'::regnamespace AND obj_description(oid, 'pg_proc') IS NULL$$,
    'every public function has a comment'
);

SELECT * FROM finish();
ROLLBACK;
