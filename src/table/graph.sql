
-- Contracts, and refreshing a graph of stream tables inside the caller's transaction.

-- The contract that was last seen, for tables whose contract anyone has asked for.
CREATE TABLE trickle_store.contract (
    stream_table oid PRIMARY KEY,
    digest bytea NOT NULL,
    generation bigint NOT NULL
);

CREATE FUNCTION trickle.integration_capabilities()
RETURNS TABLE (capability text, major_version smallint, minor_version smallint, enabled boolean, details jsonb)
LANGUAGE sql IMMUTABLE PARALLEL SAFE
BEGIN ATOMIC
    VALUES
    ('external_graph_refresh', 1, 0, true, '{"contract_version": 1}'::jsonb),
    ('output_delta_consumer', 1, 0, true, '{"row_identity_version": 1, "requires": "external_graph_refresh"}'),
    ('live_query', 1, 0, true, '{}'),
    ('sql_pgq', 1, 0, true, '{"native": false, "compiled_by": "trickle", "max_quantifier": 16, "max_joins": 256}');
END;
COMMENT ON FUNCTION trickle.integration_capabilities IS 'the interfaces that other programs can build on';

CREATE FUNCTION trickle.set_orchestration_mode(stream_table regclass, mode text) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_set_orchestration_mode';
COMMENT ON FUNCTION trickle.set_orchestration_mode IS 'say who refreshes a stream table: MANAGED or EXTERNAL';

CREATE FUNCTION trickle.stream_table_contract(
    stream_table regclass,
    OUT contract_version smallint,
    OUT contract_generation bigint,
    OUT contract_digest bytea,
    OUT contract jsonb
)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_stream_table_contract';
COMMENT ON FUNCTION trickle.stream_table_contract IS 'all that decides the rows of a stream table, and its digest';

CREATE FUNCTION trickle.graph_contract(
    roots regclass[],
    OUT contract_version smallint,
    OUT graph_digest bytea,
    OUT contract jsonb
)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_graph_contract';
COMMENT ON FUNCTION trickle.graph_contract IS 'the contracts of some stream tables and of all that they are built on';

CREATE FUNCTION trickle.refresh_graph_strict(
    roots regclass[],
    expected_graph_digest bytea,
    full_policy text DEFAULT 'ALLOW',
    OUT contract_version smallint,
    OUT graph_refresh_id bigint,
    OUT graph_digest bytea,
    OUT source_boundary jsonb,
    OUT source_boundary_digest bytea,
    OUT node_results jsonb
)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_refresh_graph_strict';
COMMENT ON FUNCTION trickle.refresh_graph_strict IS 'refresh a graph of EXTERNAL stream tables at one snapshot';
