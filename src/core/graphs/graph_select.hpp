#pragma once

#include "core/graphs/graph_joins.hpp"
#include "core/graphs/spliced_sql.hpp"

#include <set>

namespace trickle::core {

/// Writes the SELECT for one join of a pattern. A join with no items gives the pattern's columns and no rows.
/// Returns the tokens that name the functions which it calls outside subqueries.
std::set<std::size_t> write_select(Splicer &out, const Join &join, const Pattern &pattern, const Graph &graph,
                                   const Tokens &tokens, const Dialect &dialect);

/// The same for one of a Repetition's joins. Its columns are the keys of its ends (f0, t0, f1, t1, …), a text for the
/// first vertex (`origin`), an array of texts for what its path mode keeps apart (`ids`), and the values (v0, v1, …).
std::set<std::size_t> write_step(Splicer &out, const Join &join, const Pattern &pattern,
                                 std::span<const TokenRange> values, const Graph &graph, const Tokens &tokens,
                                 const Dialect &dialect);

} // namespace trickle::core
