#include "live/definition/memberships.hpp"

#include "engine/joins/execute.hpp"
#include "live/definition/occurrences.hpp"
#include "live/definition/one_row.hpp"
#include "live/results/rows.hpp"
#include "pg/fence.hpp"
#include "pg/trees/queries.hpp"
#include "plan/dependencies/purity.hpp"
#include "plan/dependencies/settings.hpp"

namespace trickle::live {

namespace {

/// In the planner's units: about as much as a quick requery.
constexpr Cost max_cost = 5000;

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
        const OpExpr *test = link->subLinkType == ANY_SUBLINK ? as_comparison(link->testexpr) : nullptr;
        if (test && IsA(pg::strip_relabels(pg::nth(test->args, 1)), Param))
            found.push_back(
                {pg::nth(test->args, 0), test->opno, test->inputcollid, 1, castNode(Query, link->subselect)});
        else if (link->subLinkType == EXISTS_SUBLINK)
            add_correlations(castNode(Query, link->subselect), found);
    }
    found.keep_if([](const Membership &each) { return each.values && stands_alone(each.values); });
    return found;
}

std::optional<pg::Vector<Datum>> Membership::evaluate(std::span<const char *const> settings, int most) const {
    TypeCacheEntry *type = lookup_type_cache(exprType(pg::nth(pg::outputs_of(values), 0)), 0);
    MemoryContext context = CurrentMemoryContext;
    pg::Vector<Datum> found;
    auto take = [&](engine::Row row) {
        auto is_same = [&](Datum known) { return datum_image_eq(known, row.values[0], type->typbyval, type->typlen); };
        if (row.nulls[0] || std::ranges::any_of(found, is_same))
            return;
        if (found.size() == most)
            ereport(ERROR, errcode(ERRCODE_CARDINALITY_VIOLATION), errmsg("there are too many values to go by"));
        pg::in_context(context, [&] {
            found.push_back(type->typlen == -1 ? PointerGetDatum(PG_DETOAST_DATUM_COPY(row.values[0]))
                                               : datumCopy(row.values[0], type->typbyval, type->typlen));
        });
    };
    // The query itself may never come to what fails here.
    bool is_cheap = false;
    ErrorData *error = pg::attempt_on_data([&] {
        PlannedStmt *plan = engine::plan_whole(plan::with_custom_settings(pg::copy(values), settings),
                                               engine::reads_stored_rows, requery_text);
        // In its place, it may be run only for a few rows, by an index.
        if ((is_cheap = plan->planTree->total_cost <= max_cost))
            engine::run_plan(plan, take, requery_text);
    });
    return error || !is_cheap ? std::nullopt : std::optional(found);
}

std::optional<pg::Vector<uint32>> Membership::hashes(std::span<const char *const> settings, int most) const {
    Oid functions[2];
    std::optional<pg::Vector<Datum>> all =
        get_op_hash_functions(equality, &functions[0], &functions[1]) ? evaluate(settings, most) : std::nullopt;
    if (!all)
        return std::nullopt;
    FmgrInfo function;
    fmgr_info(functions[side], &function);
    pg::Vector<uint32> found;
    for (Datum value : *all)
        found.intern(hash_pinned(&function, value));
    return found;
}

namespace {

/// The operand compared with the values as constants. Null if that cannot be had.
Node *as_list(const Membership &membership, std::span<const char *const> settings) {
    constexpr int max_listed = 100;
    Node *column = pg::nth(pg::outputs_of(membership.values), 0);
    Oid type = exprType(column), array_type = get_array_type(type), collation = exprCollation(column);
    Oid equality = membership.side == 1 ? membership.equality : get_commutator(membership.equality);
    std::optional<pg::Vector<Datum>> all = IsA(pg::strip_relabels(membership.operand), Var) && OidIsValid(array_type) &&
                                                   OidIsValid(equality) && op_strict(equality) &&
                                                   op_mergejoinable(equality, type)
                                               ? membership.evaluate(settings, max_listed)
                                               : std::nullopt;
    if (!all)
        return nullptr;
    TypeCacheEntry *known = lookup_type_cache(type, 0);
    Node *operand = pg::copy(membership.operand);
    // With one value, an index can also give the order of the columns that follow.
    if (all->size() == 1)
        return pg::node(
            make_opclause(equality, BOOLOID, false, pg::expr(operand),
                          pg::expr(makeConst(type, -1, collation, known->typlen, (*all)[0], false, known->typbyval)),
                          InvalidOid, membership.collation));
    ArrayType *array =
        construct_array(all->begin(), all->size(), type, known->typlen, known->typbyval, known->typalign);
    ScalarArrayOpExpr *test = makeNode(ScalarArrayOpExpr);
    test->opno = equality;
    test->opfuncid = get_opcode(equality);
    test->useOr = true;
    test->inputcollid = membership.collation;
    test->args = list_make2(operand, makeConst(array_type, -1, collation, -1, PointerGetDatum(array), false, false));
    test->location = -1;
    return pg::node(test);
}

} // namespace

void list_memberships(Query *query, std::span<const char *const> settings) {
    pg::Vector<Node **> policies;
    // Those in a policy's own subqueries are left as they are.
    for (pg::Vector<Query *> rest = {query}; !rest.empty();) {
        Query *next = rest.back();
        rest.truncate(rest.size() - 1);
        for (RangeTblEntry *entry : pg::each<RangeTblEntry>(next->rtable)) {
            if (entry->rtekind == RTE_SUBQUERY)
                rest.push_back(entry->subquery);
            for (Node *&policy : pg::each<Node>(entry->securityQuals))
                policies.push_back(&policy);
        }
        for (const CommonTableExpr *with : pg::each<CommonTableExpr>(next->cteList))
            rest.push_back(castNode(Query, with->ctequery));
    }
    for (Node **policy : policies)
        for (Node *conjunct : pg::each<Node>(list_copy(make_ands_implicit(pg::expr(*policy)))))
            for (const Membership &membership :
                 IsA(conjunct, SubLink) ? memberships_in(conjunct) : pg::Vector<Membership>())
                if (Node *list = as_list(membership, settings))
                    *policy = make_and_qual(list, *policy);
}

} // namespace trickle::live
