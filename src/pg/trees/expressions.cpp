#include "pg/trees/expressions.hpp"

namespace trickle::pg {

Node *int8_const(int64 value) {
    return node(makeConst(INT8OID, -1, InvalidOid, sizeof value, Int64GetDatum(value), false, FLOAT8PASSBYVAL));
}

Node *float8_const(double value) {
    return node(makeConst(FLOAT8OID, -1, InvalidOid, sizeof(double), Float8GetDatum(value), false, true));
}

Node *call(Oid function, Oid result_type, List *arguments) {
    return node(makeFuncExpr(function, result_type, arguments, InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL));
}

Node *compare(Oid comparison, Node *left, Node *right, Oid collation) {
    Oid left_type, right_type;
    op_input_types(comparison, &left_type, &right_type);
    auto as = [&](Oid type, Node *value) {
        bool fits = exprType(value) == type || get_typtype(type) == TYPTYPE_PSEUDO;
        return fits ? expr(value) : expr(makeRelabelType(expr(value), type, -1, collation, COERCE_IMPLICIT_CAST));
    };
    return node(
        make_opclause(comparison, BOOLOID, false, as(left_type, left), as(right_type, right), InvalidOid, collation));
}

Node *equal_or_both_null(const SortGroupClause *clause, Node *left, Node *right) {
    return any_of(list_make2(compare(clause->eqop, left, right, exprCollation(left)),
                             all_of(list_make2(null_test(left, IS_NULL), null_test(right, IS_NULL)))));
}

Node *null_test(Node *value, NullTestType kind) {
    NullTest *test = makeNode(NullTest);
    test->arg = expr(value);
    test->nulltesttype = kind;
    test->location = -1;
    return node(test);
}

Node *boolean_test(Node *value, BoolTestType kind) {
    BooleanTest *test = makeNode(BooleanTest);
    test->arg = expr(value);
    test->booltesttype = kind;
    test->location = -1;
    return node(test);
}

Node *all_of(List *conditions) {
    return node(make_ands_explicit(conditions));
}

Node *any_of(List *conditions) {
    return list_length(conditions) > 1 ? node(make_orclause(conditions))
           : conditions                ? nth(conditions, 0)
                                       : bool_const(false);
}

Node *when(Node *condition, Node *value, Node *otherwise) {
    CaseWhen *arm = makeNode(CaseWhen);
    arm->expr = expr(condition);
    arm->result = expr(value);
    arm->location = -1;
    CaseExpr *choice = makeNode(CaseExpr);
    choice->casetype = exprType(value);
    choice->casecollid = exprCollation(value);
    choice->args = list_make1(arm);
    choice->defresult = expr(otherwise ? otherwise : ColumnType::of(value).null());
    choice->location = -1;
    return node(choice);
}

Node *coalesce(Node *value, Node *otherwise) {
    CoalesceExpr *first = makeNode(CoalesceExpr);
    first->coalescetype = exprType(value);
    first->coalescecollid = exprCollation(value);
    first->args = list_make2(value, otherwise);
    first->location = -1;
    return node(first);
}

Node *with_collation(Node *value, Oid collation) {
    if (exprCollation(value) == collation || !type_is_collatable(exprType(value)))
        return value;
    return node(makeRelabelType(expr(value), exprType(value), exprTypmod(value), collation, COERCE_IMPLICIT_CAST));
}

void widen(Vector<ColumnType> &types, const List *expressions) {
    for (int i = 0; i < types.size(); i++)
        if (exprTypmod(nth(expressions, i)) != types[i].typmod)
            types[i].typmod = -1;
}

bool equal_means_identical(ColumnType column) {
    // Only a fixed length pads all values alike, whatever the server says of the type.
    if (getBaseType(column.type) == BPCHAROID)
        return column.typmod >= 0 && equal_means_identical({TEXTOID, -1, column.collation});
    const TypeCacheEntry *type = lookup_type_cache(column.type, TYPECACHE_BTREE_OPFAMILY);
    Oid check = OidIsValid(type->btree_opf)
                    ? get_opfamily_proc(type->btree_opf, type->btree_opintype, type->btree_opintype, BTEQUALIMAGE_PROC)
                    : InvalidOid;
    if (!OidIsValid(check) || (type_is_collatable(column.type) && !OidIsValid(column.collation)))
        return false;
    return DatumGetBool(OidFunctionCall1Coll(check, column.collation, ObjectIdGetDatum(type->btree_opintype)));
}

int own_strategy(Oid comparison, Oid type) {
    auto family_of = [](Oid of) { return lookup_type_cache(of, TYPECACHE_BTREE_OPFAMILY)->btree_opf; };
    Oid family = family_of(type), left, right;
    op_input_types(comparison, &left, &right);
    // Across other types, such as timestamps with and without a zone, two values can equal the same third.
    bool is_same_kind = left == right || family == family_of(INT4OID);
    return OidIsValid(family) && is_same_kind ? get_op_opfamily_strategy(comparison, family) : 0;
}

} // namespace trickle::pg
