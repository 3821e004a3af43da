#include "table/fresh/conditions.hpp"

#include "engine/rows.hpp"
#include "plan/dependencies/purity.hpp"

namespace trickle::table {

namespace {

List *&arguments_of_test(Node *test) {
    return IsA(test, OpExpr) ? castNode(OpExpr, test)->args : castNode(ScalarArrayOpExpr, test)->args;
}

bool is_by_builtin_order(Oid comparison, const Node *column) {
    Oid type = getBaseType(exprType(column));
    TypeCacheEntry *known = lookup_type_cache(type, TYPECACHE_BTREE_OPFAMILY);
    // The parts of an array, a range or a row can have an order of a user's.
    return OidIsValid(comparison) && comparison < FirstGenbkiObjectId &&
           op_volatile(comparison) == PROVOLATILE_IMMUTABLE &&
           (!IsPolymorphicType(known->btree_opintype) || known->btree_opintype == ANYENUMOID) &&
           known->btree_opintype != RECORDOID && op_in_opfamily(comparison, known->btree_opf);
}

/// Whether it is known as the statement starts. Anything else is evaluated only if the scan runs, and each time.
bool is_given(Node *value, const EState *estate) {
    return !pg::any_node(value, [&](Node *node, int) {
        return IsA(node, Param)
                   ? castNode(Param, node)->paramkind != PARAM_EXTERN || !estate->es_param_list_info
                   : !IsA(node, Const) && !IsA(node, RelabelType) && !IsA(node, ArrayExpr) && !IsA(node, List);
    });
}

} // namespace

ScanConditions::ScanConditions(ScanState *scan, const pg::Vector<int> &columns) : context_(scan->ps.ps_ExprContext) {
    for (Node *condition : pg::each<Node>(scan->ps.plan->qual)) {
        if ((!IsA(condition, OpExpr) && !IsA(condition, ScalarArrayOpExpr)) ||
            list_length(arguments_of_test(condition)) != 2)
            continue;
        Node *test = pg::copy(condition);
        List *arguments = arguments_of_test(test);
        if (IsA(test, OpExpr) && !contain_var_clause(pg::nth(arguments, 0)) &&
            OidIsValid(get_commutator(castNode(OpExpr, test)->opno)))
            CommuteOpExpr(castNode(OpExpr, test));
        auto *column = reinterpret_cast<Var *>(pg::strip_relabels(pg::nth(arguments, 0)));
        Node *value = pg::nth(arguments, 1);
        Oid comparison = IsA(test, OpExpr) ? castNode(OpExpr, test)->opno : castNode(ScalarArrayOpExpr, test)->opno;
        if (!IsA(column, Var) || column->varattno <= 0 || contain_var_clause(value) || contain_subplans(value) ||
            contain_volatile_functions(value) || !is_by_builtin_order(comparison, pg::node(column)))
            continue;
        *column = *castNode(Var, pg::ColumnType::of(pg::node(column)).var(1, columns.index_of(column->varattno) + 1));
        if (IsA(test, ScalarArrayOpExpr))
            castNode(ScalarArrayOpExpr, test)->hashfuncid = castNode(ScalarArrayOpExpr, test)->negfuncid = InvalidOid;
        all_.push_back({test, ExecInitExpr(pg::expr(value), &scan->ps), !is_given(value, scan->ps.state)});
    }
}

Node *ScanConditions::bound(const Condition &condition) const {
    Node *test = pg::copy(condition.test);
    pg::ColumnType type = pg::ColumnType::of(pg::nth(arguments_of_test(test), 1));
    bool is_null;
    Datum value = ExecEvalExprSwitchContext(condition.value, context_, &is_null);
    lsecond(arguments_of_test(test)) = engine::RowShape({&type, 1}).constant(0, {&value, &is_null});
    return test;
}

bool may_fail_on_some_rows(List *conditions) {
    auto is_partial = [](Oid function, void *) {
        std::string_view name = get_func_name(function);
        return function >= FirstNormalObjectId
                   ? !OidIsValid(getExtensionOfObject(ProcedureRelationId, function))
                   : name.ends_with("div") || name.ends_with("mod") || name == "sqrt" || name == "ln" || name == "log";
    };
    return pg::any_node(conditions, [&](Node *node, int) {
        return (IsA(node, CoerceViaIO) || plan::any_function_of(node, is_partial, nullptr)) && contain_var_clause(node);
    });
}

List *ScanConditions::now(bool with_varying) const {
    List *conditions = NIL;
    for (const Condition &condition : all_)
        if (with_varying || !condition.is_varying)
            conditions = lappend(conditions, bound(condition));
    return conditions;
}

const OpExpr *ScanConditions::varying_equality() const {
    for (const Condition &condition : all_)
        if (condition.is_varying && IsA(condition.test, OpExpr) &&
            op_hashjoinable(castNode(OpExpr, condition.test)->opno,
                            exprType(pg::nth(arguments_of_test(condition.test), 0))))
            return castNode(OpExpr, bound(condition));
    return nullptr;
}

} // namespace trickle::table
