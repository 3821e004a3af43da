#include "live/worker/maintainer.hpp"

#include "feed/consumers/cleanup.hpp"
#include "live/worker/signals.hpp"
#include "live/subscribers/subscription.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "pg/session/snapshots.hpp"
#include "pg/values/json.hpp"

namespace trickle::live {

namespace {

using core::Microseconds;

/// How long a turn goes on requerying, after which other queries get theirs, and subscribers what is ready.
constexpr Microseconds turn_length = 10 * core::millisecond;
/// For what raises no signal: DDL, and a prepared transaction.
constexpr Microseconds look_period = 400 * core::millisecond;

void set_problems(State &state, const char *polled_for, const char *error) {
    if (pg::is_same_text(state.polled_for, polled_for) && pg::is_same_text(state.error, error))
        return;
    state.polled_for = polled_for;
    state.error = error;
    store_state(state);
}

} // namespace

Maintainer *Maintainer::create(const char *name, bool is_slow) {
    return pg::in_context(pg::make_context("trickle live query"),
                          [&] { return new (palloc(sizeof(Maintainer))) Maintainer(name, is_slow); });
}

Maintainer::Maintainer(const char *name, bool is_slow) : name_(pstrdup(name)), is_slow_(is_slow), queue_(context_) {}

uint32 Maintainer::signals() const {
    uint32 sum = Signal::of_query(name_).read();
    for (const plan::Source &source : plan_ ? plan_->footprint.sources : pg::Vector<plan::Source>())
        for (Oid table : source.tables)
            sum += Signal::of_table(table).read();
    return sum;
}

bool Maintainer::is_due() {
    uint32 seen = std::exchange(signals_seen_, signals());
    return seen != signals_seen_ || has_work_left() || pg::now() >= look_at_;
}

bool Maintainer::has_work_left() const {
    return !is_stalled_ && (!queue_.empty() || routed_ == 0 || look_at_ == 0 || pg::now() >= repair_at_);
}

void Maintainer::replace(Datum &frontier, const core::Frontier &value) const {
    Datum encoded = feed::frontier_datum(value);
    if (frontier != 0)
        pfree(DatumGetPointer(frontier));
    frontier = pg::in_context(context_, [&] { return datumCopy(encoded, false, -1); });
}

bool Maintainer::begin_turn() {
    bool is_alone = !is_settled();
    look_at_ = pg::now() + look_period;
    is_stalled_ = true;
    if (!pg::try_lock(pg::Lock::Live, lock_number(name_), ExclusiveLock))
        return false;
    if ((is_over_ = !OidIsValid(find_function(name_))))
        return forget(name_), false;
    std::optional<State> found = find_state(name_);
    state_ = found ? *found : add_state(get_definition(name_));
    if ((is_over_ = state_.is_slow != is_slow_) || !prepare(state_))
        return false;
    is_stalled_ = false;
    if (!captured_ && !is_alone)
        return look_at_ = 0, false;
    if (!captured_ && pg::now() >= recapture_at_ && recapture(state_))
        return false;
    // Before the snapshot, which must not be older than any result's own.
    read_notices();
    return true;
}

void Maintainer::take_turn() {
    frontier_ = feed::committed_frontier(GetActiveSnapshot());
    read_changes(state_, frontier_);
    counts_before_ = state_.requeries;
    for (Microseconds end = pg::now() + turn_length; !queue_.empty() && !is_stalled_;) {
        requery(queue_.front(), state_);
        if (pg::now() >= end)
            break;
    }
    if (queue_.empty())
        queue_.changes.clear();
    repair_some(state_);
}

void Maintainer::end_turn() {
    if (state_.layout != 0 && (!captured_ || has_found_tables(state_))) {
        state_.layout = 0;
        store_state(state_);
    }
    if ((is_over_ = belongs_elsewhere())) {
        state_.is_slow = !is_slow_;
        task_of(state_).summon_at_commit();
    }
    if (state_.requeries != counts_before_ || is_over_)
        store_state(state_);
    if (state_.requeries != counts_before_)
        pg::wait_point("live_requeried");
    acknowledge(state_);
}

/// Locks what the query reads, and has the plan be as the catalogs are. False if that cannot be done now.
bool Maintainer::prepare(State &state) {
    for (Oid relation : plan_ ? plan_->footprint.relations : pg::Vector<Oid>())
        if (!ConditionalLockRelationOid(relation, AccessShareLock))
            return false;
    uint64 changes = catalog_changes();
    if (plan_ && plan_->catalog_changes == changes && !has_found_tables(state))
        return true;

    MemoryContext context = pg::make_context("trickle live plan");
    Plan *plan = nullptr;
    ErrorData *error = pg::attempt([&] {
        pg::in_context(context, [&] {
            Definition definition = get_definition(name_);
            Footprint footprint = footprint_of(definition, state.found_tables.span());
            plan = pg::make<Plan>(context, definition, footprint, state.found_tables.copy(),
                                  access_to(state.found_tables.span()),
                                  footprint.polled_for ? 0 : layout_of(footprint.relations.span()), changes);
        });
    });
    if (error) {
        set_problems(state, state.polled_for, pg::is_busy(error) ? state.error : error->message);
        return false;
    }
    bool is_same = plan_ && captured_ == capture_fingerprint(plan->footprint) && plan_->layout == plan->layout &&
                   plan_->definition.function == plan->definition.function &&
                   plan_->definition.fingerprint == plan->definition.fingerprint &&
                   plan_->definition.owner == plan->definition.owner &&
                   plan_->found_tables.size() == plan->found_tables.size() &&
                   pg::is_same_text(plan_->footprint.polled_for, plan->footprint.polled_for);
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
    // Otherwise setting up the capture sees to it.
    if (captured_)
        set_problems(state, state.polled_for, nullptr);
    // It may have been a GRANT, or a DROP ROLE.
    queue_.each([&](Entry &entry) {
        if (entry.is_denied || (OidIsValid(entry.role) && !SearchSysCacheExists1(AUTHOID, entry.role)))
            queue_.enqueue(entry, Requery::Repair);
    });
    return true;
}

void Maintainer::lose_track() {
    captured_.reset();
    will_settle_ = false;
    queue_.enqueue_all(Requery::UncertainCoverage);
}

/// Returns whether it has, in which case writers wait for this transaction to end.
bool Maintainer::recapture(State &state) {
    ErrorData *error = pg::attempt([&] { capture(plan_->definition, state, plan_->footprint); });
    recapture_at_ = pg::now() + (error ? poll_period : poll_period / 10);
    set_problems(state, error ? "a table whose capture could not be set up yet" : plan_->footprint.polled_for,
                 error ? error->message : nullptr);
    if (error)
        return false;
    captured_ = capture_fingerprint(plan_->footprint);
    state.relations = plan_->footprint.relations;
    state.layout = 0;
    store_state(state);
    if (routed_ != 0)
        pfree(DatumGetPointer(std::exchange(routed_, 0)));
    queue_.each([&](Entry &entry) { router_.remove(entry); });
    return true;
}

void Maintainer::read_notices() {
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

void Maintainer::drop_result(int64 id) {
    remove_result(id);
    add_news(id);
    if (Entry *entry = queue_.find(id)) {
        router_.remove(*entry);
        queue_.remove(*entry);
    }
}

void Maintainer::read_changes(const State &state, const core::Frontier &to) {
    if (routed_ == 0) {
        queue_.enqueue_all(Requery::UncertainCoverage);
        has_unacknowledged_ = true;
        // A cursor that has been cut off keeps nothing, not even what follows this snapshot.
        if (!std::ranges::all_of(feed::subscriptions_of(state.consumer).span(),
                                 [](const auto &each) { return feed::live_cursor(each).has_value(); })) {
            feed::store_cursor(state.consumer, to);
            feed::count_reseed(state.consumer, "the feed no longer had its next changes");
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
        will_settle_ = captured_.has_value();
    }
}

/// False if some are lost.
bool Maintainer::route_changes(const core::Frontier &from, const core::Frontier &to) {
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

void Maintainer::on_new_row(std::span<const Form_pg_attribute> columns, const Datum *values, const bool *nulls) {
    if (kind_for_hits_ == Requery::ByKey)
        queue_.changes.add(*source_being_read_, columns, values, nulls);
}

void Maintainer::on_hit(Watcher &watcher, const Pattern &pattern, const Hit &hit) {
    auto &entry = static_cast<Entry &>(watcher);
    entry.is_replay_suspect |= pattern.is_guard;
    entry.has_stale_routes |= pattern.may_choose_routes;
    queue_.enqueue(entry, kind_for_hits_, &hit);
}

void Maintainer::acknowledge(State &state) {
    if (!awaited_ticket_ || !queue_.has_served(*awaited_ticket_))
        return;
    awaited_ticket_.reset();
    feed::store_cursor(state.consumer, feed::frontier_from(to_acknowledge_));
    if (will_settle_ && state.layout != plan_->layout && !has_found_tables(state)) {
        state.layout = plan_->layout;
        store_state(state);
    }
    // What has been routed meanwhile must not wait for another write.
    look_at_ = has_unacknowledged_ ? 0 : look_at_;
    for (const plan::Source &source : plan_->footprint.sources)
        std::ranges::for_each(source.tables, feed::clean_up);
}

void Maintainer::add_news(int64 result) {
    pg::in_context(context_, [&] { news_.push_back(result); });
}

bool Maintainer::announce() {
    for (int64 id : news_)
        Signal::of_result(id).raise();
    bool has_any = !news_.empty();
    if (has_any)
        Signal::of_any_result().raise();
    news_.truncate(0);
    return has_any;
}

} // namespace trickle::live
