// The job that refreshes a table in a transaction of its own, and puts a failure on its record.
#include "scheduler/scheduler.hpp"

#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "table/definition/lifecycle.hpp"
#include "table/refresh/failures.hpp"
#include "table/definition/restore.hpp"
#include "core/hash.hpp"
#include "scheduler/shared.hpp"
#include "table/rollups/freeze.hpp"

namespace trickle::scheduler {

namespace {

using Outcome = core::Agenda::Outcome;

/// The schedule may have changed, or the table gone, since the job was queued.
bool is_still_due(Oid table) {
    std::optional<table::Definition> definition = pg::is_usable() ? table::find_definition(table) : std::nullopt;
    if (definition && !pg::exists(table)) {
        // Dropped where no event trigger fires, as with the temporary function that it called.
        table::forget(table);
        return false;
    }
    return definition && definition->is_schedulable();
}

Outcome refresh(Oid table, std::optional<core::Microseconds> &sleeps_until) {
    TimestampTz started_at = GetCurrentTimestamp();
    auto *request = pg::make<table::Request>(table, table::Upstream::Scheduled, table::Initiator::Scheduler);
    bool has_mended = false, is_early = false;
    auto work = [&] {
        if (!is_still_due(table) || (is_early = table::awaits_restore(table)))
            return;
        pgstat_report_activity(STATE_RUNNING, psprintf("refresh of stream table %s", pg::qualified_name(table)));
        if (has_mended || !(has_mended = table::mend_capture(table, false)))
            table::refresh(*request);
        if (table::State state = table::get_state(table); state.is_polled)
            sleeps_until = state.due_at ? pg::unix_time(*state.due_at) : 0;
        if (std::optional<TimestampTz> next = table::next_freeze(table))
            sleeps_until = std::min(sleeps_until.value_or(INT64_MAX), pg::unix_time(*next));
        table::drop_idle_plans();
    };
    auto record_failure = [&](Oid failed, Oid culprit, const char *message) {
        table::record_failure({failed, culprit, table::Initiator::Scheduler, started_at, message}, is_still_due);
    };
    ErrorData *error = pg::try_transaction(work);
    if (error == nullptr && has_mended)
        error = pg::try_transaction(work);
    if (error && (error->sqlerrcode == pg::history_lost || error->sqlerrcode == pg::feed_corrupt)) {
        Oid broken = request->working_on;
        record_failure(broken, broken, error->message);
        error = pg::try_transaction([&] { table::mend_capture(broken, true); });
        if (error == nullptr)
            error = pg::try_transaction([&] { table::repair(broken, table::Initiator::Scheduler); });
        // If that was an upstream table, the job itself is still to do.
        if (error == nullptr && broken != table)
            return Outcome::Busy;
    }
    if (error == nullptr)
        return is_early ? Outcome::Busy : Outcome::Done;
    if (pg::is_busy(error))
        return Outcome::Busy;
    record_failure(table, request->working_on, table::describe_failure(*error));
    return Outcome::Failed;
}

} // namespace

worker::Round run_job(const worker::Run &run) {
    auto *answer = pg::make<Answer>();
    answer->outcome = refresh(run.number, answer->sleeps_until);
    announce_job_done();
    return {.answer = std::string_view(reinterpret_cast<const char *>(answer), sizeof *answer)};
}

} // namespace trickle::scheduler
