// The calls and tests that stages add to a user's expressions.
#pragma once

#include "pg/trees/expressions.hpp"

namespace trickle::plan {

inline Node *negation(Node *condition) {
    return pg::node(make_notclause(pg::expr(condition)));
}

/// These two compare bigints.
Node *less_than(Node *left, Node *right);
Node *at_most(Node *left, Node *right);

/// With no collation, order or filter.
Aggref *call_aggregate(Oid function, Oid result_type, List *arguments);

/// Without what it only sorts by.
List *arguments_of(const Aggref *aggregate);
/// For a function of no arguments that returns a bigint.
WindowFunc *call_window(Oid function);
bool is_rank(const WindowFunc *function);

/// For an integer or a numeric.
Node *as_numeric(Node *value);
/// What the expression folds to, unless that is null or not a constant.
const Const *constant(Node *expression);
std::optional<int64> constant_integer(Node *expression);

/// Calls a function in the extension's private schema.
Node *call_private(const char *function, std::initializer_list<Oid> argument_types, Oid result_type, List *arguments);
/// A bytea that tells apart values which are equal but look different. It is never null.
Node *image_of(Node *value);

/// A hash of the first values that is the same wherever the clauses find them equal.
Node *key_hash(List *values, const pg::Vector<SortGroupClause *> &keys);
Oid row_hash_function();
/// trickle.row_hash() of the values, or of the first of them if they are many.
Node *row_hash(List *values);

} // namespace trickle::plan
