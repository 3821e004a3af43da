// Arrangements that several stream tables subscribe to, in place of a stage that they have in common.
//
// Each is kept like a stream table, with a state and a feed, but has no definition and no subscriptions. Whichever
// subscriber is refreshed plans it from its own query, and first brings it to the same snapshot. So it is never behind
// a subscriber, whose own subscriptions therefore keep the changes that it needs.
#pragma once

#include "table/refresh/update.hpp"

namespace trickle::table {

/// Whether the relation is one, or was until it failed.
bool is_shared_arrangement(Oid relation);
/// Those that hold the rows of a stage with this digest. Two are made only by tables that are created at once.
pg::Vector<Oid> shared_arrangements(uint64 digest);

/// Puts the table's shareable stages on record, where tables that have equal ones find them.
void offer_stages(const Compiled &compiled);
/// Whether it is worth sharing any of its stages.
bool may_share(const Compiled &compiled);

/// As the table, under its refresh's snapshot: subscribes it to an arrangement of the stage, which this makes or brings
/// up to date. Returns nothing if no other table has the stage, or if that would have to wait.
Oid share(const Compiled &compiled, const plan::Circuit &circuit, const plan::Shareable &shareable);

/// Brings those that the table reads to the snapshot. Returns false if one has failed, and is given up.
bool update_shared(const Compiled &compiled, std::optional<Demand> demand, const Graph *graph, Initiator initiator);
/// For where the table's cursor is stored.
void move_shared_cursors(const Compiled &compiled, const core::Frontier &frontier);

/// Ends the table's subscriptions but to these sources, which are sorted. A shared arrangement goes with its last one.
void end_subscriptions(Oid table, std::span<const Oid> except);
/// For a table that is dropped, or has another owner.
void stop_sharing(Oid table);

} // namespace trickle::table
