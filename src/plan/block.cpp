#include "plan/block.hpp"

namespace trickle::plan {

Block scan_of(const Stage *stage) {
    Block block;
    block.inputs.push_back({.kind = Input::Kind::Stage, .stage = stage});
    for (int i = 0; i < stage->columns.size(); i++)
        block.outputs = lappend(block.outputs, stage->columns[i].var(1, i + 1));
    return block;
}

List *add_conditions(List *conditions, Node *condition) {
    check_stack_depth();
    if (!is_andclause(condition))
        return condition ? lappend(conditions, condition) : conditions;
    for (Node *term : pg::each<Node>(castNode(BoolExpr, condition)->args))
        conditions = add_conditions(conditions, term);
    return conditions;
}

bool is_correlated(const Linear &linear) {
    return std::any_of(linear.begin(), linear.end(), [](const Block &block) {
        return pg::any_node(block.expressions(),
                            [](Node *node, int) { return IsA(node, Var) && castNode(Var, node)->varlevelsup > 0; });
    });
}

bool can_store(std::span<const pg::ColumnType> columns) {
    constexpr int bookkeeping_columns = 2;
    return columns.size() + bookkeeping_columns <= MaxHeapAttributeNumber &&
           std::all_of(columns.begin(), columns.end(), [](const pg::ColumnType &column) {
               return get_typtype(column.type) != TYPTYPE_PSEUDO &&
                      (OidIsValid(column.collation) || !type_is_collatable(column.type));
           });
}

pg::Vector<Equality> equalities(const Block &block) {
    pg::Vector<Equality> found;
    for (Node *condition : pg::each<Node>(block.conditions)) {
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
    pg::Vector<Equality> all = equalities(block);
    pg::Vector<Bitmapset *> sets;
    for (int other = 0; other < block.inputs.size(); other++) {
        Bitmapset *columns = nullptr;
        for (const Equality &equality : all)
            if (other != input && equality.left->varno == input + 1 && equality.right->varno == other + 1)
                columns = bms_add_member(columns, equality.left->varattno);
        if (columns)
            sets.push_back(columns);
    }
    return sets;
}

} // namespace trickle::plan
