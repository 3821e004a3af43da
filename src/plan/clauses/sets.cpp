// UNION, INTERSECT and EXCEPT. All but UNION ALL count each row's copies on both sides in one fold.
#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"
#include "plan/clauses/correlation.hpp"
#include "plan/stages/fold.hpp"
#include "plan/clauses/aggregates.hpp"

extern "C" {
#include "parser/parse_coerce.h"
}

namespace trickle::plan {

namespace {

Linear compare_sides(const Frame &frame, const SetOperationStmt *operation, const Linear &left, const Linear &right) {
    Linear rows;
    for (const Linear *side : {&left, &right})
        for (Block block : *side) {
            block.outputs = lappend(list_copy(block.outputs), pg::bool_const(side == &left));
            rows.push_back(block);
        }
    Correlation correlation = decorrelate(frame, rows);
    pg::Vector<SortGroupClause *> keys = correlation.keys.copy();
    keys.append(pg::each<SortGroupClause>(operation->groupClauses));
    pg::Vector<pg::ColumnType> types = types_of(rows);
    Node *is_left = column(types, keys.size()), *yes = pg::bool_const(true);
    pg::Vector<Measure> measures = {Measure::count(pg::when(is_left, yes)),
                                    Measure::count(pg::when(negation(is_left), yes))};

    // Of values that are equal but look different, show one from the left.
    int width = list_length(operation->groupClauses);
    pg::Vector<int> shown;
    for (int i = 0; i < width; i++) {
        bool is_plain = pg::equal_means_identical(types[correlation.keys.size() + i]);
        shown.push_back(is_plain ? i : width + measures.size());
        if (!is_plain)
            measures.push_back(Measure::sample(pg::when(is_left, column(types, correlation.keys.size() + i))));
    }
    Block block = correlation.scan(fold_stage(frame, rows, keys, measures));
    List *columns = std::exchange(block.outputs, NIL);
    for (int index : shown)
        block.outputs = lappend(block.outputs, list_nth(columns, index));

    Node *lefts = pg::nth(columns, width), *rights = pg::nth(columns, width + 1), *zero = pg::int8_const(0);
    bool is_except = operation->op == SETOP_EXCEPT;
    if (operation->all)
        repeat_rows(block, pg::call(is_except ? F_INT8MI : F_INT8SMALLER, INT8OID, list_make2(lefts, rights)));
    else
        block.conditions = list_concat(
            block.conditions, list_make2(less_than(zero, lefts),
                                         is_except ? less_than(rights, pg::int8_const(1)) : less_than(zero, rights)));
    return {block};
}

} // namespace

Linear plan_arm(Frame &frame, const SetOperationStmt *operation, Node *arm) {
    Linear rows = plan_set_operation(frame, arm);
    // Its own arms have been cast, and copying them at each link of a long chain would be quadratic.
    if (const auto *inner = reinterpret_cast<SetOperationStmt *>(arm);
        IsA(arm, SetOperationStmt) && inner->op == SETOP_UNION && inner->all &&
        equal(inner->colTypes, operation->colTypes) && equal(inner->colCollations, operation->colCollations))
        return rows;
    frame.planner.check_memory();
    pg::Vector<pg::ColumnType> types = types_of(rows);
    List *outputs = NIL;
    for (int i = 0; i < list_length(operation->colTypes); i++) {
        Node *value = coerce_to_common_type(nullptr, column(types, i), list_nth_oid(operation->colTypes, i), "UNION");
        outputs = lappend(outputs, pg::with_collation(value, list_nth_oid(operation->colCollations, i)));
    }
    return project(rows, outputs);
}

Linear plan_set_operation(Frame &frame, Node *node) {
    check_stack_depth();
    if (IsA(node, RangeTblRef)) {
        Linear arm =
                   plan_subquery(frame, rt_fetch(castNode(RangeTblRef, node)->rtindex, frame.query->rtable)->subquery),
               rows;
        for (const Block &block : arm)
            rows.push_back(
                replace_vars(block, [](const Var *var) { return var->varlevelsup > 0 ? moved(var, 0, -1) : nullptr; }));
        return rows;
    }
    const auto *operation = castNode(SetOperationStmt, node);
    Linear rows = plan_arm(frame, operation, operation->larg), right = plan_arm(frame, operation, operation->rarg);
    if (operation->op != SETOP_UNION)
        return compare_sides(frame, operation, rows, right);
    rows.append(right);
    if (operation->all)
        return rows;
    pg::Vector<SortGroupClause *> keys;
    keys.append(pg::each<SortGroupClause>(operation->groupClauses));
    return {group_rows(frame, rows, keys, NIL)};
}

} // namespace trickle::plan
