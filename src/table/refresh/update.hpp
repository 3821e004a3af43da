// Choosing and taking the path that brings one stream table up to the active snapshot.
#pragma once

#include "table/refresh/finalize.hpp"

namespace trickle::table {

/// A path that the caller insists on, and why.
struct Demand {
    Action action;
    const char *reason;
};

/// Writes the table's rows and arrangements, as its owner. The caller holds the locks, and finalizes.
/// `may_keep_clock` lets it leave now() as the table has it, though only a differential refresh can.
Finished update(Compiled &compiled, State &state, std::optional<Demand> demand, const Graph *graph, Initiator initiator,
                bool may_keep_clock);

} // namespace trickle::table
