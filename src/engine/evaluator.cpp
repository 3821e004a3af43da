#include "engine/evaluator.hpp"

#include "engine/keyed.hpp"
#include "engine/joins/render.hpp"
#include "engine/joins/term.hpp"
#include "plan/stages/block.hpp"
#include "plan/dependencies/relations.hpp"

namespace trickle::engine {

namespace {

int64 pages_of(const plan::Circuit &circuit, int index, const DeltaInput &input) {
    return plan::pages_of(index < circuit.sources.size() ? circuit.sources[index].tables.span()
                                                         : std::span(&input.table, 1));
}

void add_inputs(const plan::Linear &rows, const Bindings &bindings, pg::Vector<int> &indexes) {
    for (const plan::Block &block : rows)
        for (const plan::Input &input : block.inputs)
            if (int index = bindings.index_of(input); index >= 0)
                indexes.intern(index);
}

/// An equality of plain columns is what keeps a join from being a cross product, and does not fail.
bool is_safe(Node *condition) {
    auto is_column = [](Node *side) { return IsA(pg::strip_relabels(side), Var); };
    return !contain_leaked_vars(condition) ||
           (is_opclause(condition) && get_mergejoin_opfamilies(castNode(OpExpr, condition)->opno) &&
            std::ranges::any_of(pg::each<Node>(castNode(OpExpr, condition)->args), is_column) &&
            !pg::any_node(condition, [](Node *node, int) { return IsA(node, CaseExpr); }));
}

} // namespace

Evaluator::Evaluator(Program &program, Caution caution)
    : bindings{&program.circuit, {}}, program_(program), caution_(caution), pool_(pg::make_context("trickle deltas")) {
    for (const plan::Source &source : program.circuit.sources)
        bindings.inputs.push_back(
            {.table = source.table, .with_children = source.with_children, .columns = pg::members(source.columns)});
    for (const plan::Stage *stage : program.circuit.stages) {
        Bitmapset *columns = bms_add_range(nullptr, 1, stage->columns.size());
        bindings.inputs.push_back({.table = program.storage[stage->number].table, .columns = pg::members(columns)});
    }
}

int64 Evaluator::changes_into(const plan::Stage &stage) const {
    pg::Vector<int> indexes;
    for (const plan::Source &source : stage.recompute.sources)
        indexes.intern(bindings.index_of_table(source.table, source.with_children));
    add_inputs(stage.input, bindings, indexes);
    add_inputs(stage.fixpoint.step, bindings, indexes);
    int64 changes = 0;
    for (int index : indexes)
        if (const Delta *delta = bindings.inputs[index].delta)
            changes += delta->size();
    return changes;
}

template <class MakePlan>
void Evaluator::run_cached(const plan::Stage &stage, const plan::Linear &rows, MakePlan make_plan, RowSink sink) {
    bool reads_tables = stage.kind == plan::Stage::Kind::Keyed ||
                        std::ranges::any_of(rows.span(), [](const plan::Block &b) { return b.inputs.size() > 1; });
    pg::Vector<int> indexes;
    add_inputs(rows, bindings, indexes);
    // The address tells the stage's queries apart.
    PlanCache::Sizes sizes = {-reinterpret_cast<std::intptr_t>(&rows)};
    for (int index : indexes) {
        const DeltaInput &input = bindings.inputs[index];
        sizes.push_back(input.has_changes() ? input.delta->size() : 0);
        sizes.push_back(input.has_changes() && !input.delta->is_in_memory() ? -2 : -1);
        sizes.push_back(reads_tables ? pages_of(program_.circuit, index, input) + 1 : 0);
    }

    run_cached(moves_threshold(rows, bindings) ? nullptr : plans_of(stage), sizes, bindings.inputs, make_plan, sink);
}

/// Works out the change in the columns that the block reads, and returns a query for the rest of the block over that.
Query *Evaluator::cancel_first(const plan::Block &block) {
    plan::Block raw = {block.inputs};
    List *deferred = NIL;
    for (Node *condition : pg::each<Node>(block.conditions)) {
        List *&conditions = is_safe(condition) ? raw.conditions : deferred;
        conditions = lappend(conditions, condition);
    }
    auto over_raw = [&](List *expressions) {
        return pg::rewrite(expressions, [&](Node *node) {
            return IsA(node, Var) ? pg::ColumnType::of(node).var(1, pg::intern(raw.outputs, node) + 2) : nullptr;
        });
    };
    Query *query = pg::make_select();
    query->jointree->quals = pg::all_of(over_raw(deferred));
    for (Node *output : pg::each<Node>(lcons(weight_type.var(1, 1), over_raw(block.outputs))))
        pg::add_output(query, output);
    query->hasSubLinks = checkExprHasSubLink(pg::node(block.expressions()));

    Delta *change = new_delta(pg::types_of(raw.outputs).span());
    run_once(changed_rows({raw}, bindings), [&](Row row) { change->add_weighted(row); });
    change->finish();
    bindings.inputs.push_back({.delta = change});
    pg::add_from(query, delta_entry(bindings.inputs, bindings.inputs.size() - 1));
    return query;
}

void Evaluator::run_changes(const plan::Stage &stage, const plan::Linear &rows, RowSink sink) {
    auto for_stage = [&](Query *changes) {
        return stage.kind == plan::Stage::Kind::Fold ? grouped(stage, changes) : changes;
    };
    if (!bindings.has_changes(rows))
        return;
    if (caution_ == Caution::Usual) {
        auto make_plan = [&] { return plan_with_deltas(for_stage(changed_rows(rows, bindings)), bindings.inputs); };
        run_cached(stage, rows, make_plan, sink);
        return;
    }
    int inputs_before = bindings.inputs.size();
    pg::Vector<Query *> arms;
    for (const plan::Block &block : rows)
        if (bindings.has_changes(plan::Linear{block}))
            arms.push_back(cancel_first(block));
    run_once(for_stage(union_of_terms(arms)), sink);
    for (; bindings.inputs.size() > inputs_before; bindings.inputs.truncate(bindings.inputs.size() - 1))
        bindings.inputs.back().delta->release();
}

Delta *Evaluator::changes_of(const plan::Stage &stage) {
    Delta *change = new_delta(plan::types_of(stage.input).span());
    run_changes(stage, stage.input, [&](Row row) { change->add_weighted(row); });
    change->finish();
    return change;
}

PlanCache::Sizes Evaluator::sizes_for(const plan::Stage &stage, const Delta &delta) const {
    PlanCache::Sizes sizes = {delta.is_in_memory() ? -1 : -2, delta.size()};
    pg::Vector<int> indexes;
    add_inputs(stage.kind == plan::Stage::Kind::Nearest ? stage.input : plan::Linear(), bindings, indexes);
    for (int index : indexes)
        sizes.push_back(pages_of(program_.circuit, index, bindings.inputs[index]) + 1);
    return sizes;
}

void Evaluator::run_keyed(const plan::Stage &stage, RowSink sink) {
    run_cached(
        stage, stage.input,
        [&] { return plan_with_deltas(keyed_changes(stage, bindings), bindings.inputs, stage.keyed.top.has_value()); },
        sink);
}

void Evaluator::run_once(Query *query, RowSink sink) const {
    run_cached(
        nullptr, {}, bindings.inputs, [&] { return plan_with_deltas(query, bindings.inputs); }, sink);
}

void Evaluator::finish() {
    for (const DeltaInput &input : bindings.inputs)
        if (input.delta)
            input.delta->release();
    MemoryContextDelete(pool_);
}

} // namespace trickle::engine
