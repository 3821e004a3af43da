#include "plan/order.hpp"

#include "plan/fold.hpp"

extern "C" {
#include "catalog/pg_aggregate.h"
}

namespace trickle::plan {

namespace {

/// The entry of a query's FROM list, if it has just one.
RangeTblEntry *only_entry(const Query *query, int &index) {
    List *items = query->jointree->fromlist;
    if (query->setOperations || list_length(items) != 1 || !IsA(linitial(items), RangeTblRef))
        return nullptr;
    index = linitial_node(RangeTblRef, items)->rtindex;
    return rt_fetch(index, query->rtable);
}

bool passes_order_on(const Query *query) {
    return !query->hasAggs && !query->groupClause && !query->groupingSets && !query->hasWindowFuncs &&
           (!query->distinctClause || query->hasDistinctOn);
}

bool needs_order(Node *node) {
    const auto *aggregate = reinterpret_cast<Aggref *>(node);
    pg::Vector<Measure> unused;
    return IsA(node, Aggref) && aggregate->agglevelsup == 0 && aggregate->aggkind == AGGKIND_NORMAL &&
           !aggregate->aggorder && !aggregate->aggdistinct && aggregate->args && !fold_aggregate(aggregate, unused);
}

/// Adds the subquery's sort columns to a list of outputs, and returns clauses that sort by them.
List *sort_by_subquery(List *&outputs, const Query *subquery, int entry) {
    Index reference = 0;
    for (const TargetEntry *output : pg::each<TargetEntry>(outputs))
        reference = std::max(reference, output->ressortgroupref);
    List *clauses = NIL;
    for (SortGroupClause *clause : pg::each<SortGroupClause>(subquery->sortClause)) {
        const TargetEntry *sorted = get_sortgroupclause_tle(clause, subquery->targetList);
        Node *value = pg::ColumnType::of(pg::node(sorted->expr)).var(entry, sorted->resno);
        TargetEntry *output =
            makeTargetEntry(pg::expr(value), static_cast<AttrNumber>(list_length(outputs) + 1), nullptr, true);
        output->ressortgroupref = ++reference;
        outputs = lappend(outputs, output);
        clauses = lappend(clauses, pg::clause_for(clause, reference));
    }
    return clauses;
}

/// Whether the window has no order of its own, and functions that count on the one that rows arrive in.
bool needs_order(const Query *query, const WindowClause *window) {
    if (window->orderClause)
        return false;
    // With the default frame, sorting changes which rows are peers, so only functions that ignore peers allow it.
    bool counts_rows = window->frameOptions & FRAMEOPTION_ROWS, is_needed = false, is_allowed = true;
    pg::each_node(query->targetList, [&](Node *node, int depth) {
        if (depth > 0 || !IsA(node, WindowFunc) || castNode(WindowFunc, node)->winref != window->winref)
            return;
        std::string_view name = get_func_name(castNode(WindowFunc, node)->winfnoid);
        bool is_positional = name == "row_number" || name == "lag" || name == "lead" || name == "ntile";
        is_needed = true;
        is_allowed &= is_positional || (counts_rows && !name.ends_with("rank") && name != "cume_dist");
    });
    return is_needed && is_allowed;
}

/// Returns the query itself if it inherits nothing.
Query *with_inherited_order(const Frame &frame, bool is_order_wanted) {
    check_stack_depth();
    Query *query = frame.query;
    int index = 0;
    RangeTblEntry *entry = only_entry(query, index);
    bool sorts =
        passes_order_on(query) &&
        (query->hasDistinctOn || (!query->sortClause && (is_order_wanted || query->limitCount || query->limitOffset)));
    List *expressions = list_make2(query->targetList, query->havingQual);
    bool aggregates = query->hasAggs &&
                      pg::any_node(expressions, [](Node *node, int depth) { return depth == 0 && needs_order(node); });
    bool numbers = !query->hasAggs && !query->groupClause &&
                   std::ranges::any_of(pg::each<WindowClause>(query->windowClause),
                                       [&](const WindowClause *w) { return needs_order(query, w); });
    if (!entry || !(sorts || aggregates || numbers))
        return query;
    Query *subquery = entry->rtekind == RTE_CTE && !entry->self_reference ? inlined_cte(frame, entry)
                      : entry->rtekind == RTE_SUBQUERY                    ? entry->subquery
                                                                          : nullptr;
    if (subquery)
        subquery = with_inherited_order(Frame{frame.planner, &frame, subquery}, true);
    if (subquery == nullptr || subquery->sortClause == NIL)
        return query;

    query = pg::copy(query);
    entry = rt_fetch(index, query->rtable);
    entry->rtekind = RTE_SUBQUERY;
    entry->subquery = subquery;
    frame.planner.ordered.push_back(subquery);
    if (sorts)
        query->sortClause = list_concat(query->sortClause, sort_by_subquery(query->targetList, subquery, index));
    for (WindowClause *window : pg::each<WindowClause>(numbers ? query->windowClause : NIL))
        if (needs_order(query, window))
            window->orderClause = sort_by_subquery(query->targetList, subquery, index);
    pg::each_node(list_make2(query->targetList, query->havingQual), [&](Node *node, int depth) {
        if (depth == 0 && needs_order(node))
            castNode(Aggref, node)->aggorder = sort_by_subquery(castNode(Aggref, node)->args, subquery, index);
    });
    return query;
}

} // namespace

void inherit_order(Frame &frame) {
    frame.query = with_inherited_order(frame, false);
}

} // namespace trickle::plan
