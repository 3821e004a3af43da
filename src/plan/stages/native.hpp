// A subquery that reads no table is just a function of the enclosing row. It needs no stages, and the server
// evaluates it as written, which also keeps the order in which unnest() and VALUES give their rows.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

bool is_pure_function(const Query *query);

/// A block with the query as its one input.
Block call_of(Query *query);

/// The query of such an input, with these expressions of the query around it as its arguments.
Query *with_arguments(const Query *query, List *arguments);

} // namespace trickle::plan
