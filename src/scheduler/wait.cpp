// Whether anything will refresh a table, and trickle.wait_until_fresh().
#include "feed/source.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "scheduler/scheduler.hpp"
#include "scheduler/shared.hpp"
#include "table/arguments.hpp"
#include "table/definition/definition.hpp"
#include "table/refresh/freshness.hpp"
#include "table/definition/restore.hpp"
#include "table/refresh/state.hpp"
#include "table/rollups/partitioning.hpp"

extern "C" {
#include "tcop/utility.h"
}

namespace trickle::scheduler {

namespace {

using worker::Absence;
using worker::absence;

/// A manual refresh wakes nobody, so look again this often.
constexpr long poll_milliseconds = 50;

/// Whether the table has a timed schedule, or a dependant that will take it along.
bool is_driven(Oid table) {
    check_stack_depth();
    table::Definition definition = table::get_definition(table);
    if (!definition.is_schedulable() || definition.parsed_schedule().is_timed())
        return definition.is_schedulable();
    pg::Vector<feed::Subscription> readers;
    for (Oid holder : table::holders_of_rows(table))
        readers.append(feed::subscriptions_to(holder));
    return std::any_of(readers.begin(), readers.end(), [](const feed::Subscription &reader) {
        return table::find_definition(reader.consumer) && is_driven(reader.consumer);
    });
}

void require_driven(Oid table) {
    std::optional<Absence> absent = absence();
    if (!is_driven(table)) {
        table::Definition definition = table::get_definition(table);
        absent = definition.is_external ? Absence{"it is EXTERNAL", "Call trickle.refresh_graph_strict()."}
                 : definition.is_suspended
                     ? Absence{"it is suspended", "Set its status to ACTIVE, or refresh it yourself."}
                     : Absence{psprintf("its schedule is '%s'", definition.schedule),
                               "Give it or a dependant a target lag, or refresh it yourself."};
    }
    if (pg::is_locked(pg::Lock::Refresh, table, ExclusiveLock) || CheckRelationOidLockedByMe(table, ShareLock, true))
        absent = Absence{"this transaction has locked it", "Commit first, or refresh it yourself."};
    if (absent)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("nothing will refresh stream table \"%s\", because %s", get_rel_name(table), absent->reason),
                errhint("%s", absent->hint));
}

/// A scheduler that is only about to start is no obstacle.
const char *lack_of_scheduler() {
    if (std::optional<Absence> absent = absence())
        return absent->reason;
    return worker::is_locked_out() ? "max_worker_processes has no room for a worker" : nullptr;
}

const char *obstacle_of(Oid table) {
    std::optional<table::Definition> definition = table::find_definition(table);
    if (!definition || !pg::exists(table))
        return nullptr;
    // A standby shows what its primary has refreshed, and writers refresh an IMMEDIATE table.
    bool needs_scheduler = !RecoveryInProgress() &&
                           (definition->mode != table::RefreshMode::Immediate || table::get_state(table).is_polled);
    if (const char *lack = needs_scheduler ? lack_of_scheduler() : nullptr; lack && is_driven(table))
        return psprintf("nothing refreshes it, because %s", lack);
    return table::break_in_feed(table);
}

bool is_fresh(Oid table, const core::Frontier &commits) {
    bool fresh = false;
    MemoryContext scratch = pg::make_context("trickle freshness");
    // Holding on to the locks of a look could keep out the very refresh that we are waiting for.
    ErrorData *error = pg::in_context(scratch, [&] {
        return pg::peek([&] {
            NewGUCNestLevel();
            pg::set_locally("lock_timeout", psprintf("%ld", poll_milliseconds));
            pg::Vector<Oid> behind = table::tables_behind(table, commits);
            for (int i = behind.size() - 1; i >= 0; i--)
                require_driven(behind[i]);
            fresh = behind.empty();
        });
    });
    if (error && error->sqlerrcode != ERRCODE_LOCK_NOT_AVAILABLE)
        ReThrowError(error);
    MemoryContextDelete(scratch);
    return fresh;
}

} // namespace

} // namespace trickle::scheduler

TRICKLE_SQL_FUNCTION(trickle_obstacle_of) {
    const char *obstacle = trickle::scheduler::obstacle_of(PG_GETARG_OID(0));
    if (obstacle == nullptr)
        PG_RETURN_NULL();
    return CStringGetTextDatum(obstacle);
}

TRICKLE_SQL_FUNCTION(trickle_wait_until_fresh) {
    using namespace trickle;
    using namespace trickle::scheduler;
    enum { stream_table, timeout };
    core::Frontier commits = feed::latest_frontier();
    table::Arguments arguments(fcinfo);
    PreventCommandDuringRecovery("wait_until_fresh()");
    table::end_restore();
    Oid table = arguments.readable_stream_table(stream_table);
    TimestampTz start = GetCurrentTimestamp();
    TimestampTz deadline = DatumGetTimestampTz(
        DirectFunctionCall2(timestamptz_pl_interval, TimestampTzGetDatum(start), arguments.get(timeout)));
    if (deadline < start)
        arguments.refuse(timeout, "it is negative", "Use '0' to ask without waiting.");

    if (table::lacks_own_writes(table)) {
        ereport(WARNING, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("stream table \"%s\" lacks the writes of this transaction", get_rel_name(table)),
                errhint("Commit first, or call trickle.refresh_stream_table()."));
        PG_RETURN_BOOL(false);
    }
    for (int round = 0;; round++) {
        Database *database = find_database(MyDatabaseId);
        uint32 jobs_before = database ? pg_atomic_read_u32(&database->jobs_done) : 0;
        bool fresh = is_fresh(table, commits);
        if (fresh || GetCurrentTimestamp() >= deadline)
            PG_RETURN_BOOL(fresh);
        // It is taking a while: what made the table stale may be DDL, which wakes nobody.
        if (round == 1)
            request_recheck();
        long milliseconds = TimestampDifferenceMilliseconds(
            GetCurrentTimestamp(),
            std::min(deadline, TimestampTzPlusMilliseconds(GetCurrentTimestamp(), poll_milliseconds)));
        if (database)
            ConditionVariablePrepareToSleep(&database->refreshed);
        if (database == nullptr || pg_atomic_read_u32(&database->jobs_done) == jobs_before)
            WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, milliseconds, PG_WAIT_EXTENSION);
        ResetLatch(MyLatch);
        ConditionVariableCancelSleep();
        CHECK_FOR_INTERRUPTS();
    }
}
