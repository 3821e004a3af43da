#include "plan/stages/keyed.hpp"

#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"
#include "plan/clauses/correlation.hpp"
#include "plan/stages/types.hpp"

namespace trickle::plan {

namespace {

/// Whether a row's sort values fit in an index entry; null if they always do.
Node *fits_in_index(const pg::Vector<pg::ColumnType> &types, List *order) {
    List *tests = NIL;
    for (const SortGroupClause *clause : pg::each<SortGroupClause>(order)) {
        Node *value = column(types, column_of(clause));
        int room = max_key_bytes / order->length;
        Node *length = pg::call(F_OCTET_LENGTH_BYTEA, INT4OID, list_make1(image_of(value)));
        if (max_bytes_of(pg::ColumnType::of(value)) > room)
            tests = lappend(tests, at_most(pg::call(F_INT8_INT4, INT8OID, list_make1(length)), pg::int8_const(room)));
    }
    return tests ? pg::all_of(tests) : nullptr;
}

} // namespace

Stage *begin_keyed(const Frame &frame, const Linear &rows, const pg::Vector<SortGroupClause *> &keys, List *order,
                   const char *purpose) {
    pg::Vector<pg::ColumnType> types = types_of(rows);
    List *outputs = vars_for(types.span());
    if (Node *fits = fits_in_index(types, order))
        outputs = lappend(outputs, fits);
    Linear input = project(rows, lappend(list_copy(outputs), key_hash(outputs, keys)));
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

Linear keyed_windows(const Frame &frame, const Linear &rows, const pg::Vector<WindowCall> &calls, const char *purpose,
                     const Block *in_order) {
    // The partition's columns go first once more, as keys, and those of the correlation before them.
    pg::Vector<pg::ColumnType> types = types_of(rows);
    List *outputs = NIL;
    for (const SortGroupClause *clause : pg::each<SortGroupClause>(calls[0].clause->partitionClause))
        outputs = lappend(outputs, column(types, column_of(clause)));
    Linear input = project(rows, list_concat(outputs, vars_for(types.span())));
    Correlation correlation = decorrelate(frame, input);
    pg::Vector<SortGroupClause *> keys = correlation.keys.copy();
    keys.append(pg::each<SortGroupClause>(calls[0].clause->partitionClause));

    Stage *stage = begin_keyed(frame, input, keys, shifted(calls[0].clause->orderClause, keys.size()), purpose);
    Query *query = stage->keyed.query;
    query->hasWindowFuncs = true;
    List *partition = NIL, *values = NIL;
    for (int key = 0; key < keys.size(); key++)
        partition = lappend(partition, pg::clause_for(keys[key], key + 1));
    for (int i = keys.size(); i < keys.size() + types.size(); i++) {
        values = lappend(values, column(stage->keyed_input().columns, i));
        pg::add_output(query, pg::nth(values, i - keys.size()))->ressortgroupref = i + 1;
    }
    pg::Vector<WindowClause *> windows;
    for (const WindowCall &call : calls) {
        int number = windows.intern(call.clause) + 1;
        if (number > list_length(query->windowClause)) {
            WindowClause *clause = pg::copy(call.clause);
            clause->partitionClause = partition;
            clause->orderClause = shifted(clause->orderClause, keys.size());
            clause->winref = number;
            query->windowClause = lappend(query->windowClause, clause);
        }
        castNode(WindowFunc, pg::add_output(query, substitute(pg::node(call.function), values))->expr)->winref = number;
    }
    stage->keyed.in_order = in_order;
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
    pg::Vector<WindowCall> calls = {{clause, call_window(F_ROW_NUMBER)}};
    if (with_ties)
        calls.push_back({clause, call_window(F_RANK_)});
    Linear ranked = keyed_windows(frame, rows, calls, purpose);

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
