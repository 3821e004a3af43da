// Most changes to a source may be of no interest to a query, and are best dropped as they are read.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// Whether it reads no other input, and is worth evaluating twice, which users' functions may be too slow for.
bool is_cheap_test_of(Node *condition, int varno);
/// What the condition says about one input alone, by such tests. Null if nothing.
Node *implied_for(Node *condition, int varno);

/// A condition that holds for each row of the source that a stage can use; null if there is no cheap one.
/// Its Vars count the source's columns from 1.
Node *prefilter_for(const Circuit &circuit, const Source &source);

} // namespace trickle::plan
