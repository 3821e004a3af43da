#pragma once

#include "pgq/analyze.hpp"

namespace trickle::pgq {

/// Checks a graph from a user's statement against its tables, and fills in what the statement left to their keys and
/// columns.
void complete_graph(core::Graph &graph, const char *statement, ErrorPlace &place);

} // namespace trickle::pgq
