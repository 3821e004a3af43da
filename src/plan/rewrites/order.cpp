#include "plan/rewrites/order.hpp"

#include "plan/stages/fold.hpp"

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

/// The query's aggregates that have no order of their own, and may count on the one that rows arrive in.
pg::Vector<Aggref *> unordered_aggregates(const Query *query) {
    pg::Vector<Aggref *> found;
    pg::each_node(query->hasAggs ? list_make2(query->targetList, query->havingQual) : NIL, [&](Node *node, int depth) {
        auto *aggregate = reinterpret_cast<Aggref *>(node);
        pg::Vector<Measure> unused;
        if (depth == 0 && IsA(node, Aggref) && aggregate->agglevelsup == 0 && aggregate->aggkind == AGGKIND_NORMAL &&
            !aggregate->aggorder && !aggregate->aggdistinct && aggregate->args && !fold_aggregate(aggregate, unused))
            found.push_back(aggregate);
    });
    return found;
}

/// Adds a value to a list of outputs, and returns a clause that sorts by it.
SortGroupClause *sort_by(List *&outputs, Node *value, const SortGroupClause *order) {
    Index reference = 0;
    for (const TargetEntry *output : pg::each<TargetEntry>(outputs))
        reference = std::max(reference, output->ressortgroupref);
    TargetEntry *output =
        makeTargetEntry(pg::expr(value), static_cast<AttrNumber>(list_length(outputs) + 1), nullptr, true);
    output->ressortgroupref = reference + 1;
    outputs = lappend(outputs, output);
    return pg::clause_for(order, output->ressortgroupref);
}

List *sort_by_subquery(List *&outputs, const Query *subquery, int entry) {
    List *clauses = NIL;
    for (SortGroupClause *clause : pg::each<SortGroupClause>(subquery->sortClause)) {
        const TargetEntry *sorted = get_sortgroupclause_tle(clause, subquery->targetList);
        clauses = lappend(
            clauses, sort_by(outputs, pg::ColumnType::of(pg::node(sorted->expr)).var(entry, sorted->resno), clause));
    }
    return clauses;
}

/// Whether the window has no order of its own, and functions that count on the one that rows arrive in.
bool needs_order(const Query *query, const WindowClause *window) {
    if (window->orderClause)
        return false;
    // Without an order all rows are peers, and sorting would change that.
    bool is_needed = false,
         is_allowed = !(window->frameOptions & (FRAMEOPTION_EXCLUDE_GROUP | FRAMEOPTION_EXCLUDE_TIES));
    pg::each_node(query->targetList, [&](Node *node, int depth) {
        if (depth > 0 || !IsA(node, WindowFunc) || castNode(WindowFunc, node)->winref != window->winref)
            return;
        std::string_view name = get_func_name(castNode(WindowFunc, node)->winfnoid);
        is_needed = true;
        is_allowed &= !name.ends_with("rank") && name != "cume_dist";
    });
    return is_needed && is_allowed;
}

/// Whether the server gives the rows in an order that people count on, though nothing sorts them.
bool has_natural_order(const Query *query) {
    const auto *operation = reinterpret_cast<SetOperationStmt *>(query->setOperations);
    bool is_recursive = pg::any_node(query, [](Node *node, int) {
        return IsA(node, RangeTblEntry) && castNode(RangeTblEntry, node)->self_reference;
    });
    auto is_sorted = [](const RangeTblEntry *arm) { return arm->subquery && arm->subquery->sortClause; };
    return query->hasTargetSRFs ||
           (operation && (is_recursive ||
                          (operation->all && std::ranges::any_of(pg::each<RangeTblEntry>(query->rtable), is_sorted))));
}

/// Has order-dependent aggregates take the rows of the functions in FROM as those return them.
Query *with_function_order(Query *original) {
    auto is_function = [](const RangeTblEntry *entry) { return entry->rtekind == RTE_FUNCTION; };
    if (std::ranges::none_of(pg::each<RangeTblEntry>(original->rtable), is_function) ||
        unordered_aggregates(original).empty())
        return original;
    Query *query = pg::copy(original);
    pg::Vector<Aggref *> aggregates = unordered_aggregates(query);
    for (int index = 1; index <= list_length(query->rtable); index++) {
        RangeTblEntry *entry = rt_fetch(index, query->rtable);
        // One more column would change the whole row.
        if (!is_function(entry) || pg::any_node(query, [&](Node *node, int) {
                return IsA(node, Var) && castNode(Var, node)->varno == index && castNode(Var, node)->varattno == 0;
            }))
            continue;
        if (!std::exchange(entry->funcordinality, true))
            entry->eref->colnames = lappend(entry->eref->colnames, makeString(pstrdup("ordinality")));
        for (Aggref *aggregate : aggregates)
            aggregate->aggorder =
                lappend(aggregate->aggorder,
                        sort_by(aggregate->args, pg::ColumnType{INT8OID}.var(index, list_length(entry->eref->colnames)),
                                pg::default_clause(INT8OID)));
    }
    return query;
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
    bool aggregates = !unordered_aggregates(query).empty();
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
    if (subquery && !subquery->sortClause && has_natural_order(subquery) &&
        (!query->hasDistinctOn || !query->sortClause) && !query->groupClause)
        frame.give_up("an aggregate, a window or a LIMIT that relies on the order in which rows are produced");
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
        if (needs_order(query, window)) {
            window->orderClause = sort_by_subquery(query->targetList, subquery, index);
            // A frame of peers was the whole partition, and has to stay so.
            if (!(window->frameOptions & FRAMEOPTION_ROWS))
                window->frameOptions = (window->frameOptions & FRAMEOPTION_EXCLUSION) | FRAMEOPTION_NONDEFAULT |
                                       FRAMEOPTION_ROWS | FRAMEOPTION_BETWEEN | FRAMEOPTION_START_UNBOUNDED_PRECEDING |
                                       FRAMEOPTION_END_UNBOUNDED_FOLLOWING;
        }
    for (Aggref *aggregate : unordered_aggregates(query))
        aggregate->aggorder = sort_by_subquery(aggregate->args, subquery, index);
    return query;
}

} // namespace

void inherit_order(Frame &frame) {
    frame.query = with_function_order(with_inherited_order(frame, false));
}

} // namespace trickle::plan
