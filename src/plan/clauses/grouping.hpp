#pragma once

#include "plan/clauses/planner.hpp"

namespace trickle::plan {

/// Replaces the frame's scopes by the groups of its query. Returns the expressions, rewritten to read those.
List *plan_grouping(Frame &frame, List *targets, List *expressions);

/// Rewrites expressions of the query over a list of its Vars, which it extends, as the columns of input 1.
Node *over_columns(const Frame &frame, Node *expression, List *&vars);

} // namespace trickle::plan
