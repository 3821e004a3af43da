#include "plan/rewrites/prefilter.hpp"

#include "plan/dependencies/purity.hpp"

namespace trickle::plan {

bool is_cheap_test_of(Node *condition, int varno) {
    auto is_users = [](Oid function, void *) { return function >= FirstNormalObjectId; };
    return !pg::any_node(condition, [&](Node *node, int) {
        return IsA(node, Var) ? castNode(Var, node)->varno != varno
                              : IsA(node, SubLink) || IsA(node, Param) || IsA(node, CoerceToDomain) ||
                                    any_function_of(node, is_users, nullptr);
    });
}

Node *implied_for(Node *condition, int varno) {
    check_stack_depth();
    if (is_cheap_test_of(condition, varno))
        return condition;
    bool is_choice = is_orclause(condition);
    List *parts = NIL;
    for (Node *part : pg::each<Node>(is_choice || is_andclause(condition) ? castNode(BoolExpr, condition)->args : NIL))
        if (Node *implied = implied_for(part, varno))
            parts = lappend(parts, implied);
        else if (is_choice)
            return nullptr;
    return parts == NIL ? nullptr : is_choice ? pg::any_of(parts) : pg::all_of(parts);
}

Node *prefilter_for(const Circuit &circuit, const Source &source) {
    auto is_it = [&](const auto &other) {
        return other.table == source.table && other.with_children == source.with_children;
    };
    pg::Vector<int> columns = pg::members(source.columns);
    auto renumber = [&](Node *node) {
        return IsA(node, Var) ? pg::ColumnType::of(node).var(1, columns.index_of(castNode(Var, node)->varattno) + 1)
                              : nullptr;
    };
    List *uses = NIL;
    for (const Stage *stage : circuit.stages) {
        if (std::ranges::any_of(stage->recompute.sources, is_it))
            return nullptr;
        for (const Block *block : stage->blocks())
            for (int i = 0; i < block->inputs.size(); i++) {
                const Input &input = block->inputs[i];
                if (!is_it(input))
                    continue;
                // A row that a lookup finds keeps its padding away, whatever becomes of the pair.
                List *conditions = input.is_lookup ? input.match : block->conditions;
                Node *test = conditions ? implied_for(pg::all_of(conditions), i + 1) : nullptr;
                if (test == nullptr)
                    return nullptr;
                pg::intern(uses, pg::rewrite(test, renumber));
            }
    }
    return pg::any_of(uses);
}

} // namespace trickle::plan
