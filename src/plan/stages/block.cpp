#include "plan/stages/block.hpp"

#include "plan/rewrites/threshold.hpp"

namespace trickle::plan {

Block scan_of(const Stage *stage) {
    return {{{.kind = Input::Kind::Stage, .stage = stage}}, NIL, vars_for(stage->columns.span())};
}

List *shifted(List *clauses, int by) {
    List *copies = pg::copy(clauses);
    for (SortGroupClause *clause : pg::each<SortGroupClause>(copies))
        clause->tleSortGroupRef += by;
    return copies;
}

List *reversed(List *clauses) {
    List *copies = pg::copy(clauses);
    for (SortGroupClause *clause : pg::each<SortGroupClause>(copies))
        pg::reverse(clause);
    return copies;
}

List *vars_for(std::span<const pg::ColumnType> types, int varno) {
    List *vars = NIL;
    for (pg::ColumnType type : types)
        vars = lappend(vars, type.var(varno, list_length(vars) + 1));
    return vars;
}

List *add_conditions(List *conditions, Node *condition) {
    check_stack_depth();
    if (condition == nullptr)
        return conditions;
    if (IsA(condition, BooleanTest) && castNode(BooleanTest, condition)->booltesttype == IS_TRUE)
        return add_conditions(conditions, pg::node(castNode(BooleanTest, condition)->arg));
    if (!is_andclause(condition))
        return lappend(conditions, condition);
    for (Node *term : pg::each<Node>(castNode(BoolExpr, condition)->args))
        conditions = add_conditions(conditions, term);
    return conditions;
}

pg::Vector<pg::ColumnType> types_of(const Linear &rows) {
    pg::Vector<pg::ColumnType> types = pg::types_of(rows[0].outputs);
    for (const Block &block : rows)
        pg::widen(types, block.outputs);
    return types;
}

Node *substitute(Node *expression, const List *outputs) {
    return pg::rewrite(expression, [&](Node *node) -> Node * {
        const auto *var = reinterpret_cast<Var *>(node);
        return IsA(node, Var) && var->varlevelsup == 0 ? pg::nth(outputs, var->varattno - 1) : nullptr;
    });
}

Linear project(const Linear &rows, List *outputs) {
    Linear projected;
    for (const Block &block : rows)
        projected.push_back({block.inputs.copy(), list_copy(block.conditions),
                             castNode(List, substitute(pg::node(outputs), block.outputs))});
    return projected;
}

Linear filter(const Linear &rows, Node *condition) {
    Linear filtered;
    for (const Block &block : rows)
        filtered.push_back({block.inputs.copy(),
                            add_conditions(list_copy(block.conditions), substitute(condition, block.outputs)),
                            list_copy(block.outputs)});
    return filtered;
}

List *expressions_of(const Input &input) {
    const RangeTblEntry *entry = input.function;
    return entry ? list_make3(entry->functions, entry->values_lists, entry->tablefunc)
                 : list_make2(input.match, input.sets);
}

Node *moved(const Var *var, int added_varno, int added_levels) {
    return pg::node(makeVar(var->varno + added_varno, var->varattno, var->vartype, var->vartypmod, var->varcollid,
                            var->varlevelsup + added_levels));
}

Node *moved_up(Node *expression, int added_levels) {
    return pg::rewrite(
        expression, [&](Node *node) { return IsA(node, Var) ? moved(castNode(Var, node), 0, added_levels) : nullptr; });
}

bool has_own_var(const void *expression) {
    return pg::any_node(expression,
                        [](Node *node, int) { return IsA(node, Var) && castNode(Var, node)->varlevelsup == 0; });
}

bool has_outer_var(const void *expression) {
    return pg::any_node(expression,
                        [](Node *node, int) { return IsA(node, Var) && castNode(Var, node)->varlevelsup > 0; });
}

bool is_correlated(const Linear &linear) {
    return std::any_of(linear.begin(), linear.end(),
                       [](const Block &block) { return has_outer_var(block.expressions()); });
}

void repeat_rows(Block &block, Node *count) {
    Node *series = pg::call(F_GENERATE_SERIES_INT8_INT8, INT8OID, list_make2(pg::int8_const(1), count));
    castNode(FuncExpr, series)->funcretset = true;
    block.inputs.push_back({.kind = Input::Kind::Sets, .sets = list_make1(series), .alias = "copies"});
}

bool can_store(std::span<const pg::ColumnType> columns) {
    constexpr int bookkeeping_columns = 4;
    return columns.size() + bookkeeping_columns <= MaxHeapAttributeNumber &&
           std::all_of(columns.begin(), columns.end(), [](const pg::ColumnType &column) {
               return get_typtype(column.type) != TYPTYPE_PSEUDO &&
                      (OidIsValid(column.collation) || !type_is_collatable(column.type));
           });
}

pg::Vector<Reader> readers_of(const Stage *stage, const pg::Vector<Stage *> &stages) {
    pg::Vector<Reader> readers;
    for (const Stage *other : stages)
        for (Block *block : other->blocks())
            for (int i = 0; i < block->inputs.size(); i++)
                if (block->inputs[i].stage == stage)
                    readers.push_back({other, block, i});
    return readers;
}

pg::Vector<Equality> equalities(const List *conditions) {
    pg::Vector<Equality> found;
    for (Node *condition : pg::each<Node>(conditions)) {
        if (!is_opclause(condition) || list_length(castNode(OpExpr, condition)->args) != 2)
            continue;
        const auto *comparison = castNode(OpExpr, condition);
        Node *left = pg::strip_relabels(get_leftop(comparison)), *right = pg::strip_relabels(get_rightop(comparison));
        if (IsA(left, Var) && IsA(right, Var) && get_mergejoin_opfamilies(comparison->opno) != NIL) {
            found.push_back({comparison, castNode(Var, left), castNode(Var, right)});
            found.push_back({comparison, castNode(Var, right), castNode(Var, left)});
        }
    }
    return found;
}

pg::Vector<Bitmapset *> lookup_columns(const Block &block, int input) {
    pg::Vector<Equality> all = equalities(block.conditions);
    for (const Input &other : block.inputs)
        all.append(equalities(other.match));
    pg::Vector<Bitmapset *> sets;
    for (int other = 0; other < block.inputs.size(); other++) {
        Bitmapset *columns = nullptr;
        for (const Equality &equality : all)
            if (other != input && equality.left->varno == input + 1 && equality.right->varno == other + 1)
                columns = bms_add_member(columns, equality.left->varattno);
        if (columns)
            sets.push_back(columns);
    }
    for (int other = 0; other < block.inputs.size(); other++)
        for (const Comparison &comparison : threshold_comparisons(block, other).value_or(pg::Vector<Comparison>()))
            if (const Var *var = comparison.column(); var && var->varno == input + 1)
                sets.push_back(bms_make_singleton(var->varattno));
    return sets;
}

} // namespace trickle::plan
