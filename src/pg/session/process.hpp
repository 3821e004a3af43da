// What the extension's background processes have in common.
#pragma once

#include "core/scheduling/schedule.hpp"
#include "pg/server.hpp"

extern "C" {
#include "postmaster/bgworker.h"
#include "utils/timeout.h"
}

namespace trickle::pg {

/// One whose type is "trickle" and that name.
BackgroundWorker describe_process(const char *name, const char *function);

inline bool is_background() {
    return MyBgworkerEntry != nullptr;
}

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
/// What that does once it is awake, for a process that waits in another way. Returns whether there was a new
/// configuration.
bool after_wait();

/// Runs `work` in a transaction of its own. What it allocates goes with the transaction.
template <class Work>
void in_transaction(Work work) {
    MemoryContext outer = CurrentMemoryContext;
    SetCurrentStatementStartTimestamp();
    StartTransactionCommand();
    // Reading a large catalog value needs one.
    PushActiveSnapshot(GetTransactionSnapshot());
    work();
    PopActiveSnapshot();
    CommitTransactionCommand();
    MemoryContextSwitchTo(outer);
}

ErrorData *catch_error(void (*work)(void *), void *argument);

/// Runs `work` outside any transaction. If it raises, aborts what it began, and returns the error in the current
/// context.
template <class Work>
ErrorData *catch_error(Work work) {
    return catch_error([](void *argument) { (*static_cast<Work *>(argument))(); }, &work);
}

template <class Work>
ErrorData *try_transaction(Work work) {
    return catch_error([&] { in_transaction(work); });
}

/// Cancels `work` if it takes longer.
template <class Work>
void with_timeout(int milliseconds, Work work) {
    enable_timeout_after(STATEMENT_TIMEOUT, milliseconds);
    PG_TRY();
    { work(); }
    PG_FINALLY();
    { disable_timeout(STATEMENT_TIMEOUT, true); }
    PG_END_TRY();
}

/// Whether the error only says that a lock was not to be had.
inline bool is_busy(const ErrorData *error) {
    return error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE || error->sqlerrcode == ERRCODE_T_R_DEADLOCK_DETECTED;
}

} // namespace trickle::pg
