// Building expressions.
#pragma once

#include "pg/trees/nodes.hpp"

namespace trickle::pg {

Node *int8_const(int64 value);
Node *float8_const(double value);
inline Node *bool_const(bool value) {
    return makeBoolConst(value, false);
}

Node *call(Oid function, Oid result_type, List *arguments);
/// Casts the operands to the operator's types where that changes no bytes.
Node *compare(Oid comparison, Node *left, Node *right, Oid collation);
/// Equality by a group clause under which two nulls are equal, in a form that can use an index on either side.
Node *equal_or_both_null(const SortGroupClause *clause, Node *left, Node *right);

/// Tests the value itself, not the fields of a row.
Node *null_test(Node *value, NullTestType kind);
Node *boolean_test(Node *value, BoolTestType kind);
Node *all_of(List *conditions);
Node *any_of(List *conditions);

/// CASE WHEN condition THEN value ELSE otherwise END; by default, else null.
Node *when(Node *condition, Node *value, Node *otherwise = nullptr);
Node *coalesce(Node *value, Node *otherwise);
Node *with_collation(Node *value, Oid collation);

/// Forgets the lengths and precisions in which the expressions differ from the types.
void widen(Vector<ColumnType> &types, const List *expressions);

/// Whether equal values of the type are always the same bytes. 1.0 and 1.00 are not.
bool equal_means_identical(ColumnType column);

/// The operator's B-tree strategy if it is one of the type's own, and compares it with the same kind of value.
/// Else zero.
int own_strategy(Oid comparison, Oid type);

} // namespace trickle::pg
