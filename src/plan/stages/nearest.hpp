// A subquery with ORDER BY and LIMIT that is tied to the outer row by more than equalities, as as-of and
// nearest-neighbour lookups are. Joining each outer row with all its candidates would be quadratic. Instead the server
// answers each by its own plan, and a change of the inner rows is traced to the answers that it can alter.
#pragma once

#include "plan/clauses/planner.hpp"

namespace trickle::plan {

/// The first `count` of the rows after `offset`, by clauses that refer to their outputs. Empty unless they are of that
/// kind.
std::optional<Block> nearest_rows(const Frame &frame, const Linear &rows, List *order, int64 count, int64 offset);

/// Whether the rows are the ones before or after an outer value, to be taken from that value on.
bool is_as_of(const Linear &rows, List *order);

} // namespace trickle::plan
