#include "live/definition/member_values.hpp"

#include "engine/joins/execute.hpp"
#include "live/definition/occurrences.hpp"
#include "live/results/rows.hpp"
#include "pg/fence.hpp"
#include "pg/trees/queries.hpp"
#include "plan/dependencies/settings.hpp"

namespace trickle::live {

namespace {

/// In the planner's units: about as much as a quick requery.
constexpr Cost max_cost = 5000;

/// Empty if it looks dear, fails, or gives more values than `most`.
std::optional<pg::Vector<Datum>> evaluate(const Query *values, std::span<const char *const> settings, int most) {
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

/// The operand compared with the values as constants. Null if that cannot be had.
Node *as_list(const Membership &membership, std::span<const char *const> settings) {
    constexpr int max_listed = 100;
    Node *column = pg::nth(pg::outputs_of(membership.values), 0);
    Oid type = exprType(column), array_type = get_array_type(type), collation = exprCollation(column);
    Oid equality = membership.side == 1 ? membership.equality : get_commutator(membership.equality);
    std::optional<pg::Vector<Datum>> all = IsA(pg::strip_relabels(membership.operand), Var) && OidIsValid(array_type) &&
                                                   OidIsValid(equality) && op_strict(equality) &&
                                                   op_mergejoinable(equality, type)
                                               ? evaluate(membership.values, settings, max_listed)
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

std::optional<pg::Vector<uint32>> hashes_of(const Membership &membership, std::span<const char *const> settings,
                                            int most) {
    Oid functions[2];
    std::optional<pg::Vector<Datum>> all = get_op_hash_functions(membership.equality, &functions[0], &functions[1])
                                               ? evaluate(membership.values, settings, most)
                                               : std::nullopt;
    if (!all)
        return std::nullopt;
    FmgrInfo function;
    fmgr_info(functions[membership.side], &function);
    pg::Vector<uint32> found;
    for (Datum value : *all)
        found.intern(hash_pinned(&function, value));
    return found;
}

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
