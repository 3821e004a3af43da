#include "engine/keyed.hpp"

#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"

namespace trickle::engine {

namespace {

/// Adds the columns of one of its range table entries to a query's outputs.
Query *with_columns(Query *query, const pg::Vector<pg::ColumnType> &types, int entry) {
    for (Node *var : pg::each<Node>(plan::vars_for(types.span(), entry)))
        pg::add_output(query, var);
    return query;
}

Query *all_rows(const plan::Stage &stage, const Bindings &bindings) {
    Query *query = pg::make_select();
    pg::add_table_entry(query, bindings.of(stage).table, AccessShareLock);
    pg::list_last_entry(query);
    return with_columns(query, stage.columns, 1);
}

/// The stage's query and filter over some rows of its input.
Query *evaluated_over(const plan::Stage &stage, Query *input) {
    Query *inner = pg::copy(stage.keyed.query);
    pg::add_from(inner, pg::subquery_entry(input));
    Query *query = pg::select_from(inner);
    query->jointree->quals = pg::all_of(stage.keyed.filter);
    for (int i = 0; i < stage.columns.size(); i++)
        pg::add_output(query, bms_is_member(i + 1, stage.keyed.unread_columns) ? stage.columns[i].null()
                                                                               : plan::column(stage.columns, i));
    return query;
}

/// The distinct keys in the input's delta, then their hash.
Query *changed_keys(const plan::Stage &stage, const Bindings &bindings) {
    const plan::Stage &input = stage.keyed_input();
    Query *query = pg::make_select();
    pg::add_from(query, delta_entry(bindings.inputs, bindings.index_of(input)));
    auto add_key = [&](int column, const SortGroupClause *clause) {
        TargetEntry *output = pg::add_output(query, input.columns[column].var(1, column + 2));
        output->ressortgroupref = output->resno;
        query->groupClause = lappend(query->groupClause, pg::clause_for(clause, output->resno));
    };
    for (int key = 0; key < stage.keyed.keys.size(); key++)
        add_key(key, stage.keyed.keys[key]);
    add_key(input.columns.size() - 1, pg::default_clause(INT8OID));
    return query;
}

/// The rows that `holder`, the stage or its input, stores for a changed key, which is so many query levels up.
Query *rows_of_key(const plan::Stage &stage, const plan::Stage &holder, const Bindings &bindings, int levels_up) {
    Query *query = all_rows(holder, bindings);
    int keys = stage.keyed.keys.size(), hash = holder.columns.size() - 1;
    auto changed = [&](int column, int key) {
        return plan::moved_up(holder.columns[column].var(1, key + 1), levels_up);
    };
    List *same_keys = NIL;
    for (int key = 0; key < keys; key++)
        same_keys = lappend(same_keys, pg::equal_or_both_null(stage.keyed.keys[key], plan::column(holder.columns, key),
                                                              changed(key, key)));
    // The keys only settle collisions of the hash, and must not sway the planner's estimate.
    query->jointree->quals =
        pg::all_of(list_make2(pg::compare(pg::default_clause(INT8OID)->eqop, plan::column(holder.columns, hash),
                                          changed(hash, keys), InvalidOid),
                              pg::coalesce(pg::all_of(same_keys), pg::bool_const(false))));
    return query;
}

/// Enough of a key's input to rank its top: the first rows in the ordered index, and any too large to be in it.
Query *top_of_key(const plan::Stage &stage, const plan::Keyed::Top &top, const Bindings &bindings) {
    int fits_column = stage.keyed.fits_column, levels_up = fits_column ? 2 : 1;
    Query *first = rows_of_key(stage, stage.keyed_input(), bindings, levels_up);
    for (TargetEntry *output : pg::each<TargetEntry>(first->targetList))
        output->ressortgroupref = output->resno;
    first->sortClause = top.order;
    first->limitCount = pg::int8_const(top.count);
    first->limitOption = top.with_ties ? LIMIT_OPTION_WITH_TIES : LIMIT_OPTION_COUNT;
    if (fits_column == 0)
        return first;
    Query *large = rows_of_key(stage, stage.keyed_input(), bindings, levels_up);
    Node *fits = pg::ColumnType{BOOLOID}.var(1, fits_column);
    first->jointree->quals = make_and_qual(first->jointree->quals, fits);
    large->jointree->quals = make_and_qual(large->jointree->quals, plan::negation(fits));
    return pg::union_all({first, large});
}

Query *for_changed_keys(const plan::Stage &stage, const Bindings &bindings, Query *rows_of_one) {
    Query *query = pg::select_from(changed_keys(stage, bindings));
    RangeTblEntry *entry = pg::subquery_entry(rows_of_one);
    entry->lateral = true;
    pg::add_from(query, entry);
    return with_columns(query, pg::types_of(pg::outputs_of(rows_of_one)), 2);
}

Query *weighted(Query *rows, int64 weight) {
    Query *query = pg::select_from(rows);
    pg::add_output(query, pg::int8_const(weight));
    return with_columns(query, pg::types_of(pg::outputs_of(rows)), 1);
}

} // namespace

Query *keyed_rows(const plan::Stage &stage, const Bindings &bindings) {
    return evaluated_over(stage, all_rows(stage.keyed_input(), bindings));
}

Query *stored_for_changed_keys(const plan::Stage &stage, const plan::Stage &holder, const Bindings &bindings,
                               int64 spare) {
    std::optional<plan::Keyed::Top> top = &holder == &stage ? std::nullopt : stage.keyed.top;
    if (top)
        top->count += std::min(spare, INT64_MAX - top->count);
    return for_changed_keys(stage, bindings,
                            top ? top_of_key(stage, *top, bindings) : rows_of_key(stage, holder, bindings, 1));
}

Query *keyed_rows_over(const plan::Stage &stage, Query *input) {
    return evaluated_over(stage, input);
}

Query *keyed_changes(const plan::Stage &stage, const Bindings &bindings) {
    const std::optional<plan::Keyed::Top> &top = stage.keyed.top;
    Query *input = top ? top_of_key(stage, *top, bindings) : rows_of_key(stage, stage.keyed_input(), bindings, 1);
    return pg::union_all({weighted(for_changed_keys(stage, bindings, rows_of_key(stage, stage, bindings, 1)), -1),
                          weighted(evaluated_over(stage, for_changed_keys(stage, bindings, input)), 1)});
}

} // namespace trickle::engine
