// A subquery that reads no table is just a function of the enclosing row. It needs no stages, and the server
// evaluates it as written, which also keeps the order in which unnest() and VALUES give their rows.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

bool is_pure_function(const Query *query);

/// A block with the query as its one input.
Block call_of(Query *query);

/// They are numbered from 1.
Node *parameter(int number, pg::ColumnType type);
/// A copy with these expressions in the place of the tree's parameters. They are of the level around a query.
Node *with_arguments(Node *tree, List *arguments);
inline Query *with_arguments(const Query *query, List *arguments) {
    return castNode(Query, with_arguments(pg::node(const_cast<Query *>(query)), arguments));
}

} // namespace trickle::plan
