
-- Property graphs.

CREATE FUNCTION trickle.create_property_graph(
    definition text, if_not_exists boolean DEFAULT false, or_replace boolean DEFAULT false
) RETURNS regclass
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_create_property_graph';
COMMENT ON FUNCTION trickle.create_property_graph IS 'run a CREATE PROPERTY GRAPH statement';

CREATE FUNCTION trickle.drop_property_graph(name text, if_exists boolean DEFAULT false) RETURNS void
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_drop_property_graph';
COMMENT ON FUNCTION trickle.drop_property_graph IS 'drop a property graph, and none of its tables';

CREATE FUNCTION trickle.graph_sql(query text) RETURNS text
LANGUAGE c STABLE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_graph_sql';
COMMENT ON FUNCTION trickle.graph_sql IS 'the query with plain SQL in the place of its GRAPH_TABLE calls';

CREATE FUNCTION trickle_store.describe_graph(
    graph oid, OUT vertex_tables text[], OUT edge_tables text[], OUT definition text
)
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_describe_graph';

CREATE VIEW trickle.property_graphs WITH (security_barrier) AS
SELECT
    c.oid::regclass AS graph,
    c.relowner::regrole AS owner,
    g.vertex_tables,
    g.edge_tables,
    g.definition
FROM pg_catalog.pg_class AS c
INNER JOIN pg_catalog.pg_attribute AS a ON c.oid = a.attrelid
CROSS JOIN LATERAL trickle_store.describe_graph(a.attrelid) AS g
WHERE a.attname = 'trickle_property_graph' AND g.definition IS NOT NULL
    AND pg_catalog.has_table_privilege(c.oid, 'SELECT');
GRANT SELECT ON trickle.property_graphs TO public;
COMMENT ON VIEW trickle.property_graphs IS 'each property graph, and a statement that would create it';
