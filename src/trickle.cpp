// The library's entry point: settings, and the hooks of each layer.
#include "control/server/shared.hpp"
#include "engine/joins/delta_scan.hpp"
#include "feed/buffers/buffer.hpp"
#include "feed/buffers/codec.hpp"
#include "feed/wal/drain.hpp"
#include "feed/consumers/janitor.hpp"
#include "feed/capture/pending.hpp"
#include "live/subscribers/subscription.hpp"
#include "live/worker/signals.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/progress.hpp"
#include "relay/log/worker.hpp"
#include "scheduler/scheduler.hpp"
#include "sync/pipeline/worker.hpp"
#include "table/install.hpp"
#include "pg/catalog/guards.hpp"
#include "pg/session/policy_guard.hpp"
#include "audit/audit.hpp"
#include "plan/tuning/tuning.hpp"
#include "feed/buffers/writers.hpp"
#include "feed/consumers/ahead.hpp"
#include "pg/ddl/followers.hpp"
#include "pgq/graphs.hpp"
#include "feed/buffers/dates.hpp"
#include "table/fresh/reads.hpp"
#include "pg/session/identity.hpp"

extern "C" {

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void) {
    using namespace trickle;
    DefineCustomBoolVariable("trickle.enabled", "Refreshes stream tables on their schedules, and runs syncs.", nullptr,
                             &worker::enabled, worker::enabled, PGC_SIGHUP, 0, nullptr, nullptr, nullptr);
    DefineCustomIntVariable(
        "trickle.max_workers", "Sets how many scheduled refreshes of one role may run at once in a database.",
        "The pool of workers, whose size follows from max_worker_processes, may allow fewer.", &scheduler::max_workers,
        scheduler::max_workers, 1, scheduler::max_workers_limit, PGC_SIGHUP, 0, nullptr, nullptr, nullptr);
    DefineCustomIntVariable("trickle.refresh_memory", "Sets how much memory the changed rows of one refresh may use.",
                            "The rest goes to temporary files.", &engine::refresh_memory, engine::refresh_memory, 256,
                            MAX_KILOBYTES, PGC_USERSET, GUC_UNIT_KB, nullptr, nullptr, nullptr);
    static const config_enum_entry reads[] = {{"table", table::reads_as_table_says, false},
                                              {"stored", table::reads_stored, false},
                                              {"fresh", table::reads_fresh, false},
                                              {}};
    DefineCustomEnumVariable(
        "trickle.reads", "Sets whether a SELECT of a stream table gives its stored rows, or fresh ones.",
        "With table, the default, each table's own option decides.", &table::reads_setting, table::reads_setting, reads,
        PGC_USERSET, 0, nullptr, table::assign_reads_setting, nullptr);
    static const config_enum_entry durabilities[] = {{"logged", feed::logged, false},
                                                     {"sync", feed::logged_and_flushed, false},
                                                     {"unlogged", feed::unlogged, false},
                                                     {}};
    DefineCustomEnumVariable("trickle.change_buffer_durability", "Sets what captured changes survive.",
                             "With logged, the default, they survive any crash that their transaction does. With sync, "
                             "that transaction also commits synchronously. With unlogged, a crash loses them, and the "
                             "stream tables are rebuilt.",
                             &feed::durability, feed::durability, durabilities, PGC_SUSET, 0, nullptr, nullptr,
                             nullptr);
    DefineCustomIntVariable(
        "trickle.max_retention", "Sets how much of the feed the consumers of one role may hold back.",
        "Those that are furthest behind are then cut off, and have to be reseeded.", &feed::max_retention,
        feed::max_retention, 256, MAX_KILOBYTES, PGC_SUSET, GUC_UNIT_KB, feed::note_server_cap, nullptr, nullptr);
    DefineCustomStringVariable(
        "trickle.batch_codecs", "Lists the modules that encode and decode stored batches.",
        "The first encodes new batches, unless it is none. Each decodes those that it has encoded.",
        &feed::batch_codecs, "", PGC_SUSET, GUC_LIST_INPUT | GUC_SUPERUSER_ONLY, feed::check_batch_codecs, nullptr,
        nullptr);
    static char *relay_schema;
    DefineCustomStringVariable("trickle.relay_schema", "Sets the name of the schema for the relay's tables.",
                               "CREATE EXTENSION reads it.", &relay_schema, "trickle_relay", PGC_SUSET, GUC_IS_NAME,
                               nullptr, nullptr, nullptr);
    DefineCustomIntVariable("trickle.max_live_subscriptions", "Sets how many live subscriptions one role may have.",
                            nullptr, &live::max_subscriptions, live::max_subscriptions, 0, INT_MAX, PGC_SUSET, 0,
                            nullptr, nullptr, nullptr);
    DefineCustomIntVariable("trickle.max_live_result", "Sets how large the result of a live subscription may be.",
                            "Its replay is kept within the same size.", &live::max_result, live::max_result, 1,
                            128 * 1024, PGC_SUSET, GUC_UNIT_KB, nullptr, nullptr, nullptr);
    DefineCustomIntVariable("trickle.audit_retention", "Sets how long the audit log keeps a record.", nullptr,
                            &audit::retention, audit::retention, 1, INT_MAX, PGC_SIGHUP, GUC_UNIT_S, nullptr, nullptr,
                            nullptr);
    DefineCustomIntVariable(
        "trickle.max_audit_records", "Sets how many records of one role and one action the audit log keeps.", nullptr,
        &audit::max_audit_records, audit::max_audit_records, 10, INT_MAX, PGC_SIGHUP, 0, nullptr, nullptr, nullptr);
    DefineCustomBoolVariable(pg::hides_client_name, "Is on while a query runs for another role.", nullptr,
                             &pg::hides_client, false, PGC_SUSET,
                             GUC_NO_SHOW_ALL | GUC_NO_RESET_ALL | GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE, nullptr,
                             pg::assign_hides_client, nullptr);
    DefineCustomBoolVariable("trickle.wait_points", "Lets tests stop a backend at named points.", nullptr,
                             &pg::wait_points_enabled, false, PGC_SUSET, GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE, nullptr,
                             nullptr, nullptr);
    DefineCustomBoolVariable("trickle.check_invariants", "Logs each invariant that is found broken.", nullptr,
                             &pg::checks_invariants, false, PGC_SUSET, GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE, nullptr,
                             nullptr, nullptr);
    DefineCustomIntVariable("trickle.tuning_seed", "Lets tests tune circuits at random.", nullptr, &plan::tuning_seed,
                            0, 0, INT_MAX, PGC_SUSET, GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE, nullptr, nullptr, nullptr);
    DefineCustomIntVariable("trickle.clock_offset", "Lets tests move the clock by which rows freeze.", nullptr,
                            &feed::clock_offset, 0, -INT_MAX, INT_MAX, PGC_SUSET,
                            GUC_UNIT_S | GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE, nullptr, nullptr, nullptr);
    control::define_http_settings();
    MarkGUCPrefixReserved("trickle");

    pg::install_guards();
    pg::install_policy_guard();
    if (process_shared_preload_libraries_in_progress)
        pg::request_progress_memory();
    worker::install();
    audit::install();
    worker::add_kind(feed::decoding);
    worker::add_kind(feed::janitor);
    worker::add_kind(feed::capturing);
    // Callbacks run in the reverse order, and this one is to see all that the others do.
    feed::install_last_writers();
    feed::install_transaction_callbacks();
    pgq::install();
    table::install();
    engine::install_delta_scans();
    scheduler::install();
    relay::install();
    sync::install();
    live::install();
    control::install();
    pg::install_followers();
}
}
