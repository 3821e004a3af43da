// The limits in docs/queries.md.
#pragma once

#include "pg/trees/nodes.hpp"

namespace trickle::plan {

/// Raises if the count is past the limit.
void check_limit(int64 count, int limit, const char *what);

/// Raises if expanding the query's views would copy too much. It reads each view once, however often it is used.
void check_view_expansion(const Query *analyzed);

/// Where a query has very many branches of UNION ALL, keeps the server from merging them into their parent. Before
/// 16 that takes memory by the square of their number.
void fence_many_branches(Query *query);

} // namespace trickle::plan
