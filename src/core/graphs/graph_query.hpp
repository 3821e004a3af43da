// Replacing the GRAPH_TABLE calls in a query by plain SQL. The core cannot look a graph up, so that takes two steps.
#pragma once

#include "core/graphs/graph.hpp"
#include "core/graphs/spliced_sql.hpp"

namespace trickle::core {

inline constexpr std::size_t max_graph_tables = 32;

struct GraphTable {
    /// SQL.
    Text graph_name;
    /// For the caller to set.
    const Graph *graph = nullptr;
    /// The tables that its SQL reads, once it is expanded.
    std::span<const Element *> tables = {};
    /// Those that its expressions call. An aggregate among them would see the matches of only one join.
    std::span<Text> functions = {};
};

/// In order.
std::span<GraphTable> find_graph_tables(std::string_view query, const Dialect &dialect, Memory &memory);

SplicedSql expand_graph_tables(std::string_view query, std::span<GraphTable> calls, const Dialect &dialect,
                               Memory &memory);

} // namespace trickle::core
