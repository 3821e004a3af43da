// One query level, clause by clause, in the order in which SQL evaluates them.
#include "plan/stages/block.hpp"
#include "plan/clauses/grouping.hpp"
#include "plan/stages/keyed.hpp"
#include "plan/rewrites/order.hpp"
#include "plan/clauses/aggregates.hpp"
#include "plan/stages/calls.hpp"
#include "plan/clauses/correlation.hpp"
#include "plan/stages/nearest.hpp"

namespace trickle::plan {

namespace {

/// The select list, with nulls for what is there only for an ORDER BY that decides nothing.
List *targets_of(Query *query, bool keep_order) {
    keep_order |= query->limitCount || query->limitOffset || query->hasDistinctOn || query->hasTargetSRFs;
    List *deciding = list_concat_copy(query->groupClause, query->distinctClause);
    for (const WindowClause *window : pg::each<WindowClause>(query->windowClause))
        deciding = list_concat(list_concat(deciding, window->partitionClause), window->orderClause);
    List *targets = NIL;
    for (TargetEntry *entry : pg::each<TargetEntry>(query->targetList)) {
        bool is_needed =
            !entry->resjunk || keep_order || get_sortgroupref_clause_noerr(entry->ressortgroupref, deciding);
        targets = lappend(targets, is_needed ? pg::node(entry->expr) : pg::ColumnType{BOOLOID}.null());
    }
    return castNode(List, pg::expand_group_references(query, pg::node(targets)));
}

Linear plan_distinct(const Frame &frame, const Linear &rows) {
    const Query *query = frame.query;
    if (query->hasDistinctOn) {
        // ORDER BY starts with the DISTINCT ON columns, which are the same within a group.
        List *order = NIL;
        for (SortGroupClause *clause : pg::each<SortGroupClause>(query->sortClause))
            if (!get_sortgroupref_clause_noerr(clause->tleSortGroupRef, query->distinctClause))
                order = lappend(order, clause);
        return first_rows(frame, rows, by_position(query, query->distinctClause), by_position(query, order),
                          pg::int8_const(1), nullptr, false, "DISTINCT ON");
    }
    pg::Vector<pg::ColumnType> types = types_of(rows);
    pg::Vector<SortGroupClause *> keys;
    List *others = NIL;
    for (TargetEntry *entry : pg::each<TargetEntry>(query->targetList))
        if (entry->resjunk)
            others = lappend(others, types[entry->resno - 1].null());
        else
            keys.push_back(get_sortgroupref_clause(entry->ressortgroupref, query->distinctClause));
    Block block = group_rows(frame, rows, keys, NIL);
    block.outputs = list_concat(block.outputs, others);
    return {block};
}

/// Whether the server expands the select list's sets only after sorting, as it does if it need not sort by any.
bool postpones_sets(const Query *query) {
    return query->hasTargetSRFs && query->sortClause &&
           std::ranges::none_of(pg::each<TargetEntry>(query->targetList), [](const TargetEntry *entry) {
               return entry->ressortgroupref && expression_returns_set(pg::node(entry->expr));
           });
}

/// DISTINCT ON, for targets that are yet to be expanded. Returns them, rewritten to read the rows that are left.
List *plan_distinct_first(Frame &frame, List *targets) {
    List *carried = NIL;
    for (Node *target : pg::each<Node>(targets))
        carried = lappend(carried, expression_returns_set(target) ? pg::bool_const(true) : target);
    List *rewritten = castNode(List, over_columns(frame, pg::node(targets), carried));
    List *columns = frame.restart_with(plan_distinct(frame, select(frame.scopes, carried)), frame.new_entry());
    return castNode(List, substitute(pg::node(rewritten), columns));
}

Linear plan_limit(Frame &frame, const Linear &rows) {
    const Query *query = frame.query;
    // The server stops a recursion that nobody reads to the end, and some rely on that to end at all.
    auto is_fixpoint = [](const Stage *stage) { return stage->kind == Stage::Kind::Fixpoint; };
    if (query->sortClause == NIL && std::ranges::any_of(stages_behind(rows), is_fixpoint))
        frame.give_up("LIMIT without ORDER BY over WITH RECURSIVE");
    if (postpones_sets(query) ||
        (query->sortClause == NIL && (query->hasTargetSRFs || (query->setOperations && frame.parent))))
        frame.give_up("a LIMIT that relies on the order in which rows are produced");
    if (!query->limitOffset && constant_integer(query->limitCount).value_or(0) > 0 && at_most_one(rows))
        return rows;

    std::optional<int64> taken = constant_integer(query->limitCount),
                         skipped = query->limitOffset ? constant_integer(query->limitOffset) : 0;
    if (taken > 0 && skipped >= 0 && query->limitOption != LIMIT_OPTION_WITH_TIES)
        if (std::optional<Block> nearest = nearest_rows(frame, rows, by_position(query, query->sortClause),
                                                        taken.value_or(0), skipped.value_or(0)))
            return {*nearest};

    List *outputs = frame.restart_with(rows, frame.new_entry());
    int width = list_length(outputs);
    Node *count = over_columns(frame, lift(frame, query->limitCount), outputs);
    Node *offset = over_columns(frame, lift(frame, query->limitOffset), outputs);
    Linear first = first_rows(frame, select(frame.scopes, outputs), NIL, by_position(query, query->sortClause), count,
                              offset, query->limitOption == LIMIT_OPTION_WITH_TIES, "LIMIT");
    first[0].outputs = list_copy_head(first[0].outputs, width);
    return first;
}

/// OFFSET 0 and LIMIT ALL are there only to steer the server's planner.
bool has_limit(const Query *query) {
    auto is_absent = [](Node *clause, bool or_zero) {
        const auto *value = reinterpret_cast<Const *>(clause ? eval_const_expressions(nullptr, clause) : nullptr);
        return !value ||
               (IsA(value, Const) && (value->constisnull || (or_zero && DatumGetInt64(value->constvalue) == 0)));
    };
    return checkExprHasSubLink(pg::node(list_make2(query->limitCount, query->limitOffset))) ||
           !is_absent(query->limitCount, false) || !is_absent(query->limitOffset, true);
}

} // namespace

List *by_position(const Query *query, List *clauses) {
    List *positions = NIL;
    for (SortGroupClause *clause : pg::each<SortGroupClause>(clauses))
        positions =
            lappend(positions, pg::clause_for(clause, get_sortgroupclause_tle(clause, query->targetList)->resno));
    return positions;
}

/// The set-returning entries of a select list run in step with each other, so they are one input.
List *plan_set_returning(Frame &frame, List *targets) {
    List *sets = NIL, *outputs = NIL;
    int entry = frame.new_entry();
    for (Node *target : pg::each<Node>(targets)) {
        if (expression_returns_set(target)) {
            sets = lappend(sets, target);
            target = pg::ColumnType::of(target).var(entry, list_length(sets));
        }
        outputs = lappend(outputs, target);
    }
    for (Scope &scope : sets ? frame.scopes : Scopes()) {
        int varno = scope.add_input(
            {.kind = Input::Kind::Sets, .sets = castNode(List, scope.translate(pg::node(sets))), .alias = "sets"});
        scope.bind({{entry, list_length(sets)}}, vars_for(pg::types_of(sets).span(), varno));
    }
    return outputs;
}

Linear plan_select(Frame &frame) {
    bool keep_order = frame.planner.ordered.contains(frame.query);
    inherit_order(frame);
    Query *query = frame.query;
    Linear rows;
    if (query->setOperations) {
        rows = plan_set_operation(frame, query->setOperations);
    } else {
        join_from_item(frame, pg::node(query->jointree));
        List *targets = targets_of(query, keep_order);
        if (query->hasAggs || query->groupClause || query->groupingSets || query->havingQual) {
            Node *having = pg::expand_group_references(query, query->havingQual);
            targets = plan_grouping(frame, targets, lappend(list_copy(targets), having));
            add_where(frame, static_cast<Node *>(llast(targets)));
            targets = list_delete_last(targets);
        }
        if (query->hasWindowFuncs)
            targets = plan_windows(frame, targets);
        targets = castNode(List, lift(frame, pg::node(targets)));
        bool is_distinct_first = query->hasDistinctOn && postpones_sets(query);
        targets = plan_set_returning(frame, is_distinct_first ? plan_distinct_first(frame, targets) : targets);
        rows = select(frame.scopes, targets);
        if (query->distinctClause && !is_distinct_first)
            rows = plan_distinct(frame, rows);
    }
    return has_limit(query) ? plan_limit(frame, rows) : rows;
}

} // namespace trickle::plan
