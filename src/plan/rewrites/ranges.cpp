#include "plan/rewrites/ranges.hpp"

#include "plan/dependencies/relations.hpp"
#include "plan/rewrites/settle.hpp"
#include "plan/stages/block.hpp"

namespace trickle::plan {

namespace {

Bitmapset *inputs_in(Node *expression) {
    Bitmapset *inputs = nullptr;
    pg::each_node(expression, [&](Node *node, int) {
        if (IsA(node, Var))
            inputs = bms_add_member(inputs, castNode(Var, node)->varno - 1);
    });
    return inputs;
}

Oid method_for(Oid operation, Oid type) {
    if (!OidIsValid(operation))
        return OidIsValid(gist_family(type)) && type >= FirstNormalObjectId ? GIST_AM_OID : InvalidOid;
    return op_in_opfamily(operation, lookup_type_cache(type, TYPECACHE_BTREE_OPFAMILY)->btree_opf) ? BTREE_AM_OID
           : op_in_opfamily(operation, gist_family(type))                                          ? GIST_AM_OID
                                                                                                   : InvalidOid;
}

} // namespace

pg::Vector<RangeUse> range_uses(const Block &block, int input) {
    List *conditions = list_copy(block.conditions);
    for (const Input &other : block.inputs)
        conditions = list_concat(conditions, other.match);
    Bitmapset *equated = nullptr;
    for (const Equality &equality : equalities(conditions))
        if (equality.left->varno == input + 1)
            equated = bms_add_member(equated, equality.right->varno - 1);

    pg::Vector<RangeUse> uses;
    for (Node *condition : pg::each<Node>(conditions)) {
        // As ST_Intersects() has.
        bool has_support = is_funcclause(condition) && castNode(FuncExpr, condition)->funcid >= FirstNormalObjectId &&
                           OidIsValid(get_func_support(castNode(FuncExpr, condition)->funcid));
        List *operands = is_opclause(condition) ? castNode(OpExpr, condition)->args
                         : has_support          ? castNode(FuncExpr, condition)->args
                                                : NIL;
        for (int side = 0; side < 2 && operands != NIL && list_length(operands) >= 2; side++) {
            Node *value = pg::strip_relabels(without_checks(pg::nth(operands, side), true));
            Bitmapset *others = inputs_in(pg::nth(operands, 1 - side));
            if (!bms_equal(inputs_in(value), bms_make_singleton(input)) || bms_is_empty(others) ||
                bms_is_member(input, others) || bms_overlap(others, equated))
                continue;
            Oid operation = has_support ? InvalidOid : castNode(OpExpr, condition)->opno;
            operation = side == 1 && !has_support ? get_commutator(operation) : operation;
            if (has_support || OidIsValid(operation))
                uses.push_back({value, operation, method_for(operation, getBaseType(exprType(value)))});
        }
    }
    return uses;
}

bool is_served(const RangeUse &use, Oid table) {
    Node *value = pg::rewrite(use.value, [](Node *node) {
        return IsA(node, Var) ? moved(castNode(Var, node), 1 - castNode(Var, node)->varno, 0) : nullptr;
    });
    bool found = false;
    each_whole_index(table, [&](Relation, Relation index) {
        AttrNumber first = index->rd_index->indkey.values[0];
        bool is_on_value =
            first == 0 ? equal(linitial(RelationGetIndexExpressions(index)), eval_const_expressions(nullptr, value))
                       : IsA(value, Var) && castNode(Var, value)->varattno == first;
        found |= is_on_value && (OidIsValid(use.operation) ? op_in_opfamily(use.operation, index->rd_opfamily[0])
                                                           : index->rd_rel->relam != BTREE_AM_OID);
    });
    return found;
}

Oid gist_family(Oid type) {
    Oid operator_class = GetDefaultOpClass(type, GIST_AM_OID);
    return OidIsValid(operator_class) ? get_opclass_family(operator_class) : InvalidOid;
}

} // namespace trickle::plan
