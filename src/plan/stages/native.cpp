#include "plan/stages/native.hpp"

#include "plan/stages/block.hpp"
#include "plan/dependencies/purity.hpp"

namespace trickle::plan {

bool is_pure_function(const Query *query) {
    bool reads_outside = pg::any_node(query, [](Node *node, int depth) {
        const auto *entry = reinterpret_cast<RangeTblEntry *>(node);
        return IsA(node, RangeTblEntry) &&
               (OidIsValid(entry->relid) ||
                (entry->rtekind == RTE_CTE && static_cast<int>(entry->ctelevelsup) >= depth));
    });
    return !reads_outside && mutable_call_in(query) == nullptr;
}

Node *parameter(int number, pg::ColumnType type) {
    Param *argument = makeNode(Param);
    *argument = {argument->xpr, PARAM_EXTERN, number, type.type, type.typmod, type.collation, -1};
    return pg::node(argument);
}

Block call_of(Query *query) {
    Input input{.kind = Input::Kind::Subquery, .alias = "subquery"};
    input.subquery = pg::rewrite_deep(query, [&](Node *node, int depth) -> Node * {
        const auto *var = reinterpret_cast<Var *>(node);
        if (!IsA(node, Var) || static_cast<int>(var->varlevelsup) < depth)
            return nullptr;
        return parameter(pg::intern(input.sets, moved(var, 0, 1 - depth)) + 1, pg::ColumnType::of(node));
    });
    return {{input}, NIL, vars_for(pg::types_of(pg::outputs_of(query)).span())};
}

Node *with_arguments(Node *tree, List *arguments) {
    bool has_sublinks = checkExprHasSubLink(pg::node(arguments));
    Node *bound = pg::rewrite_deep(tree, [&](Node *node, int depth) -> Node * {
        if (!IsA(node, Param) || castNode(Param, node)->paramkind != PARAM_EXTERN)
            return nullptr;
        Node *argument = pg::copy(pg::nth(arguments, castNode(Param, node)->paramid - 1));
        IncrementVarSublevelsUp(argument, depth, 0);
        return pg::with_collation(argument, castNode(Param, node)->paramcollid);
    });
    pg::each_node(bound, [&](Node *node, int) {
        if (IsA(node, Query))
            castNode(Query, node)->hasSubLinks |= has_sublinks;
    });
    return bound;
}

} // namespace trickle::plan
