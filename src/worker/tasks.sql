
CREATE FUNCTION trickle_store.tasks()
RETURNS TABLE (task text, stream_table regclass, state text, pid integer, waiting_since timestamptz, is_slow boolean)
LANGUAGE c VOLATILE PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'trickle_tasks';

CREATE VIEW trickle.tasks AS SELECT t.* FROM trickle_store.tasks() AS t;
COMMENT ON VIEW trickle.tasks IS 'the background work of this database, and the worker that has each task';
GRANT SELECT ON trickle.tasks TO public;
