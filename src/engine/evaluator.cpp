#include "engine/evaluator.hpp"

#include "engine/keyed.hpp"
#include "engine/joins/render.hpp"
#include "engine/joins/term.hpp"
#include "plan/stages/block.hpp"
#include "plan/dependencies/relations.hpp"
#include "engine/joins/thresholds.hpp"
#include "core/hash.hpp"

namespace trickle::engine {

namespace {

int64 pages_of(const Bindings &bindings, const plan::Input &input) {
    return input.stage
               ? plan::pages_of({&bindings.of(input).table, 1})
               : plan::pages_of(bindings.circuit->sources[bindings.index_of_table(input.table, input.with_children)]
                                    .tables.span());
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

/// Or of several whose hashes, which are in the last column, are the same in their low bits.
int64 most_removed_of_a_key(const Delta &input) {
    std::array<int64, 1024> removed = {};
    input.each([&](Row row, int64 weight) {
        removed[DatumGetUInt64(row.values[input.shape().size() - 1]) % removed.size()] += std::max<int64>(-weight, 0);
    });
    return std::ranges::max(removed);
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
    // The address tells the stage's queries apart. A plan names its inputs by index, so it needs as many as it had.
    PlanCache::Sizes sizes = {-reinterpret_cast<std::intptr_t>(&rows), -bindings.inputs.size()};
    for (const plan::Block &block : rows) {
        auto changed =
            std::ranges::count_if(block.inputs, [&](const plan::Input &each) { return bindings.has_changes(each); });
        for (const plan::Input &read : block.inputs) {
            if (bindings.index_of(read) < 0)
                continue;
            const DeltaInput &input = bindings.of(read);
            int64 size = input.has_changes() ? input.delta->size() : 0;
            // A plan takes the old row of such a stage from its delta, so it cannot do without that.
            sizes.push_back(read.stage && read.stage->has_one_row() ? -1 - size : size);
            sizes.push_back(input.has_changes() && !input.delta->is_in_memory() ? -2 : -1);
            sizes.push_back(input.is_behind() ? -1 - static_cast<int>(input.applied) : -1);
            bool is_read = stage.kind == plan::Stage::Kind::Keyed || changed > input.has_changes();
            sizes.push_back(is_read ? pages_of(bindings, read) + 1 : 0);
        }
    }
    for (const Bindings::Range &range : bindings.ranges)
        sizes.push_back(-1 - static_cast<int64>(core::hash_bytes(nodeToString(range.condition), 0) >> 2));
    run_cached(plans_of(stage), sizes, bindings.inputs, make_plan, sink);
}

/// A change to columns that an input of a join does not read is none, and would cost all its matches twice.
void Evaluator::narrow(const plan::Linear &rows) {
    // Each use of a binding searches those that this adds.
    constexpr int max_blocks = 64;
    for (const plan::Block &block : rows.size() <= max_blocks ? rows : plan::Linear())
        for (int i = 0; block.inputs.size() > 1 && i < block.inputs.size(); i++) {
            const plan::Input &read = block.inputs[i];
            if (bindings.index_of(read) < 0)
                continue;
            // Plans name it by its index, so it gets one in any case.
            DeltaInput input = bindings.of(read);
            if (Bitmapset *columns =
                    input.has_changes() && input.delta->has_both_signs() ? block.columns_read(i) : nullptr;
                input.has_changes() && input.delta->has_both_signs() &&
                bms_num_members(columns) < input.columns.size()) {
                const Delta &whole = *std::exchange(input.delta, Delta::create(input.delta->shape(), pool_));
                RowBuffer row(input.columns.size());
                MemoryContext scratch = pg::make_context("trickle row");
                for (Delta::Cursor cursor(whole); cursor.next(); MemoryContextReset(scratch)) {
                    for (int column = 0; column < input.columns.size(); column++)
                        row.set(column, cursor.row().values[column],
                                cursor.row().nulls[column] || !bms_is_member(input.columns[column], columns));
                    pg::in_context(scratch, [&] { input.delta->add(row, cursor.weight()); });
                }
                MemoryContextDelete(scratch);
                input.delta->finish();
                temporary_.push_back(input.delta);
            }
            bindings.narrowed.push_back({&read, bindings.inputs.size()});
            bindings.inputs.push_back(input);
        }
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
    bindings.inputs.push_back({.delta = temporary_.push_back(change)});
    pg::add_from(query, delta_entry(bindings.inputs, bindings.inputs.size() - 1));
    return query;
}

void Evaluator::run_changes(const plan::Stage &stage, const plan::Linear &rows, RowSink sink) {
    auto for_stage = [&](Query *changes) {
        return stage.kind == plan::Stage::Kind::Fold ? grouped(stage, changes) : changes;
    };
    if (!bindings.has_changes(rows))
        return;
    int inputs_before = bindings.inputs.size();
    narrow(rows);
    if (bindings.has_changes(rows) && caution_ == Caution::Usual) {
        bind_thresholds(rows, bindings);
        auto make_plan = [&] { return plan_with_deltas(for_stage(changed_rows(rows, bindings)), bindings.inputs); };
        run_cached(stage, rows, make_plan, sink);
    } else if (bindings.has_changes(rows)) {
        pg::Vector<Query *> arms;
        for (const plan::Block &block : rows)
            if (bindings.has_changes(plan::Linear{block}))
                arms.push_back(cancel_first(block));
        run_once(for_stage(union_of_terms(arms)), sink);
    }
    bindings.inputs.truncate(inputs_before);
    bindings.narrowed = {};
    bindings.ranges = {};
    for (Delta *delta : std::exchange(temporary_, {}))
        delta->release();
}

Delta *Evaluator::changes_of(const plan::Stage &stage) {
    Delta *change = new_delta(plan::types_of(stage.input).span());
    run_changes(stage, stage.input, [&](Row row) { change->add_weighted(row); });
    change->finish();
    return change;
}

PlanCache::Sizes Evaluator::sizes_for(const plan::Stage &stage, const Delta &delta) const {
    PlanCache::Sizes sizes = {delta.is_in_memory() ? -1 : -2, delta.size()};
    for (const plan::Input &input :
         stage.kind == plan::Stage::Kind::Nearest ? stage.input[0].inputs : pg::Vector<plan::Input>())
        if (bindings.index_of(input) >= 0)
            sizes.push_back(pages_of(bindings, input) + 1);
    return sizes;
}

void Evaluator::run_keyed(const plan::Stage &stage, RowSink sink) {
    run_cached(
        stage, stage.input,
        [&] { return plan_with_deltas(keyed_changes(stage, bindings), bindings.inputs, stage.keyed.top.has_value()); },
        sink);
}

void Evaluator::preview_keyed(const plan::Stage &stage, Delta &change) {
    const Delta &input = *bindings.of(stage.keyed_input()).delta;
    int64 removed = stage.keyed.top ? most_removed_of_a_key(input) : 0;
    // Few sizes, so that their plans can be kept.
    auto spare =
        static_cast<int64>(stage.keyed.top ? std::bit_ceil(static_cast<uint64>(std::max<int64>(removed, 4))) : 0);
    auto run = [&](int64 which, auto make_query, RowSink sink) {
        PlanCache::Sizes sizes = {-1 - which, -1 - spare, -bindings.inputs.size(), input.is_in_memory() ? -1 : -2,
                                  input.size()};
        run_cached(
            plans_of(stage), sizes, bindings.inputs,
            [&] { return plan_with_deltas(make_query(), bindings.inputs, stage.keyed.top.has_value()); }, sink);
    };
    Delta *rows = new_delta(stage.keyed_input().columns.span());
    run(
        0, [&] { return stored_for_changed_keys(stage, stage.keyed_input(), bindings, spare); },
        [&](Row row) { rows->add(row, 1); });
    input.each([&](Row row, int64 weight) { rows->add(row, weight); });
    rows->finish();
    Delta *copies = rows->copies();
    rows->release();
    run(
        1, [&] { return stored_for_changed_keys(stage, stage, bindings, 0); }, [&](Row row) { change.add(row, -1); });
    run_over(
        stage, *copies, [&](Query *given) { return keyed_rows_over(stage, given); },
        [&](Row row) { change.add(row, 1); });
    copies->release();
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
