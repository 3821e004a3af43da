// What a query must be like for its result to be kept live.
#pragma once

#include "live/definition/definition.hpp"

namespace trickle::live {

inline constexpr int max_rows = 10'000;

pg::Vector<TargetEntry *> columns_of(const Query *query);
/// Raises if there is none.
TargetEntry *column_named(const Query *query, const char *name);

/// Raises unless it only reads, its key is of its columns, and any LIMIT is bounded.
void check_shape(const Definition &definition);
/// Raises unless it gives at most one row, or else has a key, is ordered by that key among others, and has a LIMIT.
void check_order(const Definition &definition);

/// For the query with its parameters' values. Raises if that is out of bounds.
int64 limit_of(const Definition &definition, const Query *bound);

} // namespace trickle::live
