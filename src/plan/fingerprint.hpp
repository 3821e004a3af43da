#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// A number that changes when rows stored for the circuit may no longer be right, though no row was written:
/// a view, function, type or policy was changed, or the stages came out differently. Renames do not change it, and
/// neither do partitions that come and go.
uint64 fingerprint(const Circuit &circuit);

} // namespace trickle::plan
