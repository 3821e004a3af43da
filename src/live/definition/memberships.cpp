#include "live/definition/memberships.hpp"

#include "live/definition/one_row.hpp"
#include "pg/trees/queries.hpp"
#include "plan/dependencies/purity.hpp"

namespace trickle::live {

namespace {

/// Whether it keeps whichever rows come first, at least among ties, which a write that no route hears of can change.
bool picks_any_rows(const Query *query) {
    if (!(query->limitCount || query->limitOffset || query->hasDistinctOn || query->hasWindowFuncs))
        return false;
    auto *uncut = pg::make<Query>(*query);
    uncut->limitCount = uncut->limitOffset = nullptr;
    return !gives_one_row(uncut);
}

/// Whether it can be run by itself, and gives the same as in its place.
bool stands_alone(Query *query) {
    // A query is at depth 0, and what is in it at depth 1.
    return !plan::volatile_call_in(query) && !picks_any_rows(query) && !pg::any_node(query, [](Node *node, int depth) {
        auto is_outside = [&](Index levels) { return std::cmp_greater_equal(levels, depth); };
        return (IsA(node, Var) && is_outside(castNode(Var, node)->varlevelsup)) ||
               (IsA(node, Aggref) && is_outside(castNode(Aggref, node)->agglevelsup)) ||
               (IsA(node, GroupingFunc) && is_outside(castNode(GroupingFunc, node)->agglevelsup)) ||
               (IsA(node, Query) && picks_any_rows(castNode(Query, node))) ||
               (IsA(node, RangeTblEntry) && castNode(RangeTblEntry, node)->rtekind == RTE_CTE);
    });
}

/// Null if it has anything of the rows of its own query.
Query *select_of(Node *expression) {
    if (contain_vars_of_level(expression, 0) || contain_aggs_of_level(expression, 0) || contain_windowfuncs(expression))
        return nullptr;
    Query *query = pg::make_select();
    pg::add_output(query, expression);
    query->hasSubLinks = checkExprHasSubLink(expression);
    return query;
}

Query *elements_of(Node *array) {
    Oid type = get_base_element_type(exprType(array));
    FuncExpr *elements = makeFuncExpr(F_UNNEST_ANYARRAY, type, list_make1(array), exprCollation(array),
                                      exprCollation(array), COERCE_EXPLICIT_CALL);
    elements->funcretset = true;
    Query *query = select_of(pg::node(elements));
    if (query)
        query->hasTargetSRFs = true;
    return query;
}

const OpExpr *as_comparison(Node *node) {
    return node && is_opclause(node) && list_length(castNode(OpExpr, node)->args) == 2 ? castNode(OpExpr, node)
                                                                                       : nullptr;
}

/// EXISTS (SELECT FROM member WHERE member.tenant = ticket.tenant AND …) holds for no other tenants than the subquery
/// gives without the conditions that refer to the ticket.
void add_correlations(const Query *subquery, pg::Vector<Membership> &found) {
    if (subquery->hasAggs || subquery->groupClause || subquery->groupingSets || subquery->havingQual ||
        subquery->setOperations)
        return;
    pg::Vector<Node *> own, correlated;
    for (pg::Vector<Node *> rest = {subquery->jointree->quals}; !rest.empty();) {
        Node *next = rest.back();
        rest.truncate(rest.size() - 1);
        if (next && is_andclause(next))
            rest.append(pg::each<Node>(castNode(BoolExpr, next)->args));
        else if (next)
            (contain_vars_of_level(next, 1) ? correlated : own).push_back(next);
    }
    for (Node *conjunct : correlated)
        for (int side = 0; side < 2 && as_comparison(conjunct); side++) {
            const OpExpr *test = as_comparison(conjunct);
            Node *outer = pg::copy(pg::strip_relabels(pg::nth(test->args, 1 - side)));
            if (!IsA(outer, Var) || castNode(Var, outer)->varlevelsup != 1)
                continue;
            castNode(Var, outer)->varlevelsup = 0;
            auto *values = pg::make<Query>(*subquery);
            values->targetList = values->sortClause = values->distinctClause = values->windowClause = NIL;
            values->limitCount = values->limitOffset = nullptr;
            values->hasWindowFuncs = values->hasTargetSRFs = values->hasDistinctOn = false;
            pg::add_output(values, pg::nth(test->args, side));
            values->jointree = makeFromExpr(subquery->jointree->fromlist, nullptr);
            for (Node *condition : own)
                values->jointree->quals = make_and_qual(values->jointree->quals, condition);
            found.push_back({outer, test->opno, test->inputcollid, side, values});
        }
}

} // namespace

pg::Vector<Membership> memberships_in(Node *conjunct) {
    pg::Vector<Membership> found;
    if (const OpExpr *test = as_comparison(conjunct)) {
        for (int side : {0, 1})
            found.push_back({pg::nth(test->args, 1 - side), test->opno, test->inputcollid, side,
                             select_of(pg::nth(test->args, side))});
    } else if (const auto *any = reinterpret_cast<ScalarArrayOpExpr *>(conjunct);
               IsA(conjunct, ScalarArrayOpExpr) && any->useOr) {
        found.push_back({pg::nth(any->args, 0), any->opno, any->inputcollid, 1, elements_of(pg::nth(any->args, 1))});
    } else if (const auto *link = reinterpret_cast<SubLink *>(conjunct); IsA(conjunct, SubLink)) {
        const OpExpr *in = link->subLinkType == ANY_SUBLINK ? as_comparison(link->testexpr) : nullptr;
        if (in && IsA(pg::strip_relabels(pg::nth(in->args, 1)), Param))
            found.push_back({pg::nth(in->args, 0), in->opno, in->inputcollid, 1, castNode(Query, link->subselect)});
        else if (link->subLinkType == EXISTS_SUBLINK)
            add_correlations(castNode(Query, link->subselect), found);
    }
    found.keep_if([](const Membership &each) { return each.values && stands_alone(each.values); });
    return found;
}

} // namespace trickle::live
