
-- The tables that the library declares. It raises if one has other columns than those.
CREATE FUNCTION trickle_store.declared_tables() RETURNS oid[]
LANGUAGE c STABLE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_declared_tables';
