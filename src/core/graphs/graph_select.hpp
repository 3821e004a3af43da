#pragma once

#include "core/graphs/graph_joins.hpp"
#include "core/graphs/spliced_sql.hpp"

#include <set>

namespace trickle::core {

/// Writes the SELECT for one join of a pattern. A join with no items gives the pattern's columns and no rows.
/// Returns the tokens that name the functions which it calls outside subqueries.
std::set<std::size_t> write_select(Splicer &out, const Join &join, const Pattern &pattern, const Graph &graph,
                                   const Tokens &tokens, const Dialect &dialect);

} // namespace trickle::core
