// How a maintainer brings one result up to date, and when it does so with no change to ask for it.
#include "live/worker/maintainer.hpp"

#include "live/worker/by_key.hpp"
#include "live/subscribers/subscription.hpp"
#include "live/worker/watched_run.hpp"
#include "pg/fence.hpp"
#include "pg/session/process.hpp"
#include "pg/values/json.hpp"

namespace trickle::live {

namespace {

using core::Microseconds;

/// How long a turn goes on repairing.
constexpr Microseconds repair_length = 10 * core::millisecond;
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
        if (is_stalled_ || (entry != due[0] && pg::now() > start + repair_length)) {
            repair_at_ = start;
            return;
        }
        entry->is_resting = false;
        queue_.enqueue(*entry, Requery::Repair);
        requery(*entry, state);
    }
}

void Maintainer::add_routes(Entry &entry, const Bound &bound, const Scope &scope) {
    pg::Vector<Occurrence> places = occurrences_in(bound.query, scope);
    for (const plan::Source &source : plan_->footprint.sources)
        if (source.with_children && plan_->found_tables.contains(source.table)) {
            Pattern any_row{source.table, true, source.columns, nullptr, plan_->footprint.has_row_security};
            places.push_back({any_row, any_row.digest()});
        }
    router_.remove(entry);
    router_.add(entry, places.span());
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
    ErrorData *error = run_watched(definition, result.scope, found_tables, [&] {
        Bound bound = bind(definition, result.scope, result.parameters);
        if ((is_outdated = bound.policy_version != result.policy_version))
            return;
        // A function that a route's value comes from may have been replaced.
        if (entry.links.empty() || done == Requery::Repair)
            add_routes(entry, bound, result.scope);
        if (done == Requery::ByKey)
            done = requery_by_key(definition, result.scope, bound, task.hits, queue_.changes, after);
        if (done != Requery::ByKey)
            after = fetch_rows(definition, result.scope, bound.query);
        check_rows(definition, result.scope, after);
    });
    if (is_outdated)
        return Outcome::Unwanted;

    // An index, or a table that only a function reads, is locked.
    if (error && pg::is_busy(error)) {
        queue_.put_back(entry, done == Requery::ByKey ? Requery::UncertainCoverage : done);
        return Outcome::Blocked;
    }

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
