#include "table/refresh/finalize.hpp"

#include "feed/identity.hpp"
#include "feed/consumers/cleanup.hpp"
#include "feed/capture/pending.hpp"
#include "pg/session/locks.hpp"
#include "table/output/output_log.hpp"
#include "table/refresh/storage.hpp"
#include "feed/consumers/consumer.hpp"
#include "table/refresh/shared.hpp"
#include "table/rollups/freeze.hpp"
#include "table/rollups/rollup.hpp"

extern "C" {
#include "commands/async.h"
#include "utils/json.h"
}

namespace trickle::table {

namespace {

/// Autovacuum sees to the rest. Small tables whose rows all change at each refresh must not count.
bool is_large_change(engine::RowCounts change, int64 rows_before) {
    constexpr int64 min_growth = 1000, min_churn = 50'000;
    return std::abs(change.inserted - change.deleted) >= std::max(min_growth, rows_before / 10) ||
           change.inserted >= std::max(min_churn, rows_before / 2);
}

void update_arrangements(const Definition &definition, const Finished &refresh) {
    Oid table = definition.table;
    bool is_fill = refresh.outcome.action == Action::Reinitialize;
    for (int stage = 0; stage < refresh.activity.size(); stage++) {
        const engine::StageActivity &activity = refresh.activity[stage];
        int64 deltas = activity.rows.inserted + activity.rows.deleted;
        std::optional<Arrangement> found =
            is_fill || activity.changes_in > 0 || deltas > 0 ? find_arrangement(table, stage) : std::nullopt;
        if (!found)
            continue;
        Arrangement &arrangement = *found;
        if (!is_fill && is_large_change(activity.rows, arrangement.rows))
            analyze(definition, arrangement.relation);
        arrangement.latest_refresh = refresh.outcome.refresh_id;
        arrangement.rows += activity.rows.inserted - activity.rows.deleted;
        arrangement.changes_in += activity.changes_in;
        arrangement.deltas_out += deltas;
        arrangement.last_time = static_cast<double>(activity.microseconds) / 1000;
        arrangement.total_time += arrangement.last_time;
        store_arrangement(arrangement);
    }
}

void learn_cost(const Compiled &compiled, State &state, const Finished &refresh) {
    const Outcome &outcome = refresh.outcome;
    double milliseconds = static_cast<double>(GetCurrentTimestamp() - outcome.started_at) / 1000;
    if (outcome.action == Action::Full || outcome.action == Action::Reinitialize)
        state.costs.record_full(source_rows(compiled), milliseconds);
    if (outcome.action != Action::Differential)
        return;
    state.costs.record_differential(outcome.changes_read, milliseconds);
    int64 written = 0;
    for (const engine::StageActivity &stage : refresh.activity)
        written += stage.rows.inserted + stage.rows.deleted;
    if (milliseconds > core::RefreshCosts::min_excess_ms || state.costs.excess_ms != 0)
        state.costs.record_excess({outcome.changes_read, refresh.changed_sources, source_rows(compiled)}, milliseconds,
                                  written);
}

void update_state(const Compiled &compiled, State &state, const Finished &refresh) {
    state.cursor = refresh.frontier;
    state.fingerprint = compiled.fingerprint;
    state.collation_versions = compiled.collation_versions;
    state.own_file = compiled.own_file;
    state.is_restored = false;
    state.identity = feed::Identity::present();
    state.is_polled = compiled.circuit().is_polled();
    state.due_at = refresh.due_at;
    learn_cost(compiled, state, refresh);
}

void notify(const Definition &definition, const Outcome &outcome) {
    StringInfo payload = makeStringInfo();
    appendStringInfoString(payload, "{\"stream_table\": ");
    escape_json(payload, pg::qualified_name(definition.table));
    appendStringInfo(payload,
                     ", \"refresh_id\": " INT64_FORMAT ", \"action\": \"%s\", \"rows_inserted\": " INT64_FORMAT
                     ", \"rows_deleted\": " INT64_FORMAT "}",
                     outcome.refresh_id, action_name(outcome.action), outcome.rows.inserted, outcome.rows.deleted);
    Async_Notify(definition.notify_channel, payload->data);
}

} // namespace

void finalize(const Compiled &compiled, State &state, Finished &refresh, Initiator initiator) {
    pg::wait_point("refresh_applied");
    Oid table = compiled.definition.table;
    Outcome &outcome = refresh.outcome;
    pg::check_invariant("a refresh ends under the table's Refresh lock",
                        [&] { return pg::is_locked(pg::Lock::Refresh, table, ExclusiveLock); });
    if (!refresh.activity.empty())
        outcome.rows = refresh.activity.back().rows;
    outcome.rows += refresh.frozen_rows;
    if (outcome.action != Action::NoData && feeds_rollup(table))
        date_changes(table, origin_of(compiled, state, refresh));
    if (compiled.horizon)
        forget_departures(table, compiled.partitions);

    // The table's own changes are complete, so they go to its feed.
    feed::flush();
    pg::check_invariant("a differential refresh never moves its cursor back", [&] {
        return outcome.action != Action::Differential || !state.cursor || refresh.frontier.includes(*state.cursor);
    });
    feed::store_cursor(table, refresh.frontier);
    move_shared_cursors(compiled, refresh.frontier);
    for (const PartitionChanges::Read &read : refresh.read)
        feed::let_go(read.table, read.bytes);
    for (const Partition &partition :
         outcome.action == Action::Reinitialize || (outcome.action == Action::Full && refresh.read.empty())
             ? compiled.partitions
             : Partitions())
        feed::let_go(partition.table, INT64_MAX);
    record_sources(compiled, state);
    compiled.worked_at = outcome.started_at;

    if (outcome.action == Action::Reinitialize && state.data_snapshot)
        feed::count_reseed(table, outcome.reason);
    state.data_snapshot = refresh.data_snapshot;
    update_state(compiled, state, refresh);
    record_outcome(state, outcome, initiator, nullptr);
    append_batch(compiled.definition, refresh);
    update_arrangements(compiled.definition, refresh);

    if (compiled.definition.notify_channel && outcome.rows.inserted + outcome.rows.deleted > 0)
        notify(compiled.definition, outcome);
    pg::wait_point("refresh_finalized");
}

void finalize_shared(const Compiled &compiled, State &state, Finished &refresh) {
    feed::flush();
    if (!compiled.has_partitions_of(state))
        store_partitions(state, compiled.partitions);
    state.data_snapshot = {refresh.frontier, refresh.outcome.started_at};
    state.refresh_count++;
    update_state(compiled, state, refresh);
    store_state(state);
    refresh.outcome.refresh_id = next_refresh_id();
    refresh.outcome.microseconds = GetCurrentTimestamp() - refresh.outcome.started_at;
    update_arrangements(compiled.definition, refresh);
}

void finalize_history(const Compiled &compiled, State &state, Outcome &outcome) {
    feed::flush();
    // Output batches come only from graphs, so the next one must say that anything may have changed.
    if (OidIsValid(get_log(state.table).delta_relation))
        state.own_file = InvalidOid;
    record_outcome(state, outcome, Initiator::Manual, nullptr);
    if (compiled.definition.notify_channel && outcome.rows.inserted + outcome.rows.deleted > 0)
        notify(compiled.definition, outcome);
}

void record_sources(const Compiled &compiled, State &state) {
    if (!compiled.has_partitions_of(state)) {
        compiled.has_tidied = false;
        store_partitions(state, compiled.partitions);
    }
    tidy_subscriptions(compiled);
}

double source_rows(const Compiled &compiled) {
    double total = 0;
    for (const Partition &partition : compiled.partitions)
        total += estimated_rows(partition.table);
    return total;
}

void tidy_subscriptions(const Compiled &compiled) {
    // Only DDL leaves any, and that has the table planned again.
    if (!std::exchange(compiled.has_tidied, true))
        leave_old_sources(compiled);
}

} // namespace trickle::table
