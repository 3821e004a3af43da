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
    ('convert_materialized_view', $$materialized_view regclass, schedule text DEFAULT '1s'$$, 'regclass'),
    ('repair_stream_table', 'stream_table regclass', 'void'),
    ('verify_stream_table', 'stream_table regclass, OUT missing_rows bigint, OUT extra_rows bigint', 'record'),
    ('wait_until_fresh', $$stream_table regclass, timeout interval DEFAULT '00:00:10'$$, 'boolean'),
    ('explain', 'query text', 'SETOF text'),
    ('explain_stream_table', 'stream_table regclass', 'SETOF text'),
    ('set_capture', 'source regclass, method text', 'void'),
    ('adopt_instance', 'confirm text', 'void'),
    ('set_orchestration_mode', 'stream_table regclass, mode text', 'void'),
    ('create_stream',
        $$name text, tables regclass[] DEFAULT NULL::regclass[], options jsonb DEFAULT '{}'::jsonb, if_not_exists$$,
        'void'),
    ('alter_stream', 'name text, tables regclass[] DEFAULT NULL::regclass[], options jsonb DEFAULT NULL', 'void'),
    ('drop_stream', 'name text, if_exists boolean', 'void'),
    ('create_group', $$stream text, group_name text, start text DEFAULT 'SNAPSHOT', options jsonb DEFAULT '{}'$$, 'void'),
    ('alter_group', 'stream text, group_name text, status text DEFAULT NULL, options jsonb DEFAULT NULL', 'void'),
    ('reset_group', 'stream text, group_name text, start text, confirm text', 'void'),
    ('drop_group', 'stream text, group_name text, if_exists boolean', 'void'),
    ('acquire_lease', $$stream text, group_name text, holder text, ttl interval DEFAULT '00:00:30'$$, 'bigint'),
    ('release_lease', 'stream text, group_name text, fencing_token bigint', 'void'),
    ('read_stream',
        'stream text, group_name text, fencing_token bigint, max_rows integer DEFAULT 1000, '
        'after_position bigint DEFAULT NULL::bigint, after_ordinal bigint DEFAULT NULL',
        'TABLE(epoch bigint, stream_position bigint, ordinal bigint, is_last boolean, change_id text, xid xid8, '
        'commit_lsn pg_lsn, committed_at timestamp with time zone, relation text, op text, key jsonb, old jsonb, '
        'new jsonb, column_states jsonb, changed_columns text[])'),
    ('ack_stream', 'stream text, group_name text, fencing_token bigint, through_position bigint', 'void'),
    ('wait_for_stream', $$stream text, group_name text, timeout interval DEFAULT '00:00:10'$$, 'boolean'),
    ('create_transformation', $$name text, stream text, handler regprocedure, options jsonb DEFAULT '{}'$$, 'void'),
    ('drop_transformation', 'name text, if_exists boolean', 'void'),
    ('create_sync', $$name text, stream text, server name, options jsonb DEFAULT '{}'::jsonb, if_not_exists$$, 'void'),
    ('alter_sync', 'name text, options jsonb DEFAULT NULL::jsonb, status text DEFAULT NULL', 'void'),
    ('rebuild_sync', 'name text, options jsonb DEFAULT NULL', 'void'),
    ('reconcile_sync', 'name text, repair boolean DEFAULT false', 'TABLE(relation text, key jsonb, problem text)'),
    ('drop_sync', 'name text, if_exists boolean', 'void'),
    ('resolve_poison', 'name text, change_id text, action text', 'void'),
    ('create_live_query',
        $$name text, query text, key text[] DEFAULT NULL[], options jsonb DEFAULT '{}'::jsonb, if_not_exists$$, 'void'),
    ('drop_live_query', 'name text, if_exists boolean', 'void'),
    ('live_subscribe', $$name text, parameters jsonb DEFAULT '[]'$$, 'text'),
    ('live_events',
        $$resume_token text, wait interval DEFAULT '00:00:00'::interval, OUT sequence bigint, OUT event text, $$
        || 'OUT key jsonb, OUT row_index integer, OUT data jsonb, OUT is_last boolean, OUT resume_token text, '
        || 'OUT snapshot pg_snapshot',
        'SETOF record'),
    ('live_unsubscribe', 'resume_token text', 'void'),
    ('create_property_graph', 'definition text, if_not_exists boolean', 'regclass'),
    ('drop_property_graph', 'name text, if_exists boolean', 'void'),
    ('graph_sql', 'query text', 'text'),
    ('health', '', 'TABLE(severity text, component text, object text, problem text, next_step text)'),
    ('create_access_token', $$role regrole, ttl interval DEFAULT '01:00:00'::interval, scope jsonb DEFAULT '{}'$$, 'text'),
    ('revoke_access_token', 'token text', 'void')
) AS expected (name, arguments, result);

-- Arguments, then result columns.
SELECT is(
    (
        SELECT array_to_string((coalesce(proargnames, '{}') || ARRAY(
            SELECT attname::text FROM pg_attribute JOIN pg_type t ON typrelid = attrelid
            WHERE t.oid = prorettype ORDER BY attnum
        ))[:cardinality(string_to_array(names, ' '))], ' ')
        FROM pg_proc WHERE oid = ('trickle.' || name)::regproc
    ),
    names,
    name
)
FROM (VALUES
    ('integration_capabilities', 'capability major_version minor_version enabled details'),
    ('stream_table_contract', 'stream_table contract_version contract_generation contract_digest contract'),
    ('graph_contract', 'roots contract_version graph_digest contract'),
    ('refresh_graph_strict',
        'roots expected_graph_digest full_policy contract_version graph_refresh_id graph_digest source_boundary '
        'source_boundary_digest node_results'),
    ('register_output_delta_consumer',
        'stream_table consumer_name expected_contract_digest start_position consumer_id stream_table consumer_name '
        'delta_relation acknowledged_batch_token output_contract_digest row_identity_version state state_reason'),
    ('output_delta_batches',
        'consumer_id through_token batch_token producing_refresh_id graph_refresh_id mode row_count rows_inserted '
        'rows_deleted output_contract_digest row_identity_version source_boundary_digest created_at'),
    ('ack_output_delta', 'consumer_id through_token disposition'),
    ('begin_output_delta_resnapshot', 'consumer_id stream_table batch_token resnapshot_token'),
    ('ack_output_delta_resnapshot', 'consumer_id resnapshot_token'),
    ('set_output_delta_consumer_state', 'consumer_id state'),
    ('set_output_delta_limits', 'stream_table advisory_bytes hard_bytes'),
    ('drop_output_delta_consumer', 'consumer_id'),
    ('output_delta_consumer_status',
        'consumer_id stream_table consumer_name delta_relation acknowledged_batch_token output_contract_digest '
        'row_identity_version state state_reason discarded_through_token lag_batches lag_rows lag_bytes lag_age')
) AS expected (name, names);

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
