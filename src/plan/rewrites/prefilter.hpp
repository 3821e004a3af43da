// Most changes to a source may be of no interest to a query, and are best dropped as they are read.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// A condition that holds for each row of the source that a stage can use; null if there is no cheap one.
/// Its Vars count the source's columns from 1.
Node *prefilter_for(const Circuit &circuit, const Source &source);

} // namespace trickle::plan
