// A quantifier with no upper bound, or under ANY SHORTEST, is not written out. It becomes a recursive query for the
// walks between two vertices, over the joins that one repetition stands for.
#pragma once

#include "core/graphs/graph_select.hpp"

namespace trickle::core {

/// Its columns are the keys of the two vertices (f0, f1, … and t0, t1, …), the `length` in repetitions, and an array
/// for each of the values (v0, v1, …). Adds the tokens of the functions that it calls to `calls`.
void write_walks(Splicer &out, const Repetition &repetition, std::span<const TokenRange> values, const Graph &graph,
                 const Tokens &tokens, const Dialect &dialect, std::set<std::size_t> &calls);

} // namespace trickle::core
