// Stages that keep each group's rows in a tree: for percentiles, the mode, the values at given places, and users'
// aggregates.
#pragma once

#include "plan/clauses/planner.hpp"

namespace trickle::plan {

/// The node if it is an aggregate, or the array_agg() that it takes constant subscripts of. Else null.
Aggref *aggregate_in(Node *value);

/// The value in the row at this place by the keys, counted from 1 or from -1, as an aggregate. Null if there is none.
Node *value_at(Node *value, List *keys, List *order, int64 place);

/// For a user's first() or last() with an ORDER BY, the same value by value_at(). Else the value itself.
Node *with_ends_as_places(Node *value);

/// These take values that aggregate_in() accepts, and that have no DISTINCT.
bool fits_tree(Node *value);
bool can_share_tree(Node *one, Node *other);

/// One row for each group of the rows: its keys, which are their first outputs, then the values. Those have no FILTER.
/// A group in which they would read only nulls may be missing.
Block tree_stage(const Frame &frame, const Linear &rows, const pg::Vector<SortGroupClause *> &keys, List *values);

} // namespace trickle::plan
