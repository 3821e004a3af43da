#include "engine/nearest/nearest.hpp"

#include "engine/joins/render.hpp"
#include "engine/nearest/search.hpp"
#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"
#include "plan/stages/native.hpp"

namespace trickle::engine {

namespace {

/// The query's columns from `first` on.
Query *select_all(Query *rows, int first = 0) {
    Query *query = pg::select_from(rows);
    for (Node *column :
         pg::each<Node>(list_copy_tail(plan::vars_for(pg::types_of(pg::outputs_of(rows)).span()), first)))
        pg::add_output(query, column);
    return query;
}

Query *limited(Query *query, int64 count) {
    query->limitCount = pg::int8_const(count);
    query->limitOption = LIMIT_OPTION_COUNT;
    return query;
}

/// The subquery for one outer row, whose columns are parameters. It returns the columns of the answer.
Query *first_rows(const plan::Stage &stage, const Bindings &bindings, bool with_ties) {
    const plan::Nearest &nearest = stage.nearest;
    plan::Block block = stage.input[0];
    List *outer = nearest.domain[0].outputs, *order = NIL, *outputs = NIL;
    for (int output : nearest.answer)
        outputs = lappend(outputs, list_nth(block.outputs, output));
    pg::Vector<pg::ColumnType> types = pg::types_of(outputs);
    for (const SortGroupClause *clause : pg::each<SortGroupClause>(nearest.order))
        order = lappend(
            order, pg::clause_for(clause, pg::intern(outputs, pg::nth(block.outputs, plan::column_of(clause))) + 2));
    block.outputs = outputs;
    block = plan::replace_vars(block, [&](const Var *var) -> Node * {
        if (var->varno > 1)
            return plan::moved(var, -1, 0);
        return plan::parameter(pg::intern(outer, plan::moved(var, 0, 0)) + 1,
                               pg::ColumnType::of(pg::node(const_cast<Var *>(var))));
    });
    block.inputs.erase(0);

    Query *rows = limited(current_rows({block}, bindings), nearest.count);
    for (TargetEntry *output : pg::each<TargetEntry>(rows->targetList))
        output->ressortgroupref = output->resno;
    rows->sortClause = order;
    if (with_ties) {
        rows->limitCount =
            order ? pg::int8_const(nearest.count + std::min(nearest.offset, INT64_MAX - nearest.count)) : nullptr;
        rows->limitOption = order ? LIMIT_OPTION_WITH_TIES : LIMIT_OPTION_COUNT;
    } else if (nearest.offset > 0) {
        rows->limitOffset = pg::int8_const(nearest.offset);
    }
    Query *found = pg::select_from(rows);
    for (int i = 0; i < types.size(); i++)
        pg::add_output(found, types[i].var(1, i + 2));
    return found;
}

/// Those rows, followed by the stage's flags.
Query *one_answer(const plan::Stage &stage, const Bindings &bindings) {
    const plan::Nearest &nearest = stage.nearest;
    // The branches of a UNION ALL run in turn, so the second is reached only if the first falls short.
    Query *found = first_rows(stage, bindings, false), *missing = pg::make_select();
    for (pg::ColumnType type : pg::types_of(pg::outputs_of(found)))
        pg::add_output(missing, type.null());
    pg::add_output(found, pg::bool_const(true));
    pg::add_output(missing, pg::bool_const(false));
    Query *answer = select_all(limited(select_all(pg::union_all({found, missing})), nearest.count));

    Node *is_last = pg::bool_const(true);
    if (nearest.count > 1) {
        WindowClause *window = makeNode(WindowClause);
        WindowFunc *number = plan::call_window(F_ROW_NUMBER);
        window->frameOptions = FRAMEOPTION_DEFAULTS;
        window->winref = number->winref = 1;
        answer->windowClause = list_make1(window);
        answer->hasWindowFuncs = true;
        is_last = pg::any_of(list_make2(plan::at_most(pg::int8_const(nearest.count), pg::node(number)),
                                        plan::negation(pg::copy(static_cast<Node *>(llast(pg::outputs_of(answer)))))));
    }
    pg::add_output(answer, is_last);
    return answer;
}

Query *answers_for(Query *outer_rows, const Query *one) {
    Query *query = select_all(outer_rows);
    Query *answer = plan::with_arguments(one, pg::outputs_of(query));
    RangeTblEntry *entry = pg::subquery_entry(answer);
    entry->lateral = true;
    for (Node *column :
         pg::each<Node>(plan::vars_for(pg::types_of(pg::outputs_of(answer)).span(), pg::add_from(query, entry))))
        pg::add_output(query, column);
    return query;
}

} // namespace

Query *all_answers(const plan::Stage &stage, const Bindings &bindings) {
    return answers_for(select_all(current_rows(stage.nearest.domain, bindings), 1), one_answer(stage, bindings));
}

Query *all_candidates(const plan::Stage &stage, const Bindings &bindings) {
    return answers_for(select_all(current_rows(stage.nearest.domain, bindings), 1), first_rows(stage, bindings, true));
}

void change_answers(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator, Delta &change) {
    std::span<const pg::ColumnType> outer = stage.columns.span().first(list_length(stage.nearest.domain[0].outputs));
    Delta *doubted = evaluator.new_delta(outer), *outer_rows = evaluator.new_delta(outer),
          *asked = evaluator.new_delta(outer);
    Writer writer(locator.table);
    find_doubted_answers(stage, writer.table(), evaluator, [&](Row row) { doubted->add(row, 1); });
    doubted->finish();

    // An outer row's weight then says whether it has come, has gone, is in doubt, or is in doubt and has gone.
    constexpr int64 in_doubt = 4;
    MemoryContext row_context = pg::make_context("trickle row");
    auto each_row = [&](Delta *rows, auto visit) {
        for (Delta::Cursor cursor(*rows); cursor.next(); MemoryContextReset(row_context))
            pg::in_context(row_context, [&] { visit(cursor.row(), cursor.weight()); });
        rows->release();
    };
    each_row(doubted, [&](Row row, int64) { outer_rows->add(row, in_doubt); });
    evaluator.run_changes(stage, stage.nearest.domain, [&](Row row) { outer_rows->add_weighted(row); });
    outer_rows->finish();

    Lookup lookup(locator, writer);
    RowShape shape(outer);
    each_row(outer_rows, [&](Row row, int64 weight) {
        if (weight == 1 || weight == in_doubt)
            asked->add(row, 1);
        if (weight == 1)
            return;
        lookup.start(row, shape.hash(row, locator.columns.span()));
        while (TupleTableSlot *stored = lookup.next())
            if (shape.same(Row::of(stored), row))
                change.add(Row::of(stored), -1);
    });
    lookup.end();
    writer.finish();

    asked->finish();
    if (asked->size() > 0)
        evaluator.run_over(
            stage, *asked, [&](Query *rows) { return answers_for(rows, one_answer(stage, evaluator.bindings)); },
            [&](Row row) { change.add(row, 1); });
    asked->release();
}

} // namespace trickle::engine
