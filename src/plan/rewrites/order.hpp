#pragma once

#include "plan/clauses/planner.hpp"

namespace trickle::plan {

/// People sort a subquery to fix the order in which an aggregate, a LIMIT or row_number() gets its rows, and the
/// server honours that. Stages keep no order, so this replaces the frame's query by a copy that asks for it.
void inherit_order(Frame &frame);

} // namespace trickle::plan
