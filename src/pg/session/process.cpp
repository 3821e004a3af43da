#include "pg/session/process.hpp"

extern "C" {
#include "postmaster/interrupt.h"
}

namespace trickle::pg {

namespace {

/// Ends the process as a plain SIGTERM would, but with no alarming line in the log if it is only waiting.
volatile sig_atomic_t is_sleeping = false;

void on_terminate(SIGNAL_ARGS) {
    if (is_sleeping)
        SignalHandlerForShutdownRequest(postgres_signal_arg);
    else
        die(postgres_signal_arg);
}

} // namespace

BackgroundWorker describe_process(const char *name, const char *function) {
    BackgroundWorker process = {};
    snprintf(process.bgw_name, sizeof process.bgw_name, "trickle %s", name);
    snprintf(process.bgw_type, sizeof process.bgw_type, "trickle %s", name);
    snprintf(process.bgw_library_name, sizeof process.bgw_library_name, "trickle");
    snprintf(process.bgw_function_name, sizeof process.bgw_function_name, "%s", function);
    process.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION;
    process.bgw_start_time = BgWorkerStart_RecoveryFinished;
    process.bgw_restart_time = BGW_NEVER_RESTART;
    return process;
}

void connect(Oid database) {
    pqsignal(SIGHUP, SignalHandlerForConfigReload);
    pqsignal(SIGTERM, on_terminate);
    BackgroundWorkerUnblockSignals();
    BackgroundWorkerInitializeConnectionByOid(database, InvalidOid, BGWORKER_BYPASS_ALLOWCONN);

    // Whatever the database's defaults are. No snapshot may be older than its locks.
    SetConfigOption("search_path", "pg_catalog, pg_temp", PGC_SUSET, PGC_S_SESSION);
    constexpr std::pair<const char *, const char *> settings[] = {{"default_transaction_isolation", "read committed"},
                                                                  {"default_transaction_read_only", "off"}};
    for (auto [name, value] : settings)
        SetConfigOption(name, value, PGC_SUSET, PGC_S_OVERRIDE);
    MemoryContextSwitchTo(TopMemoryContext);
}

void sleep_until(core::Microseconds deadline) {
    constexpr core::Microseconds longest = 3600 * core::second;
    core::Microseconds span = std::clamp<core::Microseconds>(deadline - now(), 0, longest);
    is_sleeping = true;
    if (span > 0)
        WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
                  (span + core::millisecond - 1) / core::millisecond, PG_WAIT_EXTENSION);
    is_sleeping = false;
    after_wait();
}

bool after_wait() {
    ResetLatch(MyLatch);
    // The launcher is restarted after any exit but that with code 0.
    if (ShutdownRequestPending)
        proc_exit(OidIsValid(MyDatabaseId) ? 0 : 1);
    // A cancel that was meant for a job which has ended since.
    QueryCancelPending = false;
    CHECK_FOR_INTERRUPTS();
    if (!ConfigReloadPending)
        return false;
    ConfigReloadPending = false;
    ProcessConfigFile(PGC_SIGHUP);
    return true;
}

ErrorData *catch_error(void (*work)(void *), void *argument) {
    MemoryContext context = CurrentMemoryContext;
    ErrorData *volatile error = nullptr;
    PG_TRY();
    { work(argument); }
    PG_CATCH();
    {
        InterruptHoldoffCount = InterruptHoldoffCount + 1; // HOLD_INTERRUPTS(), whose ++ C++20 deprecates
        MemoryContextSwitchTo(context);
        error = CopyErrorData();
        FlushErrorState();
        AbortOutOfAnyTransaction();
        MemoryContextSwitchTo(context);
        InterruptHoldoffCount = InterruptHoldoffCount - 1;
    }
    PG_END_TRY();
    return error;
}

} // namespace trickle::pg
