
-- Watching live queries. A role sees those that it may subscribe to. It sees all subscriptions to its own, and of the
-- others those in its present security scope.

CREATE FUNCTION trickle_store.describe_live_query(
    function_id oid, OUT query text, OUT key text[], OUT options jsonb, OUT graph_elements text[]
)
LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_describe_live_query';

CREATE FUNCTION trickle_store.describe_requeries(
    counts bigint[], OUT key_requeries bigint, OUT full_requeries bigint, OUT full_requery_reasons jsonb
)
LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'trickle_describe_requeries';

CREATE VIEW trickle_store.visible_live_query AS
SELECT
    p.oid AS function_id,
    p.proname::text AS name,
    p.proowner AS owner,
    pg_catalog.pg_has_role(p.proowner, 'USAGE') AS is_own
FROM pg_catalog.pg_proc AS p
INNER JOIN pg_catalog.pg_namespace AS n ON p.pronamespace = n.oid
WHERE n.nspname = 'trickle_live'
    AND (pg_catalog.has_function_privilege(p.oid, 'EXECUTE') OR trickle_store.admin_role() IS NOT NULL);

CREATE VIEW trickle.live_queries WITH (security_barrier) AS
SELECT
    v.name COLLATE pg_catalog."default" AS name,
    v.function_id::regprocedure AS function_name,
    d.query,
    d.key,
    d.options,
    d.graph_elements,
    ARRAY(
        SELECT s.source::regclass FROM trickle_store.subscription AS s WHERE s.consumer = q.consumer ORDER BY s.source
    ) AS tables,
    q.polled_for,
    (SELECT pg_catalog.count(*) FROM trickle_store.live_subscription AS s WHERE s.live_query = v.name) AS subscriptions,
    (SELECT pg_catalog.count(*) FROM trickle_store.live_result AS r WHERE r.live_query = v.name) AS results,
    c.key_requeries,
    c.full_requeries,
    c.full_requery_reasons,
    CASE WHEN v.is_own THEN q.error END AS last_error,
    v.owner::regrole AS owner
FROM trickle_store.visible_live_query AS v
LEFT JOIN trickle_store.live_query AS q ON v.name = q.name
CROSS JOIN LATERAL trickle_store.describe_live_query(v.function_id) AS d
CROSS JOIN LATERAL trickle_store.describe_requeries(coalesce(q.requeries, '{}')) AS c;
COMMENT ON VIEW trickle.live_queries IS 'each live query, what it depends on, and how often it has been requeried';

CREATE VIEW trickle.live_subscriptions WITH (security_barrier) AS
SELECT
    s.id AS subscription_id,
    s.live_query COLLATE pg_catalog."default" AS live_query,
    s.role_id::regrole AS subscriber,
    r.settings,
    r.parameters,
    r.id AS result_id,
    CASE WHEN r.error IS NULL THEN 'ACTIVE' ELSE 'ERROR' END AS status,
    r.error AS last_error,
    r.row_count,
    r.bytes,
    r.replay_events,
    r.replay_bytes,
    c.key_requeries,
    c.full_requeries,
    c.full_requery_reasons,
    s.created_at,
    s.expires_at
FROM trickle_store.live_subscription AS s
INNER JOIN trickle_store.visible_live_query AS v ON s.live_query = v.name
LEFT JOIN LATERAL (
    SELECT e.* FROM trickle_store.live_result AS e WHERE e.identity_digest = s.identity_digest ORDER BY e.id LIMIT 1
) AS r ON true
CROSS JOIN LATERAL trickle_store.describe_requeries(coalesce(r.requeries, '{}')) AS c
WHERE v.is_own OR (
    pg_catalog.pg_get_userbyid(s.role_id) = current_user AND NOT EXISTS (
        SELECT 1 FROM pg_catalog.unnest(r.settings) AS t (setting)
        CROSS JOIN LATERAL pg_catalog.split_part(t.setting, '=', 1) AS n (name)
        WHERE t.setting <> n.name || '=' || coalesce(pg_catalog.current_setting(n.name, true), '')
    )
);
COMMENT ON VIEW trickle.live_subscriptions IS 'each subscription to a live query, and the result that it shares';

GRANT SELECT ON trickle.live_queries, trickle.live_subscriptions TO public;
