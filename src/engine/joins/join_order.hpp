// A bound on what the server's planner spends on the join orders of our terms.
#pragma once

#include "pg/trees/nodes.hpp"

namespace trickle::engine {

void install_join_search();

/// Says that the term is planned in one statement with so many, itself included. They share one budget.
void mark_as_term(Query *term, int terms);

} // namespace trickle::engine
