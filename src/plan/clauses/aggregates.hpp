#pragma once

#include "plan/clauses/planner.hpp"

namespace trickle::plan {

/// One row for each group of the rows, whose first outputs are the keys: those keys, then the values. A value is
/// an aggregate of the outputs, or an output that depends on the keys.
Block group_rows(const Frame &frame, const Linear &rows, const pg::Vector<SortGroupClause *> &keys, List *values);

} // namespace trickle::plan
