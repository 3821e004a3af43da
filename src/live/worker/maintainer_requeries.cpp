// How a maintainer brings one result up to date, and when it does so with no change to ask for it.
#include "live/worker/maintainer.hpp"

#include "live/worker/by_key.hpp"
#include "live/subscribers/subscription.hpp"
#include "live/worker/watched_run.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "pg/values/json.hpp"

namespace trickle::live {

namespace {

using core::Microseconds;

/// How long a turn goes on repairing.
constexpr Microseconds repair_length = 10 * core::millisecond;
/// A requery that takes longer is slow. The task that most live queries share cuts it short, and hands its query over
/// once that has happened a few times in a row.
constexpr int quick_milliseconds = 25, max_overruns = 3;
constexpr Microseconds least_stay = 10 * core::second;
constexpr Microseconds default_repair_interval = 300 * core::second, max_backoff = 60 * core::second;

} // namespace

void Maintainer::repair_some(State &state) {
    if (pg::now() < repair_at_)
        return;
    Microseconds start = pg::now();
    pg::Vector<Entry *> due;
    repair_at_ = start + default_repair_interval;
    queue_.each([&](Entry &entry) {
        if (entry.due)
            return;
        if (entry.repair_at <= start)
            due.push_back(&entry);
        else
            repair_at_ = std::min(repair_at_, entry.repair_at);
    });
    std::ranges::sort(due, {}, &Entry::repair_at);
    for (Entry *entry : due) {
        // The first in any case, since finding them may have taken all the time.
        if (is_stalled_ || overruns_ > 0 || (entry != due[0] && pg::now() > start + repair_length)) {
            repair_at_ = start;
            return;
        }
        entry->is_resting = false;
        queue_.enqueue(*entry, Requery::Repair);
        requery(*entry, state);
    }
}

void Maintainer::add_routes(Entry &entry, const Bound &bound, const Scope &scope) {
    bool may_compute = !plan_->definition.is_graph() && !plan_->footprint.polled_for;
    pg::Vector<Occurrence> places =
        occurrences_in(bound.query, scope, may_compute ? &entry.has_computed_routes : nullptr);
    for (const plan::Source &source : plan_->footprint.sources)
        if (source.with_children && plan_->found_tables.contains(source.table)) {
            Pattern any_row{source.table, true, source.columns, nullptr, plan_->footprint.has_row_security, true};
            places.push_back({any_row, any_row.digest()});
        }
    router_.remove(entry);
    router_.add(entry, places.span());
    entry.has_stale_routes = false;
}

bool Maintainer::belongs_elsewhere() const {
    if (!is_slow_ || pg::now() < slow_at_ + least_stay)
        return overruns_ >= max_overruns;
    bool is_quick = queue_.empty();
    queue_.each([&](const Entry &entry) { is_quick &= !entry.is_slow; });
    return is_quick;
}

void Maintainer::requery(Entry &entry, State &state) {
    MemoryContext scratch = pg::make_context("trickle requery");
    int64 id = entry.id;
    pg::Vector<Oid> found;
    Outcome outcome = pg::in_context(scratch, [&] { return bring_up_to_date(entry, state.requeries, found); });
    for (Oid table : found)
        state.found_tables.intern(table);
    MemoryContextDelete(scratch);
    if (outcome == Outcome::Unwanted)
        drop_result(id);
    else if (outcome == Outcome::News)
        add_news(id);
    is_stalled_ = outcome == Outcome::Blocked;
}

Maintainer::Outcome Maintainer::bring_up_to_date(Entry &entry, RequeryCounts &counts, pg::Vector<Oid> &found_tables) {
    const Definition &definition = plan_->definition;
    Queue::Task task = queue_.take(entry);
    std::optional<Result> stored = find_result(entry.id);
    if (!stored || !SearchSysCacheExists1(AUTHOID, stored->scope.role) ||
        (task.kind == Requery::Repair && !has_subscription(stored->identity)))
        return Outcome::Unwanted;
    Result &result = *stored;
    entry.role = result.scope.role;
    Requery done = result.requeries.empty()                      ? Requery::NewSubscription
                   : task.kind == Requery::ByKey && result.error ? Requery::UncertainCoverage
                                                                 : task.kind;
    Rows before = rows_of(result.id), after = before;
    bool is_outdated = false;
    bool may_be_cut_short = !is_slow_ && definition.timeout_milliseconds > quick_milliseconds;
    int timeout = may_be_cut_short ? quick_milliseconds : definition.timeout_milliseconds;
    Microseconds start = pg::now();
    ErrorData *error = run_watched(definition, result.scope, timeout, found_tables, [&] {
        Bound bound = bind(definition, result.scope, result.parameters);
        if ((is_outdated = bound.policy_version != result.policy_version))
            return;
        // A function that a route's value comes from may have been replaced.
        if (entry.links.empty() || done == Requery::Repair || (entry.has_computed_routes && entry.has_stale_routes))
            add_routes(entry, bound, result.scope);
        if (done == Requery::ByKey)
            done = requery_by_key(definition, result.scope, bound, task.hits.span(), queue_.changes, after);
        if (done != Requery::ByKey)
            after = fetch_rows(definition, result.scope, bound.query);
        check_rows(definition, result.scope, after);
    });
    if (is_outdated)
        return Outcome::Unwanted;

    // Half as much, so that a query near the bound does not go back and forth.
    bool is_slow = pg::now() - start > quick_milliseconds * core::millisecond / 2;
    slow_at_ = is_slow ? pg::now() : slow_at_;
    // Another task would begin with a full requery.
    entry.is_slow = is_slow || (entry.is_slow && done == Requery::ByKey);
    bool is_cut_short = may_be_cut_short && error && error->sqlerrcode == pg::requery_timed_out;
    overruns_ = is_cut_short ? overruns_ + 1 : 0;
    // Or an index, or a table that only a function reads, is locked.
    if (is_cut_short || (error && pg::is_busy(error))) {
        queue_.put_back(entry, {done, task.hits});
        pg::wait_point("live_put_back");
        return is_cut_short ? Outcome::CutShort : Outcome::Blocked;
    }

    result.frontier = error ? result.frontier : frontier_;
    int64 last_head = result.head;
    bool has_news =
        error ? !pg::is_same_text(result.error, error->message) : replace_rows(result, before, after) || result.error;
    // With no telling what has changed, a row that goes may be one that a policy's table has taken away.
    bool is_blind = done == Requery::UncertainCoverage || done == Requery::Repair;
    if (std::exchange(entry.is_replay_suspect, false) ||
        (is_blind && result.head != last_head && plan_->footprint.has_row_security))
        trim_replay(result, last_head, 0, 0);
    if (int64 oldest = result.oldest; result.head != last_head) {
        trim_replay(result, last_head, definition.replay_events, size_quota(result.scope.role));
        result.overflows += result.oldest != oldest;
    }
    has_news |= std::exchange(result.access, plan_->access) != plan_->access;
    result.error_code = error ? error->sqlerrcode : 0;
    result.error = error ? error->message : nullptr;
    result.requeries[done]++;
    counts[done]++;
    store_result(result);
    if (error || done != Requery::ByKey)
        schedule_repair(entry, error);
    repair_at_ = std::min(repair_at_, entry.repair_at);
    return has_news ? Outcome::News : Outcome::Same;
}

void Maintainer::schedule_repair(Entry &entry, const ErrorData *error) {
    const Definition &definition = plan_->definition;
    entry.is_denied = error && error->sqlerrcode == ERRCODE_INSUFFICIENT_PRIVILEGE;
    entry.is_resting = error && error->sqlerrcode == pg::requery_timed_out;
    entry.backoff = error ? std::clamp(2 * entry.backoff, poll_period, max_backoff) : 0;
    Microseconds interval =
        !captured_
            ? poll_period
            : definition.repair_interval.value_or(plan_->footprint.polled_for ? poll_period : default_repair_interval);
    // One that keeps timing out gets a tenth of the worker at most.
    if (error)
        interval = entry.is_resting ? std::max(entry.backoff, core::millisecond * 9 * definition.timeout_milliseconds)
                                    : entry.backoff;
    entry.repair_at = pg::now() + interval;
}

} // namespace trickle::live
