
-- What is wrong, and what to do about it. Each function gives the findings about one kind of object; `id` is that of
-- the object's node in the dashboard. Something is late once it is `patience` behind where it should be.

CREATE TYPE trickle_store.finding AS (
    severity text, component text, id text, object text, problem text, next_step text
);

CREATE FUNCTION trickle_store.briefly(span interval) RETURNS text
LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
RETURN CASE
    WHEN span < '120s' THEN pg_catalog.round(extract(EPOCH FROM span), 1) || ' s'
    WHEN span < '120min' THEN pg_catalog.round(extract(EPOCH FROM span) / 60) || ' min'
    ELSE pg_catalog.round(extract(EPOCH FROM span) / 3600) || ' h'
END;

CREATE FUNCTION trickle_store.server_findings() RETURNS SETOF trickle_store.finding
LANGUAGE sql VOLATILE
BEGIN ATOMIC
    SELECT f.severity, f.component, NULL AS id, f.object, f.problem, f.next_step
    FROM trickle_store.observe_server() AS o
    LEFT JOIN pg_catalog.pg_replication_slots AS r ON o.slot_name = r.slot_name
    CROSS JOIN LATERAL (
        VALUES
        (
            o.scheduler_absence IS NOT NULL AND EXISTS (
                SELECT 1 FROM trickle_store.watched_table AS t
                WHERE t.schedule NOT IN ('manual', 'downstream') AND t.status <> 'SUSPENDED' AND NOT t.is_external
                    AND t.refresh_mode <> 'IMMEDIATE'
            ),
            'ERROR', 'scheduler', pg_catalog.current_database()::text,
            'no schedule takes effect, because ' || o.scheduler_absence, o.scheduler_hint
        ),
        (
            NOT o.has_relay AND EXISTS (SELECT 1 FROM trickle.streams AS s WHERE s.status <> 'RESTORED'),
            'ERROR', 'relay', pg_catalog.current_database(), 'the relay is not running, so streams stand still',
            'Check that trickle is preloaded, and that max_worker_processes has room.'
        ),
        (
            NOT o.has_live_worker AND EXISTS (SELECT 1 FROM trickle_store.watched_quota),
            'ERROR', 'live', pg_catalog.current_database(), 'the live worker is not running, so results stand still',
            'Check that trickle is preloaded, and that max_worker_processes has room.'
        ),
        (
            NOT o.is_slot_sound AND EXISTS (SELECT 1 FROM trickle_store.watched_source AS s WHERE s.method = 'WAL'),
            'ERROR', 'slot', o.slot_name, 'the replication slot is gone, or has lost changes',
            'Wait for the decoder to make a new one, then call trickle.repair_stream_table() on what has failed.'
        ),
        (
            o.is_slot_sound AND NOT r.active,
            'WARNING', 'slot', o.slot_name, 'no decoder is reading the replication slot',
            'Check that max_worker_processes has room, and look in the server log for the decoder''s errors.'
        ),
        (
            o.held_wal > o.wal_cap / 2,
            'WARNING', 'wal', o.slot_name,
            pg_catalog.format(
                'the slot holds back %s of WAL, and is given up past %s',
                pg_catalog.pg_size_pretty(o.held_wal), pg_catalog.pg_size_pretty(o.wal_cap)
            ),
            coalesce(
                (
                    SELECT 'End the oldest write transaction, which is that of process ' || a.pid || '.'
                    FROM pg_catalog.pg_stat_activity AS a
                    WHERE a.backend_xid IS NOT NULL
                    ORDER BY pg_catalog.age(a.backend_xid) DESC
                    LIMIT 1
                ),
                'If it goes on growing, call trickle.drop_slot() to capture by triggers instead.'
            )
        ),
        (
            o.http_problem IS NOT NULL AND trickle_store.admin_role() IS NOT NULL,
            'ERROR', 'http', 'port ' || pg_catalog.current_setting('trickle.http_port'),
            'the HTTP server is not listening: ' || o.http_problem,
            'Mend that, or the settings trickle.http_*. It tries again each second.'
        )
    ) AS f (is_so, severity, component, object, problem, next_step)
    WHERE f.is_so AND NOT pg_catalog.pg_is_in_recovery();
END;

CREATE FUNCTION trickle_store.source_findings() RETURNS SETOF trickle_store.finding
LANGUAGE sql VOLATILE
BEGIN ATOMIC
    SELECT
        f.severity,
        f.component,
        CASE WHEN s.method = 'REFRESH' THEN 'stream_table:' || s.source ELSE s.id END AS id,
        s.name,
        f.problem,
        f.next_step
    FROM trickle_store.watched_source AS s
    CROSS JOIN trickle_store.observe_server() AS o
    CROSS JOIN LATERAL (
        VALUES
        (
            NOT s.is_capturing,
            'ERROR', 'source', 'its capture was interrupted, as by DISABLE TRIGGER, so changes may be missing',
            'Refresh a stream table that reads it, which mends the capture and rebuilds the table.'
        ),
        (
            s.wants_wal AND s.method = 'TRIGGER',
            'WARNING', 'source', 'triggers capture it, although WAL capture was asked for',
            'End the oldest write transaction, which the slot is waiting for.'
        ),
        (
            NOT s.is_intact,
            'ERROR', 'buffer', 'its change buffer is missing or was emptied',
            'Call trickle.repair_stream_table() on a stream table that reads it.'
        ),
        (
            s.bytes > o.buffer_cap / 2,
            'WARNING', 'buffer',
            pg_catalog.format(
                'its change buffer takes %s, and consumers are cut off past %s',
                pg_catalog.pg_size_pretty(s.bytes), pg_catalog.pg_size_pretty(o.buffer_cap)
            ),
            'Find its slowest consumer in trickle.subscriptions, and have that catch up.'
        )
    ) AS f (is_so, severity, component, problem, next_step)
    WHERE f.is_so;
END;

CREATE FUNCTION trickle_store.table_findings(patience interval) RETURNS SETOF trickle_store.finding
LANGUAGE sql VOLATILE
BEGIN ATOMIC
    WITH RECURSIVE watched AS MATERIALIZED (SELECT * FROM trickle_store.watched_table),

    -- Each table that stands still for a reason of its own, with itself and all that are built on it.
    stoppage (culprit, name, status, stream_table) AS (
        SELECT t.stream_table, t.name, t.status, t.stream_table
        FROM watched AS t
        WHERE t.status <> 'ACTIVE' AND NOT (t.status = 'ERROR' AND t.is_held_up)
        UNION
        SELECT s.culprit, s.name, s.status, r.consumer
        FROM stoppage AS s
        INNER JOIN trickle_store.table_reader AS r ON s.stream_table = r.upstream
    ),

    upstream AS (
        SELECT DISTINCT ON (s.stream_table)
            s.stream_table,
            s.name,
            pg_catalog.format(
                'it is built on %s, which %s', s.name,
                CASE s.status
                    WHEN 'ERROR' THEN 'cannot be refreshed'
                    WHEN 'SUSPENDED' THEN 'is suspended'
                    ELSE 'has not been filled'
                END
            ) AS problem
        FROM stoppage AS s
        WHERE s.stream_table <> s.culprit
        ORDER BY s.stream_table, s.status, s.name
    )

    -- From 1 on, only the first that holds, since the later ones follow from it.
    SELECT DISTINCT ON (t.id, f.place = 0) f.severity, 'stream_table' AS component, t.id, t.name, f.problem, f.next_step
    FROM watched AS t
    LEFT JOIN upstream AS u ON t.stream_table = u.stream_table
    LEFT JOIN trickle.rollups AS r ON t.stream_table = r.stream_table
    CROSS JOIN LATERAL (
        VALUES
        (
            0, r.is_in_doubt,
            'WARNING',
            'its frozen rows are in doubt, since changes may have been lost: '
            || coalesce(r.doubtful_range, 'its owner can see which'),
            'Call trickle.rewrite_history() with that condition, or with the same rows to accept them.'
        ),
        (
            1, t.status = 'ERROR' AND t.is_held_up,
            'ERROR', coalesce(u.problem, t.error, t.obstacle),
            coalesce(
                'See to ' || u.name || ' first.',
                'Refresh the stream tables that it reads, or have their owners do so, and then this one.'
            )
        ),
        (
            2, t.status = 'ERROR' AND t.has_failed,
            'ERROR', 'its refresh fails: ' || t.error,
            CASE
                WHEN t.last_initiator = 'MANUAL' AND t.error ~ 'SQLSTATE TK00[12][)]$'
                    THEN pg_catalog.format('Call trickle.repair_stream_table(%L).', t.name)
                WHEN t.last_initiator = 'MANUAL'
                    THEN pg_catalog.format('Mend the cause, then call trickle.refresh_stream_table(%L).', t.name)
                ELSE 'Mend the cause, which the server log has in full. The scheduler keeps trying.'
            END
        ),
        (
            3, t.is_cut_off AND t.lag IS NOT NULL,
            'ERROR', 'it has fallen further behind than trickle.max_retention allows',
            pg_catalog.format('Call trickle.repair_stream_table(%L).', t.name)
        ),
        (
            4, t.status = 'ERROR',
            'ERROR', t.obstacle,
            pg_catalog.format('Mend that, or call trickle.repair_stream_table(%L).', t.name)
        ),
        (
            5, t.status = 'SUSPENDED',
            'WARNING',
            'it is suspended' || coalesce(', and ' || trickle_store.briefly(nullif(t.lag, '0')) || ' behind', ''),
            pg_catalog.format('Call trickle.alter_stream_table(%L, status => ''ACTIVE'').', t.name)
        ),
        (
            6, t.status = 'INITIALIZING',
            'WARNING', 'it has not been filled yet',
            CASE
                WHEN t.is_external THEN 'Have its coordinator refresh it.'
                ELSE pg_catalog.format('Wait for its schedule, or call trickle.refresh_stream_table(%L).', t.name)
            END
        ),
        (
            7, t.lag > t.target_lag + patience AND NOT t.is_external,
            'WARNING',
            pg_catalog.format(
                'it is %s behind, with a target of %s%s', trickle_store.briefly(t.lag), t.schedule, ': ' || u.problem
            ),
            coalesce(
                'See to ' || u.name || ' first.',
                'Look in trickle.progress for a refresh that is slow or blocked, of this table or one that it reads.'
            )
        ),
        (
            8, t.is_fresh AND t.target_lag IS DISTINCT FROM interval '0'
            AND (trickle_store.read_counts(t.stream_table)).backlogged_at > pg_catalog.now() - interval '5 min',
            'WARNING', 'fresh reads have had to run its query, because too many changes were pending',
            pg_catalog.format('Give it a faster schedule than %s, with trickle.alter_stream_table().', t.schedule)
        )
    ) AS f (place, is_so, severity, problem, next_step)
    WHERE f.is_so
    ORDER BY t.id, f.place = 0, f.place;
END;

CREATE FUNCTION trickle_store.output_findings() RETURNS SETOF trickle_store.finding
LANGUAGE sql VOLATILE
BEGIN ATOMIC
    SELECT f.severity, 'output_consumer' AS component, c.id, c.name, f.problem, f.next_step
    FROM trickle_store.watched_output_consumer AS c
    CROSS JOIN LATERAL (
        VALUES
        (
            c.state = 'INVALIDATED',
            'ERROR', 'it is invalidated: ' || c.reason, 'Have its program take a resnapshot, or register it again.'
        ),
        (
            c.state = 'RESNAPSHOT_REQUIRED',
            'WARNING', 'it needs a resnapshot', 'Have its program call trickle.begin_output_delta_resnapshot().'
        ),
        (
            c.state = 'PAUSED',
            'WARNING', 'it is paused, and its log grows', 'Call trickle.set_output_delta_consumer_state() with ACTIVE.'
        ),
        (
            c.bytes > c.advisory_bytes,
            CASE WHEN c.bytes >= c.hard_bytes THEN 'ERROR' ELSE 'WARNING' END,
            pg_catalog.format(
                'it has %s of batches to acknowledge, and refreshes fail at %s',
                pg_catalog.pg_size_pretty(c.bytes), pg_catalog.pg_size_pretty(c.hard_bytes)
            ),
            'Have its program catch up, or raise the limit with trickle.set_output_delta_limits().'
        )
    ) AS f (is_so, severity, problem, next_step)
    WHERE f.is_so;
END;

CREATE FUNCTION trickle_store.stream_findings() RETURNS SETOF trickle_store.finding
LANGUAGE sql VOLATILE
BEGIN ATOMIC
    SELECT f.severity, 'relay' AS component, s.id, s.name, f.problem, f.next_step
    FROM trickle_store.watched_stream AS s
    CROSS JOIN LATERAL (
        VALUES
        (
            s.status = 'ERROR',
            'ERROR', 'the stream cannot go on: ' || s.error, 'Mend that. The relay keeps trying.'
        ),
        (
            s.status = 'RESTORED',
            'WARNING', 'the stream came from a dump, and captures nothing yet',
            'Call trickle.reset_group() on one of its groups, or resume one of its syncs.'
        )
    ) AS f (is_so, severity, problem, next_step)
    WHERE f.is_so;
END;

CREATE FUNCTION trickle_store.group_findings(patience interval) RETURNS SETOF trickle_store.finding
LANGUAGE sql VOLATILE
BEGIN ATOMIC
    SELECT f.severity, f.component, g.id, g.name, f.problem, f.next_step
    FROM trickle_store.watched_group AS g
    CROSS JOIN LATERAL (
        SELECT
            CASE WHEN g.kind = 'sync' THEN 'sync' ELSE 'group' END AS component,
            coalesce(': ' || g.error, '') AS why,
            CASE
                WHEN g.kind = 'group'
                    THEN pg_catalog.format('trickle.alter_group(%L, %L, ''ACTIVE'')', g.stream_name, g.own_name)
                ELSE pg_catalog.format('trickle.alter_%s(%L, status => ''ACTIVE'')', g.kind, g.own_name)
            END AS resuming,
            CASE
                WHEN g.kind <> 'group' THEN 'Check that max_worker_processes has room, and that it can keep up.'
                WHEN g.is_leased THEN 'Check that its reader acknowledges what it reads.'
                ELSE 'Start its reader: nobody holds its lease.'
            END AS hurrying
    ) AS w
    CROSS JOIN LATERAL (
        VALUES
        (
            g.state = 'RESEED_REQUIRED',
            'ERROR', 'checkpoint', 'it cannot go on from its checkpoint: ' || g.reason,
            -- Neither skips a change that can still be read.
            pg_catalog.format(
                CASE
                    WHEN g.reason = 'its checkpoint is from before a failover or a recovery'
                        THEN 'Call trickle.reset_group(%L, %L, ''CHECKPOINT'', %2$L). '
                        || 'If this server may lack commits that its reader has seen, give RESUME instead.'
                    ELSE 'Call trickle.reset_group(%L, %L, ''RESUME'', %2$L).'
                END,
                g.stream_name, g.own_name
            )
        ),
        (
            g.state = 'PAUSED' AND g.poison_change IS NOT NULL,
            'ERROR', w.component, g.reason || w.why,
            pg_catalog.format(
                'Call trickle.resolve_poison(%L, %L, ''RETRY''), or ''QUARANTINE'' to go past it.',
                g.own_name, g.poison_change
            )
        ),
        (
            g.state IN ('PAUSED', 'FAILED') AND g.poison_change IS NULL,
            CASE WHEN g.reason = 'it was paused' THEN 'WARNING' ELSE 'ERROR' END, w.component,
            g.reason || w.why, 'When it may go on, call ' || w.resuming || '.'
        ),
        (
            g.state = 'SUSPENDED',
            'ERROR', 'sync', 'it is suspended: ' || g.reason,
            'If this database is the one to write to the destination, call ' || w.resuming || '.'
        ),
        (
            g.state = 'REBUILDING',
            'WARNING', 'sync', 'it stands still until its rebuild is swapped in: ' || g.reason,
            'Watch rebuild_status in trickle.syncs.'
        ),
        (
            g.state = 'RETRYING',
            'ERROR', 'retry', 'its tries have failed ' || g.failure_count || ' times in a row' || w.why,
            CASE
                WHEN pg_catalog.strpos(g.reason, 'on_existing') > 0
                    THEN pg_catalog.format(
                        'Empty the target, or call trickle.alter_sync(%L, ''{"on_existing": "replace"}'').', g.own_name
                    )
                ELSE 'Check the destination, and the sync''s server and user mapping. It keeps trying.'
            END
        ),
        (
            g.state = 'ACTIVE' AND g.snapshot_taken_at IS NULL AND g.lag > patience,
            'WARNING', w.component,
            pg_catalog.format(
                'it is %s behind, with %s transactions to go', trickle_store.briefly(g.lag), g.queued_transactions
            ),
            w.hurrying
        ),
        (
            g.state = 'ACTIVE' AND trickle_store.age_of(g.snapshot_taken_at) > patience,
            'WARNING', 'snapshot',
            pg_catalog.format(
                'it has yet to finish a snapshot of %s rows, taken %s ago',
                g.snapshot_rows, trickle_store.briefly(trickle_store.age_of(g.snapshot_taken_at))
            ),
            w.hurrying
        ),
        (
            g.kind = 'sync' AND g.state = 'ACTIVE' AND g.reason LIKE '%for its destination%',
            'WARNING', 'sync', g.reason, 'Look at the destination for a lock, an overload or a broken network.'
        ),
        (
            g.state = 'ACTIVE' AND g.reason LIKE 'its backfill%',
            'WARNING', 'snapshot', g.reason, 'Give the table a primary key, or call trickle.reset_group().'
        ),
        (
            g.warning IS NOT NULL,
            'WARNING', 'sync', 'within the last day, ' || g.warning, 'The manual''s page on destinations has the limits.'
        ),
        (
            g.quarantined > 0,
            'WARNING', 'quarantine',
            CASE WHEN g.kind = 'group' THEN 'dead letters' ELSE 'changes' END || ' in quarantine: ' || g.quarantined,
            'Have its owner look in trickle.quarantine, then call trickle.resolve_poison() with REPLAY.'
        ),
        (
            g.difference_count > 0,
            'WARNING', 'reconciliation', 'keys that differed at the last comparison: ' || g.difference_count,
            pg_catalog.format('Call trickle.reconcile_sync(%L, repair => true), then again to confirm.', g.own_name)
        )
    ) AS f (is_so, severity, component, problem, next_step)
    WHERE f.is_so;
END;

CREATE FUNCTION trickle_store.live_findings(patience interval) RETURNS SETOF trickle_store.finding
LANGUAGE sql VOLATILE
BEGIN ATOMIC
    SELECT f.severity, f.component, q.id, q.name, f.problem, f.next_step
    FROM trickle_store.watched_live_query AS q
    CROSS JOIN LATERAL (
        VALUES
        (
            q.has_failed,
            'ERROR', 'live', 'the worker cannot follow it' || coalesce(': ' || q.error, ''),
            'Mend what last_error in trickle.live_queries tells its owner. The worker keeps trying.'
        ),
        (
            q.failing > 0,
            'ERROR', 'live', 'results whose requery fails: ' || q.failing || coalesce('. One cause: ' || q.cause, ''),
            'Have its owner look at last_error in trickle.live_subscriptions.'
        ),
        (
            q.lag > patience,
            'WARNING', 'live', 'it is ' || trickle_store.briefly(q.lag) || ' behind',
            'Look for a lock on its tables, or for a live query whose requeries need an index.'
        ),
        (
            q.oversized > 0,
            'ERROR', 'quota', 'results that are larger than their role may have: ' || q.oversized,
            'Raise trickle.max_live_result for the role.'
        ),
        (
            q.shortest_replay < '10s',
            'WARNING', 'replay',
            'a subscriber that is away for ' || trickle_store.briefly(q.shortest_replay) || ' can get a RESET',
            'Create it with a larger replay_events.'
        )
    ) AS f (is_so, severity, component, problem, next_step)
    WHERE f.is_so
    UNION ALL
    SELECT
        CASE WHEN r.used >= r.quota THEN 'ERROR' ELSE 'WARNING' END AS severity,
        'quota' AS component,
        NULL AS id,
        r.name,
        pg_catalog.format('the role has %s of the %s live subscriptions that it may', r.used, r.quota) AS problem,
        'Raise trickle.max_live_subscriptions for the role.' AS next_step
    FROM trickle_store.watched_quota AS r
    WHERE r.used >= 0.9 * r.quota
    UNION ALL
    SELECT
        'ERROR' AS severity,
        'http' AS component,
        NULL AS id,
        i.name,
        'the token issuer is not in force, so its JWTs are refused' AS problem,
        'Replace it as a role that can log in, and can SET ROLE to each of its roles.' AS next_step
    FROM trickle.token_issuers AS i
    WHERE NOT i.is_in_force;
END;

CREATE FUNCTION trickle_store.running_findings(patience interval) RETURNS SETOF trickle_store.finding
LANGUAGE sql VOLATILE
BEGIN ATOMIC
    SELECT
        CASE WHEN w.is_stuck THEN 'WARNING' ELSE 'OK' END AS severity,
        CASE WHEN p.work = 'REFRESH' THEN 'stream_table' ELSE 'snapshot' END AS component,
        CASE WHEN p.work = 'REFRESH' THEN 'stream_table:' ELSE 'stream:' END || p.object::oid AS id,
        coalesce(trickle_store.name_of(p.object), '(being created)') AS object,
        pg_catalog.format(
            'process %s has been at a %s for %s: step %s of %s, %s rows%s', p.pid, pg_catalog.lower(p.work),
            trickle_store.briefly(trickle_store.age_of(p.started_at)), p.step, p.steps, p.rows_done,
            ', waiting for process ' || p.blocked_by[1]
        ) AS problem,
        CASE WHEN w.is_stuck THEN 'End the transaction of process ' || p.blocked_by[1] || '.' END AS next_step
    FROM trickle.progress AS p
    CROSS JOIN LATERAL (
        SELECT p.blocked_by <> '{}' AND trickle_store.age_of(p.started_at) > patience AS is_stuck
    ) AS w;
END;

CREATE FUNCTION trickle_store.findings(patience interval DEFAULT '30s') RETURNS SETOF trickle_store.finding
LANGUAGE sql VOLATILE
-- Compiling these queries would take far longer than running them.
SET jit = off
BEGIN ATOMIC
    SELECT f.*
    FROM (
        SELECT * FROM trickle_store.server_findings()
        UNION ALL
        SELECT * FROM trickle_store.source_findings()
        UNION ALL
        SELECT * FROM trickle_store.table_findings(patience)
        UNION ALL
        SELECT * FROM trickle_store.output_findings()
        UNION ALL
        SELECT * FROM trickle_store.stream_findings()
        UNION ALL
        SELECT * FROM trickle_store.group_findings(patience)
        UNION ALL
        SELECT * FROM trickle_store.live_findings(patience)
        UNION ALL
        SELECT * FROM trickle_store.running_findings(patience)
    ) AS f
    ORDER BY pg_catalog.array_position('{ERROR,WARNING,OK}', f.severity), f.component, f.object;
END;

CREATE FUNCTION trickle.health(patience interval DEFAULT '30s')
RETURNS TABLE (severity text, component text, object text, problem text, next_step text)
LANGUAGE sql VOLATILE STRICT
BEGIN ATOMIC
    SELECT coalesce(f.severity, 'OK') AS severity, c.name, f.object, f.problem, f.next_step
    FROM pg_catalog.unnest(ARRAY[
        'source', 'slot', 'wal', 'buffer', 'scheduler', 'stream_table', 'output_consumer', 'relay', 'group',
        'checkpoint', 'snapshot', 'sync', 'retry', 'quarantine', 'reconciliation', 'live', 'quota', 'replay', 'http'
    ]) WITH ORDINALITY AS c (name, place)
    LEFT JOIN trickle_store.findings(patience) AS f ON c.name = f.component
    ORDER BY pg_catalog.array_position('{ERROR,WARNING}', f.severity), c.place, f.object;
END;
COMMENT ON FUNCTION trickle.health IS 'what is wrong, worst first, and what to do next';
