#include "plan/stages/keyed.hpp"

#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"
#include "plan/clauses/correlation.hpp"
#include "plan/stages/types.hpp"

namespace trickle::plan {

namespace {

Node *key_hash(const pg::Vector<pg::ColumnType> &types, const pg::Vector<SortGroupClause *> &keys) {
    List *arguments = list_make1(pg::bool_const(true));
    for (int key = 0; key < std::min(keys.size(), FUNC_MAX_ARGS - 1); key++)
        if (keys[key]->eqop == lookup_type_cache(types[key].type, TYPECACHE_EQ_OPR)->eq_opr)
            arguments = lappend(arguments, column(types, key));
    return call_private("key_hash", {ANYOID}, INT8OID, arguments);
}

/// Whether a row's sort values fit in an index entry; null if they always do.
Node *fits_in_index(const pg::Vector<pg::ColumnType> &types, List *order) {
    List *tests = NIL;
    for (const SortGroupClause *clause : pg::each<SortGroupClause>(order)) {
        Node *value = column(types, static_cast<int>(clause->tleSortGroupRef) - 1);
        int room = max_key_bytes / order->length;
        Node *length = pg::call(F_OCTET_LENGTH_BYTEA, INT4OID, list_make1(image_of(value)));
        if (max_bytes_of(pg::ColumnType::of(value)) > room)
            tests = lappend(tests, at_most(pg::call(F_INT8_INT4, INT8OID, list_make1(length)), pg::int8_const(room)));
    }
    return tests ? pg::all_of(tests) : nullptr;
}

List *shifted(List *clauses, int by) {
    List *moved_clauses = NIL;
    for (const SortGroupClause *clause : pg::each<SortGroupClause>(clauses))
        moved_clauses = lappend(moved_clauses, pg::clause_for(clause, clause->tleSortGroupRef + by));
    return moved_clauses;
}

Node *ranking(Oid function) {
    WindowFunc *call = makeNode(WindowFunc);
    call->winfnoid = function;
    call->wintype = INT8OID;
    call->location = -1;
    return pg::node(call);
}

} // namespace

Stage *begin_keyed(const Frame &frame, const Linear &rows, const pg::Vector<SortGroupClause *> &keys, List *order,
                   const char *purpose) {
    pg::Vector<pg::ColumnType> types = types_of(rows);
    List *outputs = vars_for(types.span());
    if (Node *fits = fits_in_index(types, order))
        outputs = lappend(outputs, fits);
    Linear input = project(rows, lappend(outputs, key_hash(types, keys)));
    const Stage *stored = frame.add_stage(Stage::Kind::Linear, input, types_of(input));

    Stage *stage = frame.add_stage(Stage::Kind::Keyed, {scan_of(stored)}, {});
    stage->keyed = {.keys = keys, .query = pg::make_select(), .purpose = purpose};
    stage->keyed.fits_column = stored->columns.size() > types.size() + 1 ? types.size() + 1 : 0;
    for (int key = 0; key < keys.size(); key++)
        pg::add_output(stage->keyed.query, column(types, key))->ressortgroupref = key + 1;
    return stage;
}

void finish_keyed(Stage *stage) {
    Query *query = stage->keyed.query;
    const pg::Vector<pg::ColumnType> &input = stage->keyed_input().columns;
    TargetEntry *hash = pg::add_output(query, column(input, input.size() - 1));
    hash->ressortgroupref = hash->resno;
    if (query->hasAggs)
        query->groupClause = lcons(pg::clause_for(pg::default_clause(INT8OID), hash->resno), query->groupClause);
    stage->columns = pg::types_of(pg::outputs_of(query));
    for (int i = 1; i <= stage->columns.size(); i++)
        stage->names.push_back(psprintf("c%d", i));
}

Linear add_windows(const Frame &frame, const Linear &rows, const pg::Vector<Window> &windows, const char *purpose) {
    // The partition's columns go first once more, as keys, and those of the correlation before them.
    pg::Vector<pg::ColumnType> types = types_of(rows);
    List *outputs = NIL;
    for (const SortGroupClause *clause : pg::each<SortGroupClause>(windows[0].clause->partitionClause))
        outputs = lappend(outputs, column(types, static_cast<int>(clause->tleSortGroupRef) - 1));
    Linear input = project(rows, list_concat(outputs, vars_for(types.span())));
    Correlation correlation = decorrelate(frame, input);
    pg::Vector<SortGroupClause *> keys = correlation.keys.copy();
    keys.append(pg::each<SortGroupClause>(windows[0].clause->partitionClause));

    Stage *stage = begin_keyed(frame, input, keys, shifted(windows[0].clause->orderClause, keys.size()), purpose);
    Query *query = stage->keyed.query;
    query->hasWindowFuncs = true;
    List *partition = NIL, *values = NIL;
    for (int key = 0; key < keys.size(); key++)
        partition = lappend(partition, pg::clause_for(keys[key], key + 1));
    for (int i = keys.size(); i < keys.size() + types.size(); i++) {
        values = lappend(values, column(stage->keyed_input().columns, i));
        pg::add_output(query, pg::nth(values, i - keys.size()))->ressortgroupref = i + 1;
    }
    for (const Window &window : windows) {
        WindowClause *clause = pg::copy(window.clause);
        clause->name = clause->refname = nullptr;
        clause->partitionClause = partition;
        clause->orderClause = shifted(clause->orderClause, keys.size());
        query->windowClause = lappend(query->windowClause, clause);
        clause->winref = list_length(query->windowClause);
        for (Node *function : pg::each<Node>(window.functions))
            castNode(WindowFunc, pg::add_output(query, substitute(function, values))->expr)->winref = clause->winref;
    }
    finish_keyed(stage);

    Block block = correlation.scan(stage);
    block.outputs = list_delete_last(list_copy_tail(block.outputs, keys.size() - correlation.keys.size()));
    return {block};
}

Linear first_rows(const Frame &frame, const Linear &rows, List *partition, List *order, Node *count, Node *offset,
                  bool with_ties, const char *purpose) {
    WindowClause *clause = makeNode(WindowClause);
    clause->partitionClause = partition;
    clause->orderClause = order;
    clause->frameOptions = FRAMEOPTION_DEFAULTS;
    List *functions =
        with_ties ? list_make2(ranking(F_ROW_NUMBER), ranking(F_RANK_)) : list_make1(ranking(F_ROW_NUMBER));
    Linear ranked = add_windows(frame, rows, {{clause, functions}}, purpose);

    int width = list_length(rows[0].outputs);
    pg::Vector<pg::ColumnType> types = types_of(ranked);
    auto limit = [](Node *skipped, Node *taken) {
        return eval_const_expressions(
            nullptr, call_private("last_place", {INT8OID, INT8OID}, INT8OID, list_make2(skipped, taken)));
    };
    Node *zero = pg::int8_const(0), *skipped = offset ? limit(offset, zero) : zero;
    if (offset)
        ranked = filter(ranked, less_than(skipped, column(types, width)));
    if (count)
        ranked = filter(ranked, at_most(column(types, width + with_ties), limit(skipped, count)));
    // The ties of the last row that is skipped are not wanted.
    if (count && with_ties)
        ranked = filter(ranked, less_than(zero, limit(zero, count)));
    ranked[0].outputs = list_copy_head(ranked[0].outputs, width);
    return ranked;
}

} // namespace trickle::plan
