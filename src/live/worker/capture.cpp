#include "live/worker/capture.hpp"

#include "core/hash.hpp"
#include "feed/consumers/consumer.hpp"
#include "feed/buffers/reader.hpp"
#include "feed/capture/setup.hpp"
#include "feed/consumers/subscribe.hpp"
#include "live/results/result.hpp"
#include "live/subscribers/subscription.hpp"
#include "pg/ddl/events.hpp"
#include "pg/session/locks.hpp"
#include "plan/dependencies/relations.hpp"
#include "table/definition/definition.hpp"
#include "pg/session/roles.hpp"
#include "table/rollups/partitioning.hpp"
#include "live/worker/signals.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
}

namespace trickle::live {

namespace {

const pg::Catalog<State> query_states("live_query", [](State &row, pg::Columns &column) {
    column("name", row.name);
    column("consumer", row.consumer);
    column("found_tables", row.found_tables);
    column("guards", row.guards);
    column("requeries", row.requeries);
    column("polled_for", row.polled_for);
    column("error", row.error);
    column("is_slow", row.is_slow);
    column("relations", row.relations);
    column("layout", row.layout);
});

} // namespace

Oid lock_number(const char *name) {
    return static_cast<Oid>(core::hash_bytes(name));
}

std::optional<State> find_state(const char *name) {
    return query_states.find({name});
}

pg::Vector<State> all_states() {
    return query_states.select({});
}

void store_state(const State &state) {
    pg::check_invariant("a live query's state is written under its Live lock",
                        [&] { return pg::is_locked(pg::Lock::Live, lock_number(state.name), ExclusiveLock); });
    query_states.put(state);
}

State add_state(const Definition &definition) {
    State state{definition.name, feed::add_consumer({InvalidOid, feed::ConsumerKind::Live, InvalidOid, definition.name,
                                                     definition.owner})};
    store_state(state);
    return state;
}

void capture(const Definition &definition, const State &state, const Footprint &footprint) {
    pg::Vector<feed::Interest> interests;
    for (const plan::Source &source : footprint.sources) {
        feed::Method method = table::records_own_changes(source.table) ? feed::Method::Refresh
                                                                       : feed::method_for_new(source.tables.span());
        for (Oid table : source.tables) {
            feed::Interest *interest = std::ranges::lower_bound(interests, table, {}, &feed::Interest::source);
            Bitmapset *columns = pg::set_of(plan::columns_in(source, table).value_or(pg::Vector<int>()));
            if (interest != interests.end() && interest->source == table)
                interest->columns = bms_union(interest->columns, columns);
            else
                interests.insert(static_cast<int>(interest - interests.begin()),
                                 {table, columns, method, table == source.table ? InvalidOid : source.table});
        }
    }
    pg::Vector<Oid> tables;
    for (const feed::Interest &interest : interests)
        tables.push_back(interest.source);
    if (std::optional<feed::Consumer> consumer = feed::find_consumer(state.consumer)) {
        consumer->owner = definition.owner;
        feed::store_consumer(*consumer);
    }
    feed::subscribe(state.consumer, interests.span());
    feed::end_subscriptions(state.consumer, tables.span());
}

uint64 capture_fingerprint(const Footprint &footprint) {
    core::Digest digest;
    for (const plan::Source &source : footprint.sources)
        for (Oid table : source.tables) {
            Relation relation = table_open(table, NoLock);
            for (uint64 part : std::initializer_list<uint64>{source.table, table, pg::file_number(relation),
                                                             feed::capture_stamp(table)})
                digest.add(part);
            for (int column : plan::columns_in(source, table).value_or(pg::Vector<int>())) {
                digest.add(column);
                digest.add(TupleDescAttr(RelationGetDescr(relation), column - 1)->atttypid);
            }
            table_close(relation, NoLock);
        }
    return digest.value();
}

uint64 layout_of(std::span<const Oid> relations) {
    core::Digest digest;
    InvalidateCatalogSnapshot();
    for (Oid relation : relations) {
        pg::each_system_row(RelationRelationId, ClassOidIndexId, Anum_pg_class_oid, relation, nullptr,
                            [&](HeapTuple row) { digest.add(pg::form_of<FormData_pg_class>(row).relfilenode); });
        // A sum, because they come in no order. A child that has left and come back has another version of its row.
        uint64 children = 0;
        pg::each_system_row(InheritsRelationId, InheritsParentIndexId, Anum_pg_inherits_inhparent, relation, nullptr,
                            [&](HeapTuple row) { children += HeapTupleHeaderGetRawXmin(row->t_data); });
        digest.add(children);
    }
    return digest.value() | 1;
}

bool is_unsettled(const State &state) {
    return !state.polled_for && !state.error && state.layout != layout_of(state.relations.span());
}

bool is_behind(const State &state, const core::Frontier &frontier, bool only_guards) {
    std::optional<core::Frontier> cursor = feed::find_cursor(state.consumer);
    return cursor && std::ranges::any_of(feed::subscriptions_of(state.consumer), [&](const feed::Subscription &each) {
               return (!only_guards || state.guards.contains(each.source)) &&
                      feed::has_backlog(each.source, *cursor, frontier);
           });
}

worker::Task task_of(const State &state) {
    return worker::Task(requerying, state.is_slow ? state.consumer : InvalidOid);
}

std::optional<core::Frontier> stored_through(const State &state, const core::Frontier &wanted) {
    if (state.polled_for || state.error || is_unsettled(state))
        return std::nullopt;
    std::optional<core::Frontier> cursor = feed::find_cursor(state.consumer);
    return is_behind(state, wanted, false) ? cursor : wanted;
}

pg::Vector<feed::Report> report_query(const feed::Consumer &consumer) {
    Oid function = find_function(consumer.name);
    if (!OidIsValid(function) || !(pg::may_execute(function, GetUserId()) || pg::has_admin_role(pg::AdminRole::Viewer)))
        return {};
    return feed::report_subscriptions(
        consumer, results_of(consumer.name).empty() ? feed::Demand::None : feed::Demand::Continuous, true);
}

void forget(const char *name) {
    pg::lock(pg::Lock::Live, lock_number(name), ExclusiveLock);
    if (OidIsValid(find_function(name)))
        return;
    std::ranges::for_each(results_of(name), remove_result);
    end_subscriptions_to(name);
    take_notices(name);
    if (std::optional<State> state = find_state(name)) {
        feed::remove_consumer(state->consumer);
        query_states.remove({name});
    }
}

void forget_dropped_queries(Node *) {
    for (const State &state : all_states())
        if (!OidIsValid(find_function(state.name)))
            forget(state.name);
}

} // namespace trickle::live
