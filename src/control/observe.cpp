// What health() and the metrics cannot tell from rows alone. None of it reads more than one batch of a buffer.
#include "control/server/shared.hpp"
#include "feed/consumers/cleanup.hpp"
#include "feed/consumers/janitor.hpp"
#include "feed/buffers/reader.hpp"
#include "feed/capture/setup.hpp"
#include "feed/wal/slot.hpp"
#include "feed/wal/slot_cap.hpp"
#include "live/subscribers/subscription.hpp"
#include "live/worker/signals.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "table/output/consumer.hpp"
#include "relay/log/worker.hpp"
#include "scheduler/shared.hpp"

namespace trickle::control {

namespace {

/// Null if it is listening, or not meant to.
const char *http_problem() {
    if (http_settings.port == 0 || RecoveryInProgress())
        return nullptr;
    if (http_shared == nullptr)
        return "trickle is not in shared_preload_libraries";
    if (!worker::Task(listening).status().is_served)
        return "max_worker_processes has no room for it";
    auto problem = with_mutex([] { return http_shared->problem; });
    return problem[0] ? pstrdup(problem.data()) : nullptr;
}

} // namespace

TRICKLE_SQL_FUNCTION(trickle_observe_server) {
    std::optional<worker::Absence> absent = worker::absence();
    if (!absent && (worker::is_locked_out() || !scheduler::find_database(MyDatabaseId)))
        absent = {"the scheduler is not running",
                  "Check that max_worker_processes has room for it, and look in the server log."};
    return pg::result_row(
        fcinfo, {pg::text_or_null(absent ? absent->reason : nullptr), pg::text_or_null(absent ? absent->hint : nullptr),
                 BoolGetDatum(worker::Task(relay::relaying).status().is_served),
                 BoolGetDatum(live::requerier.status().is_served), pg::text_or_null(http_problem()),
                 CStringGetTextDatum(feed::slot_name()), BoolGetDatum(feed::find_sound_slot().has_value()),
                 Int64GetDatum(feed::held_wal()), Int64GetDatum(feed::slot_cap(feed::max_retention)),
                 Int64GetDatum(int64{1024} * feed::max_retention)});
}

TRICKLE_SQL_FUNCTION(trickle_observe_source) {
    std::optional<feed::Source> source = feed::find_source(PG_GETARG_OID(0));
    if (!source || !pg::exists(source->relation))
        PG_RETURN_NULL();
    int64 bytes = 0;
    bool is_intact = true;
    // A repair or the janitor has it, and a look at the health must not wait for those.
    if (std::ranges::all_of(source->segments,
                            [](Oid segment) { return ConditionalLockRelationOid(segment, AccessShareLock); })) {
        is_intact = feed::is_buffer_intact(*source);
        for (Oid segment : source->segments)
            bytes += pg::table_size(segment);
    }
    return pg::result_row(fcinfo, {BoolGetDatum(feed::capture_stamp(source->relation) != 0), BoolGetDatum(is_intact),
                                   Int64GetDatum(bytes)});
}

TRICKLE_SQL_FUNCTION(trickle_observe_cursor) {
    bool is_cut_off = false;
    std::optional<TimestampTz> oldest;
    for (const feed::Subscription &subscription : feed::subscriptions_of(PG_GETARG_OID(0))) {
        std::optional<core::Frontier> cursor = feed::live_cursor(subscription);
        // An interrupted capture loses a cursor too, and no limit is to blame for that.
        is_cut_off |= !cursor && pg::exists(subscription.source) && feed::capture_stamp(subscription.source) != 0 &&
                      !feed::precedes_capture(subscription);
        std::optional<feed::Backlog> backlog =
            cursor && !feed::is_buffer_locked(subscription.source)
                ? feed::measure_backlog(subscription.source, *cursor, feed::latest_frontier(), 1)
                : std::nullopt;
        if (backlog && backlog->oldest)
            oldest = std::min(oldest.value_or(DT_NOEND), *backlog->oldest);
    }
    return pg::result_row(fcinfo, {BoolGetDatum(is_cut_off), oldest});
}

TRICKLE_SQL_FUNCTION(trickle_observe_output_consumer) {
    std::optional<table::Consumer> consumer = table::find_consumer(PG_GETARG_DATUM(0));
    if (!consumer)
        PG_RETURN_NULL();
    table::Standing standing = table::visible_standing(*consumer);
    table::LogPosition head = table::get_log(consumer->table).head,
                       cursor = standing.has_cursor() ? consumer->cursor : head;
    std::optional<table::OutputBatch> next = table::find_batch(consumer->table, cursor.token + 1);
    return pg::result_row(fcinfo, {CStringGetTextDatum(standing.name()), pg::text_or_null(standing.reason),
                                   Int64GetDatum(head.bytes - cursor.bytes),
                                   next ? pg::NullableValue(TimestampTzGetDatum(next->created_at)) : std::nullopt});
}

/// Null unless the schedule is a target lag.
TRICKLE_SQL_FUNCTION(trickle_target_lag) {
    std::string_view text = pg::payload(PG_GETARG_DATUM(0));
    core::Schedule schedule = pg::call_core([&] { return core::parse_schedule(text); });
    fcinfo->isnull = schedule.kind != core::Schedule::Kind::Lag;
    return IntervalPGetDatum(pg::make<Interval>(schedule.lag, 0, 0));
}

TRICKLE_SQL_FUNCTION(trickle_subscription_quota) {
    PG_RETURN_INT64(live::subscription_quota(PG_GETARG_OID(0)));
}

} // namespace trickle::control
