// What the three kinds of background process have in common.
#pragma once

#include "scheduler/shared.hpp"

extern "C" {
#include "postmaster/bgworker.h"
}

namespace trickle::scheduler {

/// Where a scheduler or a worker belongs.
struct Assignment {
    Oid database;
    int slot;
    int mailbox;
    uint32 ticket;
};

/// Calls trickle_<role>_main.
BackgroundWorker describe_process(const char *role);
/// Null if the server has no room for another background worker.
BackgroundWorkerHandle *start_process(const char *role, Assignment assignment);
bool has_ended(BackgroundWorkerHandle *process);

Assignment own_assignment();
/// Shows this process in `presence` until it exits.
void enter(Presence &presence);
/// With InvalidOid, only the shared catalogs can be read.
void connect(Oid database);

inline core::Microseconds unix_time(TimestampTz time) {
    return time + (POSTGRES_EPOCH_JDATE - UNIX_EPOCH_JDATE) * USECS_PER_DAY;
}
inline core::Microseconds now() {
    return unix_time(GetCurrentTimestamp());
}

/// Returns when the latch is set or at `deadline`, with any new configuration read.
void sleep_until(core::Microseconds deadline);

/// Runs `work` in a transaction of its own. What it allocates goes with the transaction.
template <class Work>
void in_transaction(Work work) {
    MemoryContext outer = CurrentMemoryContext;
    SetCurrentStatementStartTimestamp();
    StartTransactionCommand();
    work();
    CommitTransactionCommand();
    MemoryContextSwitchTo(outer);
}

} // namespace trickle::scheduler
