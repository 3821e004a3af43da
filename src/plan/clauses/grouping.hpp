#pragma once

#include "plan/clauses/planner.hpp"

namespace trickle::plan {

/// One row for each group of the rows, whose first outputs are the keys: those keys, then the values. A value is
/// an aggregate of the outputs, or an output that depends on the keys.
Block group_rows(const Frame &frame, const Linear &rows, const pg::Vector<SortGroupClause *> &keys, List *values);

/// Replaces the frame's scopes by the groups of its query. Returns the expressions, rewritten to read those.
List *plan_grouping(Frame &frame, List *targets, List *expressions);

/// Rewrites expressions of the query over a list of its Vars, which it extends, as the columns of input 1.
Node *over_columns(const Frame &frame, Node *expression, List *&vars);

} // namespace trickle::plan
