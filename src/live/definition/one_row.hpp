// Proving that a query gives at most one row.
#pragma once

#include "pg/trees/nodes.hpp"

namespace trickle::live {

/// For a query whose views are expanded. It goes by aggregates, LIMIT 1, and equalities on unique indexes.
bool gives_one_row(Query *query);

} // namespace trickle::live
