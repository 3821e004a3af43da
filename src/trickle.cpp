// The library's entry point: settings, and the hooks of each layer.
#include "engine/delta_scan.hpp"
#include "feed/pending.hpp"
#include "pg/locks.hpp"
#include "scheduler/hooks.hpp"
#include "scheduler/shared.hpp"

extern "C" {

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void) {
    using namespace trickle;
    DefineCustomBoolVariable("trickle.enabled", "Refreshes stream tables on their schedules.", nullptr,
                             &scheduler::enabled, scheduler::enabled, PGC_SIGHUP, 0, nullptr, nullptr, nullptr);
    DefineCustomIntVariable(
        "trickle.max_workers", "Sets how many scheduled refreshes may run at once in each database.",
        "The workers count against max_worker_processes.", &scheduler::max_workers, scheduler::max_workers, 1,
        scheduler::max_workers_limit, PGC_SIGHUP, 0, nullptr, nullptr, nullptr);
    DefineCustomIntVariable("trickle.refresh_memory", "Sets how much memory the changed rows of one refresh may use.",
                            "The rest goes to temporary files.", &engine::refresh_memory, engine::refresh_memory, 256,
                            MAX_KILOBYTES, PGC_USERSET, GUC_UNIT_KB, nullptr, nullptr, nullptr);
    DefineCustomBoolVariable("trickle.wait_points", "Lets tests stop a backend at named points.", nullptr,
                             &pg::wait_points_enabled, false, PGC_SUSET, GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE, nullptr,
                             nullptr, nullptr);
    MarkGUCPrefixReserved("trickle");

    feed::install_transaction_callbacks();
    engine::install_delta_scans();
    scheduler::install();
}
}
