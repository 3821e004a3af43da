// The library's entry point: settings, and the hooks of each layer.
#include "control/settings.hpp"
#include "control/shared.hpp"
#include "engine/delta_scan.hpp"
#include "feed/buffer.hpp"
#include "feed/codec.hpp"
#include "feed/drain.hpp"
#include "feed/janitor.hpp"
#include "feed/pending.hpp"
#include "live/quota.hpp"
#include "live/signals.hpp"
#include "pg/locks.hpp"
#include "pg/progress.hpp"
#include "relay/worker.hpp"
#include "scheduler/hooks.hpp"
#include "scheduler/shared.hpp"
#include "sync/worker.hpp"
#include "table/maintenance.hpp"
#include "pg/guards.hpp"
#include "pg/audit.hpp"
#include "relay/definition.hpp"
#include "table/rule.hpp"
#include "pg/carrier.hpp"

extern "C" {

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void) {
    using namespace trickle;
    DefineCustomBoolVariable("trickle.enabled", "Refreshes stream tables on their schedules, and runs syncs.", nullptr,
                             &scheduler::enabled, scheduler::enabled, PGC_SIGHUP, 0, nullptr, nullptr, nullptr);
    DefineCustomIntVariable(
        "trickle.max_workers", "Sets how many scheduled refreshes may run at once in each database.",
        "The workers count against max_worker_processes.", &scheduler::max_workers, scheduler::max_workers, 1,
        scheduler::max_workers_limit, PGC_SIGHUP, 0, nullptr, nullptr, nullptr);
    DefineCustomIntVariable("trickle.refresh_memory", "Sets how much memory the changed rows of one refresh may use.",
                            "The rest goes to temporary files.", &engine::refresh_memory, engine::refresh_memory, 256,
                            MAX_KILOBYTES, PGC_USERSET, GUC_UNIT_KB, nullptr, nullptr, nullptr);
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
        feed::max_retention, 256, MAX_KILOBYTES, PGC_SUSET, GUC_UNIT_KB, nullptr, nullptr, nullptr);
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
                            &pg::audit_retention, pg::audit_retention, 1, INT_MAX, PGC_SIGHUP, GUC_UNIT_S, nullptr,
                            nullptr, nullptr);
    DefineCustomIntVariable(
        "trickle.max_audit_records", "Sets how many records of one role and one action the audit log keeps.", nullptr,
        &pg::max_audit_records, pg::max_audit_records, 10, INT_MAX, PGC_SIGHUP, 0, nullptr, nullptr, nullptr);
    DefineCustomBoolVariable("trickle.wait_points", "Lets tests stop a backend at named points.", nullptr,
                             &pg::wait_points_enabled, false, PGC_SUSET, GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE, nullptr,
                             nullptr, nullptr);
    control::define_http_settings();
    MarkGUCPrefixReserved("trickle");

    pg::install_guards();
    pg::add_describer(table::describe_custom_settings);
    pg::add_describer(relay::describe_stream);
    feed::install_transaction_callbacks();
    table::install_maintenance();
    if (process_shared_preload_libraries_in_progress) {
        pg::request_progress_memory();
        feed::request_decoder_memory();
    }
    engine::install_delta_scans();
    scheduler::install();
    relay::install();
    sync::install();
    live::install();
    control::install();
}
}
