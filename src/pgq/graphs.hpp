// A property graph is a view. Each of its WITH queries selects the columns and expressions that one element table
// contributes, and its one value is a CREATE PROPERTY GRAPH statement over those. So the server guards the tables,
// follows their renames, and gives the graph an owner, grants and a place in dumps.
#pragma once

#include "core/graphs/graph.hpp"
#include "pg/server.hpp"

namespace trickle::pgq {

void install();

RangeVar *relation_name(std::string_view sql);

bool is_graph(Oid relation);
/// Raises unless it is a graph that the current role has SELECT on.
Oid readable_graph(const RangeVar *name);

/// With the names that its tables and columns have now. Their schemas are always given.
core::Graph read_graph(Oid view);

/// The graph has no defaults left.
void store_graph(const RangeVar *name, const core::Graph &graph, bool replaces);
bool is_stored_as(Oid view, core::Graph graph);

/// An expression over the columns of one table, and its type, as SQL that needs no search path.
void spell_property(core::Property &property, Node *expression, Oid table);

} // namespace trickle::pgq
