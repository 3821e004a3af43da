#include "live/keeper.hpp"

#include "feed/cleanup.hpp"
#include "live/by_key.hpp"
#include "live/quota.hpp"
#include "live/signals.hpp"
#include "live/subscription.hpp"
#include "live/watched_run.hpp"
#include "pg/fence.hpp"
#include "pg/locks.hpp"
#include "pg/process.hpp"
#include "pg/snapshots.hpp"
#include "relay/text.hpp"

namespace trickle::live {

namespace {

using core::Microseconds;

/// How long a turn goes on requerying, after which other queries get theirs, and subscribers what is ready.
constexpr Microseconds turn_length = 50 * core::millisecond, repair_length = 10 * core::millisecond;
/// For what raises no signal: DDL, and a prepared transaction.
constexpr Microseconds look_period = 400 * core::millisecond;
constexpr Microseconds poll_period = core::second, default_repair_interval = 300 * core::second;
constexpr Microseconds max_backoff = 60 * core::second;

void set_problems(State &state, const char *polled_for, const char *error) {
    if (relay::is_same_text(state.polled_for, polled_for) && relay::is_same_text(state.error, error))
        return;
    state.polled_for = polled_for;
    state.error = error;
    store_state(state);
}

} // namespace

Keeper *Keeper::create(const char *name) {
    return pg::in_context(pg::make_context("trickle live query", TopMemoryContext),
                          [&] { return new (palloc(sizeof(Keeper))) Keeper(name); });
}

Keeper::Keeper(const char *name) : name_(pstrdup(name)), queue_(context_) {}

uint32 Keeper::signals() const {
    uint32 sum = Signal::of_query(name_).read();
    for (const plan::Source &source : plan_ ? plan_->footprint.sources : pg::Vector<plan::Source>())
        for (Oid table : source.tables)
            sum += Signal::of_table(table).read();
    return sum;
}

bool Keeper::is_due() {
    uint32 seen = std::exchange(signals_seen_, signals());
    return seen != signals_seen_ || has_work_left() || pg::now() >= look_at_;
}

bool Keeper::has_work_left() const {
    return !is_stalled_ && (!queue_.empty() || routed_ == 0 || pg::now() >= repair_at_);
}

void Keeper::replace(Datum &frontier, const core::Frontier &value) const {
    Datum encoded = feed::frontier_datum(value);
    if (frontier != 0)
        pfree(DatumGetPointer(frontier));
    frontier = pg::in_context(context_, [&] { return datumCopy(encoded, false, -1); });
}

bool Keeper::take_turn() {
    look_at_ = pg::now() + look_period;
    is_stalled_ = true;
    if (!pg::try_lock(pg::Lock::Live, lock_number(name_), ExclusiveLock))
        return true;
    if (!OidIsValid(find_function(name_))) {
        pg::shorten_lock_waits();
        return forget(name_), false;
    }
    std::optional<State> found = find_state(name_);
    State state = found ? *found : add_state(get_definition(name_));
    if (!prepare(state))
        return true;
    is_stalled_ = false;
    if (!captured_ && pg::now() >= recapture_at_ && recapture(state))
        return true;
    // Before the snapshot, which must not be older than any result's own.
    read_notices();
    pg::push_statement_snapshot();
    pg::wait_point("live_snapshot");
    read_changes(state, feed::committed_frontier(GetActiveSnapshot()));

    pg::shorten_lock_waits();
    RequeryCounts before = state.requeries;
    for (Microseconds end = pg::now() + turn_length; !queue_.empty() && !is_stalled_ && pg::now() < end;)
        requery(queue_.front(), state);
    if (queue_.empty())
        queue_.changes.clear();
    repair_some(state);
    PopActiveSnapshot();
    if (state.requeries != before) {
        store_state(state);
        pg::wait_point("live_requeried");
    }
    acknowledge(state);
    return true;
}

/// Locks what the query reads, and has the plan be as the catalogs are. False if that cannot be done now.
bool Keeper::prepare(State &state) {
    for (Oid relation : plan_ ? plan_->footprint.relations : pg::Vector<Oid>())
        if (!ConditionalLockRelationOid(relation, AccessShareLock))
            return false;
    uint64 changes = catalog_changes();
    if (plan_ && plan_->catalog_changes == changes && plan_->found_tables.size() == state.found_tables.size())
        return true;

    MemoryContext context = pg::make_context("trickle live plan");
    Plan *plan = nullptr;
    ErrorData *error = pg::attempt([&] {
        pg::in_context(context, [&] {
            Definition definition = get_definition(name_);
            plan = pg::make<Plan>(context, definition, footprint_of(definition, state.found_tables.span()),
                                  state.found_tables.copy(), access_to(state.found_tables.span()), changes);
        });
    });
    if (error) {
        set_problems(state, state.polled_for, pg::is_busy(error) ? state.error : error->message);
        return false;
    }
    bool is_same = plan_ && captured_ == capture_fingerprint(plan->footprint) &&
                   plan_->definition.function == plan->definition.function &&
                   plan_->definition.fingerprint == plan->definition.fingerprint &&
                   plan_->definition.owner == plan->definition.owner &&
                   plan_->found_tables.size() == plan->found_tables.size() &&
                   relay::is_same_text(plan_->footprint.polled_for, plan->footprint.polled_for);
    if (plan_ && plan_->access != plan->access && plan_->found_tables.size() == plan->found_tables.size()) {
        queue_.enqueue_all(Requery::UncertainCoverage);
        queue_.each([](Entry &entry) { entry.is_replay_suspect = true; });
    }
    if (!std::ranges::equal(state.guards, plan->footprint.guards)) {
        state.guards = plan->footprint.guards;
        store_state(state);
    }
    MemoryContextSetParent(context, context_);
    if (Plan *old = std::exchange(plan_, plan))
        MemoryContextDelete(old->context);
    else
        for (int64 id : results_of(name_))
            queue_.enqueue(queue_.add(id), Requery::UncertainCoverage);
    if (!is_same && captured_)
        lose_track();
    // It may have been a GRANT.
    queue_.each([&](Entry &entry) { entry.is_denied ? queue_.enqueue(entry, Requery::Repair) : void(); });
    return true;
}

void Keeper::lose_track() {
    captured_.reset();
    queue_.enqueue_all(Requery::UncertainCoverage);
}

/// Returns whether it has, in which case writers wait for this transaction to end.
bool Keeper::recapture(State &state) {
    ErrorData *error = pg::attempt([&] {
        pg::shorten_lock_waits();
        capture(plan_->definition, state, plan_->footprint);
    });
    recapture_at_ = pg::now() + (error ? poll_period : poll_period / 10);
    set_problems(state, error ? "a table whose capture could not be set up yet" : plan_->footprint.polled_for,
                 error ? error->message : nullptr);
    if (error)
        return false;
    captured_ = capture_fingerprint(plan_->footprint);
    if (routed_ != 0)
        pfree(DatumGetPointer(std::exchange(routed_, 0)));
    queue_.each([&](Entry &entry) { router_.remove(entry); });
    return true;
}

void Keeper::read_notices() {
    for (Datum identity : take_notices(name_)) {
        bool is_wanted = has_subscription(identity);
        for (const Result &result : results_with(identity))
            if (!std::exchange(is_wanted, false))
                drop_result(result.id);
            // Its session has made it under a snapshot of its own, which the feed may have been read past since.
            else if (!queue_.find(result.id))
                queue_.enqueue(queue_.add(result.id), Requery::NewSubscription);
    }
}

void Keeper::drop_result(int64 id) {
    remove_result(id);
    add_news(id);
    if (Entry *entry = queue_.find(id)) {
        router_.remove(*entry);
        queue_.remove(*entry);
    }
}

void Keeper::read_changes(const State &state, const core::Frontier &to) {
    if (routed_ == 0) {
        queue_.enqueue_all(Requery::UncertainCoverage);
        has_unacknowledged_ = true;
        // A cursor that has been cut off keeps nothing, not even what follows this snapshot.
        if (!std::ranges::all_of(feed::subscriptions_of(state.consumer).span(),
                                 [](const auto &each) { return feed::live_cursor(each).has_value(); })) {
            feed::store_cursor(state.consumer, to);
            awaited_ticket_.reset();
        }
    } else if (captured_ && !route_changes(feed::frontier_from(routed_), to)) {
        lose_track();
    }
    replace(routed_, to);
    queue_.bound_changes();
    if (has_unacknowledged_ && !awaited_ticket_) {
        has_unacknowledged_ = false;
        awaited_ticket_ = queue_.last_ticket();
        replace(to_acknowledge_, to);
    }
}

/// False if some are lost.
bool Keeper::route_changes(const core::Frontier &from, const core::Frontier &to) {
    for (const plan::Source &source : plan_->footprint.sources)
        for (Oid table : source.tables) {
            std::optional<feed::Reader> reader;
            if (pg::attempt([&] { reader.emplace(table, from, to); }))
                return false;
            if (reader->backlog().batches == 0)
                continue;
            has_unacknowledged_ = true;
            source_being_read_ = &source;
            kind_for_hits_ = !plan_->definition.is_graph()            ? Requery::Change
                             : reader->backlog().has_two_phase_commit ? Requery::TwoPhaseCommit
                             : plan_->footprint.polled_for            ? Requery::UncertainCoverage
                                                                      : Requery::ByKey;
            if (!router_.route(source, table, *reader, *this))
                queue_.enqueue_all(Requery::UncertainCoverage);
        }
    return true;
}

void Keeper::on_new_row(std::span<const Form_pg_attribute> columns, const Datum *values, const bool *nulls) {
    if (kind_for_hits_ == Requery::ByKey)
        queue_.changes.add(*source_being_read_, columns, values, nulls);
}

void Keeper::on_hit(Watcher &watcher, const Pattern &pattern, const Hit &hit) {
    auto &entry = static_cast<Entry &>(watcher);
    entry.is_replay_suspect |= pattern.is_guard;
    queue_.enqueue(entry, kind_for_hits_, &hit);
}

void Keeper::acknowledge(const State &state) {
    if (!awaited_ticket_ || !queue_.has_served(*awaited_ticket_))
        return;
    awaited_ticket_.reset();
    feed::store_cursor(state.consumer, feed::frontier_from(to_acknowledge_));
    for (const plan::Source &source : plan_->footprint.sources)
        std::ranges::for_each(source.tables, feed::clean_up);
}

void Keeper::repair_some(State &state) {
    if (pg::now() < repair_at_)
        return;
    Microseconds start = pg::now();
    pg::Vector<Entry *> due;
    repair_at_ = start + default_repair_interval;
    queue_.each([&](Entry &entry) {
        if (entry.due)
            return;
        entry.repair_at <= start ? void(due.push_back(&entry))
                                 : void(repair_at_ = std::min(repair_at_, entry.repair_at));
    });
    std::ranges::sort(due, {}, &Entry::repair_at);
    for (Entry *entry : due) {
        if (is_stalled_ || pg::now() > start + repair_length) {
            repair_at_ = start;
            return;
        }
        entry->is_resting = false;
        queue_.enqueue(*entry, Requery::Repair);
        requery(*entry, state);
    }
}

void Keeper::add_routes(Entry &entry, const Bound &bound, const Scope &scope) {
    pg::Vector<Occurrence> places = occurrences_in(bound.query, scope);
    for (const plan::Source &source : plan_->footprint.sources)
        if (source.with_children && plan_->found_tables.contains(source.table)) {
            Pattern any_row{source.table, true, source.columns, nullptr, plan_->footprint.has_row_security};
            places.push_back({any_row, any_row.digest()});
        }
    router_.remove(entry);
    router_.add(entry, places.span());
}

void Keeper::requery(Entry &entry, State &state) {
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

Keeper::Outcome Keeper::bring_up_to_date(Entry &entry, RequeryCounts &counts, pg::Vector<Oid> &found_tables) {
    const Definition &definition = plan_->definition;
    Queue::Task task = queue_.take(entry);
    std::optional<Result> stored = find_result(entry.id);
    if (!stored || !SearchSysCacheExists1(AUTHOID, stored->scope.role) ||
        (task.kind == Requery::Repair && !has_subscription(stored->identity)))
        return Outcome::Unwanted;
    Result &result = *stored;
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
    bool has_news = error ? !relay::is_same_text(result.error, error->message)
                          : replace_rows(result, before, after) || result.error;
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

void Keeper::schedule_repair(Entry &entry, const ErrorData *error) {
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

void Keeper::add_news(int64 result) {
    pg::in_context(context_, [&] { news_.push_back(result); });
}

bool Keeper::announce() {
    for (int64 id : news_)
        Signal::of_result(id).raise();
    bool has_any = !news_.empty();
    news_.truncate(0);
    return has_any;
}

} // namespace trickle::live
