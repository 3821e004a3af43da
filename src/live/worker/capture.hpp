// A live query as a consumer of the feed.
#pragma once

#include "feed/source.hpp"
#include "live/definition/footprint.hpp"
#include "live/results/requeries.hpp"
#include "feed/consumers/consumer.hpp"
#include "worker/task.hpp"

namespace trickle::live {

/// A row of trickle_store.live_query, which explains the fields. Written under the query's Live lock.
struct State {
    const char *name;
    feed::ConsumerId consumer;
    pg::Vector<Oid> found_tables = {};
    pg::Vector<Oid> guards = {};
    RequeryCounts requeries = {};
    const char *polled_for = nullptr;
    const char *error = nullptr;
    bool is_slow = false;
    pg::Vector<Oid> relations = {};
    uint64 layout = 0;
};

/// What to take the Live lock on.
Oid lock_number(const char *name);

std::optional<State> find_state(const char *name);
pg::Vector<State> all_states();
void store_state(const State &state);
/// For a query that has none.
State add_state(const Definition &definition);

/// Subscribes to the footprint's tables and to no others, and mends their capture.
void capture(const Definition &definition, const State &state, const Footprint &footprint);

/// Changes when the tables' rows may have changed with no trace in the feed, or other changes are needed.
uint64 capture_fingerprint(const Footprint &footprint);

/// Changes when DDL has rewritten one of these, or has given it or taken from it a child. It takes no lock on them, and
/// is never zero.
uint64 layout_of(std::span<const Oid> relations);

/// Whether the worker has yet to requery the results for something that the feed does not tell of.
bool is_unsettled(const State &state);

/// Whether the worker has yet to store the events for a change that the frontier covers, to any table or to a guard.
bool is_behind(const State &state, const core::Frontier &frontier, bool only_guards);

/// The task that requeries its results.
worker::Task task_of(const State &state);

/// The latest snapshot, up to `wanted`, through which every change has been stored in the results that the worker has
/// taken over. Empty if changes can go unseen.
std::optional<core::Frontier> stored_through(const State &state, const core::Frontier &wanted);

/// A feed::ConsumerMethods::report.
pg::Vector<feed::Report> report_query(const feed::Consumer &consumer);

/// Removes all that is stored for a query whose function is gone.
void forget(const char *name);
/// A handler of DDL.
void forget_dropped_queries(Node *statement);

} // namespace trickle::live
