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
/// The snapshot shows all that was committed to the base tables up to `time`.
Finished update(Compiled &compiled, State &state, std::optional<Demand> demand, const Graph *graph, Initiator initiator,
                bool may_keep_clock, TimestampTz time = 0);

/// Raises 40001 if a snapshot from before this statement is older than the capture, or the files, of a table.
void require_usable_snapshot(const Compiled &compiled, const core::Frontier &frontier);

/// Whether the error may come from the changes themselves rather than from the surroundings. The terms of a
/// join pair old rows with new ones, and an expression can fail on a pair that never existed.
bool may_be_phantom(const ErrorData *error);

} // namespace trickle::table
