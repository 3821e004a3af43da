#include "live/capture.hpp"

#include "core/hash.hpp"
#include "feed/followers.hpp"
#include "feed/reader.hpp"
#include "feed/setup.hpp"
#include "feed/subscribe.hpp"
#include "live/result.hpp"
#include "live/subscription.hpp"
#include "pg/events.hpp"
#include "pg/locks.hpp"
#include "plan/family.hpp"
#include "table/definition.hpp"

namespace trickle::live {

namespace {

constexpr pg::Catalog query_states("live_query");

State state_from(const pg::Row &row) {
    return {row.string(0),
            row.oid(1),
            pg::oid_array_items(row[2]),
            pg::oid_array_items(row[3]),
            RequeryCounts::from(row[4]),
            row.string(5),
            row.string(6)};
}

const char *description_of(const Definition &definition) {
    return psprintf("live query \"%s\"", definition.name);
}

} // namespace

Oid lock_number(const char *name) {
    return static_cast<Oid>(core::hash_bytes(name));
}

std::optional<State> find_state(const char *name) {
    std::optional<pg::Row> row = query_states.find({CStringGetTextDatum(name)});
    return row ? std::optional(state_from(*row)) : std::nullopt;
}

pg::Vector<State> all_states() {
    pg::Vector<State> all;
    for (const pg::Row &row : query_states.select({}))
        all.push_back(state_from(row));
    return all;
}

void store_state(const State &state) {
    query_states.put({CStringGetTextDatum(state.name)},
                     {CStringGetTextDatum(state.name), state.consumer, pg::oid_array(state.found_tables.span()),
                      pg::oid_array(state.guards.span()), state.requeries.datum(), pg::text_or_null(state.polled_for),
                      pg::text_or_null(state.error)});
}

State add_state(const Definition &definition) {
    State state{definition.name, feed::add_follower(InvalidOid, definition.owner, description_of(definition))};
    store_state(state);
    return state;
}

void capture(const Definition &definition, const State &state, const Footprint &footprint) {
    pg::Vector<feed::Interest> interests;
    for (const plan::Source &source : footprint.sources) {
        feed::Method method =
            table::find_definition(source.table) ? feed::Method::Refresh : feed::method_for_new(source.tables.span());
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
    feed::store_follower({state.consumer, InvalidOid, definition.owner, description_of(definition)});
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

bool is_behind(const State &state, const core::Frontier &frontier, bool only_guards) {
    std::optional<core::Frontier> cursor = feed::find_cursor(state.consumer);
    return cursor && std::ranges::any_of(feed::subscriptions_of(state.consumer), [&](const feed::Subscription &each) {
               return (!only_guards || state.guards.contains(each.source)) &&
                      feed::has_backlog(each.source, *cursor, frontier);
           });
}

void forget(const char *name) {
    pg::lock(pg::Lock::Live, lock_number(name), ExclusiveLock);
    if (OidIsValid(find_function(name)))
        return;
    std::ranges::for_each(results_of(name), remove_result);
    end_subscriptions_to(name);
    take_notices(name);
    if (std::optional<State> state = find_state(name)) {
        feed::unsubscribe(state->consumer);
        feed::remove_follower(state->consumer);
        query_states.remove({CStringGetTextDatum(name)});
    }
}

TRICKLE_SQL_FUNCTION(trickle_forget_live_queries) {
    for (const State &state : pg::statement_of(fcinfo) ? all_states() : pg::Vector<State>())
        if (!OidIsValid(find_function(state.name)))
            forget(state.name);
    PG_RETURN_NULL();
}

} // namespace trickle::live
