#include "table/refresh/shared.hpp"

#include "engine/storage/arrangement.hpp"
#include "feed/capture/pending.hpp"
#include "feed/capture/setup.hpp"
#include "feed/consumers/subscribe.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/snapshots.hpp"
#include "table/refresh/review.hpp"

namespace trickle::table {

namespace {

/// A stream table that has a stage with this digest, or the shared arrangement of one.
struct Holder {
    Oid relation;
    uint64 digest;
    bool is_shared;
};

const pg::Catalog<Holder> holders("stage_holder", [](Holder &row, pg::Columns &column) {
    column("relation", row.relation);
    column("digest", row.digest);
    column("is_shared", row.is_shared);
});
const auto holders_by_digest = holders.by("stage_holder_by_digest");

pg::Vector<Oid> holders_of(uint64 digest, bool is_shared) {
    pg::Vector<Oid> relations;
    for (const Holder &holder : holders_by_digest.select({digest, is_shared}))
        relations.push_back(holder.relation);
    return relations;
}

pg::Vector<Oid> peers_of(Oid table, uint64 digest) {
    pg::Vector<Oid> peers = holders_of(digest, false);
    peers.keep_if([&](Oid peer) { return peer != table; });
    return peers;
}

/// Whether the active snapshot shows its latest rows, and is not behind its cursor.
bool is_in_sight(Oid relation) {
    pg::see_own_writes();
    State latest = get_state(relation);
    std::optional<State> seen = find_state(relation, GetActiveSnapshot());
    return seen && seen->refresh_count == latest.refresh_count && latest.cursor &&
           feed::current_frontier().includes(*latest.cursor);
}

/// Returns false if its stages have failed.
bool advance(Compiled &shared, std::optional<Demand> demand, const Graph *graph, Initiator initiator) {
    State state = get_state(shared.definition.table);
    if (IsolationUsesXactSnapshot() && !is_in_sight(state.table))
        pg::snapshot_too_old(
            "A stream table that shares state with this one was refreshed after this snapshot was taken.");
    if (const char *reason = shared.reason_to_reinitialize(state))
        demand = {Action::Reinitialize, reason};
    Finished refresh = update(shared, state, demand, graph, initiator, false);
    if (refresh.has_failed)
        return false;
    if (refresh.outcome.action != Action::NoData) {
        finalize_shared(shared, state, refresh);
        if (initiator != Initiator::Writer && !(graph && graph->forbids_full))
            review_tuning(shared, state, refresh);
    }
    return true;
}

Oid make_arrangement(const Compiled &compiled, const plan::Shareable &shareable) {
    plan::Stage rows = {plan::Stage::Kind::Linear, 0, shareable.stage->columns};
    Oid relation = engine::create_arrangement(rows, compiled.definition.table);
    pg::lock(pg::Lock::Refresh, relation, ExclusiveLock);
    holders.put({relation, shareable.digest, true});
    store_state({.table = relation, .tuning = {nullptr, get_state(compiled.definition.table).tuning.costly_tables}});
    // They join it at their next refresh.
    for (Oid peer : peers_of(compiled.definition.table, shareable.digest))
        if (pg::exists(peer))
            CacheInvalidateRelcacheByRelid(peer);
    return relation;
}

/// The Feed lock keeps its last subscriber from dropping it.
bool can_join(Oid relation) {
    return pg::try_lock(pg::Lock::Refresh, relation, ExclusiveLock) &&
           pg::try_lock(pg::Lock::Feed, relation, ShareLock) && holders.has({relation}) && is_in_sight(relation);
}

void drop_if_unused(Oid relation) {
    if (!feed::subscriptions_to(relation).empty())
        return;
    if (std::optional<feed::Source> source = feed::find_source(relation))
        feed::remove_capture(*source);
    holders.remove({relation});
    remove_records(relation);
    pg::drop_relation(relation);
}

} // namespace

bool is_shared_arrangement(Oid relation) {
    return get_rel_namespace(relation) == pg::store_schema_oid();
}

pg::Vector<Oid> shared_arrangements(uint64 digest) {
    return holders_of(digest, true);
}

void offer_stages(const Compiled &compiled) {
    holders.remove({compiled.definition.table});
    for (uint64 digest : compiled.shareable)
        holders.put({compiled.definition.table, digest, false});
}

bool may_share(const Compiled &compiled) {
    auto has_peers = [&](uint64 digest) { return !peers_of(compiled.definition.table, digest).empty(); };
    return !compiled.subscriber && std::ranges::any_of(compiled.shareable, has_peers) &&
           plan::is_large(compiled.circuit());
}

Oid share(const Compiled &compiled, const plan::Circuit &circuit, const plan::Shareable &shareable) {
    Oid table = compiled.definition.table;
    if (peers_of(table, shareable.digest).empty())
        return InvalidOid;
    pg::Vector<Oid> existing = shared_arrangements(shareable.digest);
    for (const Compiled *shared : compiled.shared)
        if (existing.contains(shared->definition.table))
            return shared->definition.table;
    core::Frontier frontier = feed::current_frontier();
    // An old snapshot may not show the arrangement's rows, and its feed would begin too late for one.
    if (IsolationUsesXactSnapshot() || !plan::is_large(circuit) || (!existing.empty() && !can_join(existing[0])))
        return InvalidOid;

    Oid relation = InvalidOid;
    ErrorData *error = pg::attempt([&] {
        relation = existing.empty() ? make_arrangement(compiled, shareable) : existing[0];
        if (!advance(*plan_shared(compiled, relation, shareable.digest), {}, nullptr, Initiator::Writer))
            ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION), errmsg_internal("a shared stage has failed"));
        engine::index_for_joins(circuit, *shareable.stage, relation);
        feed::Interest interest = {relation, bms_add_range(nullptr, 1, shareable.stage->columns.size()),
                                   feed::Method::Refresh};
        feed::subscribe(table, {&interest, 1});
        // The router knows nothing of the arrangement's cursor.
        for (feed::Subscription subscription : feed::subscriptions_of(table))
            if (!std::exchange(subscription.route, {}).empty())
                feed::store_subscription(subscription);
        if (existing.empty())
            feed::start_retention(relation, frontier);
    });
    if (error && !may_be_phantom(error) && error->sqlerrcode != pg::history_lost &&
        error->sqlerrcode != pg::feed_corrupt)
        ReThrowError(error);
    compiled.has_tidied = false;
    return error ? InvalidOid : relation;
}

bool update_shared(const Compiled &compiled, std::optional<Demand> demand, const Graph *graph, Initiator initiator) {
    bool is_sound = true;
    for (Compiled *shared : compiled.shared) {
        Oid relation = shared->definition.table;
        // Another table of the same refresh may have rebuilt it.
        if (!compiled.is_current || !shared->is_current)
            shared = plan_shared(compiled, relation, shared->shareable[0]);
        if (holders.has({relation}) && advance(*shared, demand, graph, initiator))
            continue;
        holders.remove({relation});
        CacheInvalidateRelcacheByRelid(relation);
        is_sound = false;
    }
    return is_sound;
}

void move_shared_cursors(const Compiled &compiled, const core::Frontier &frontier) {
    for (const plan::Source &source : compiled.circuit().sources)
        if (source.is_shared) {
            State state = get_state(source.table);
            state.cursor = frontier;
            store_state(state);
        }
}

void end_subscriptions(Oid table, std::span<const Oid> except) {
    pg::Vector<feed::Subscription> old = feed::subscriptions_of(table);
    feed::end_subscriptions(table, except);
    for (const feed::Subscription &subscription : old)
        if (!std::ranges::binary_search(except, subscription.source) && is_shared_arrangement(subscription.source))
            drop_if_unused(subscription.source);
}

void stop_sharing(Oid table) {
    pg::Vector<Oid> kept;
    for (const feed::Subscription &subscription : feed::subscriptions_of(table))
        if (!is_shared_arrangement(subscription.source))
            kept.push_back(subscription.source);
    std::ranges::sort(kept);
    end_subscriptions(table, kept.span());
    holders.remove({table});
}

} // namespace trickle::table
