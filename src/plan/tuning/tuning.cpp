#include "plan/tuning/tuner.hpp"

#include "plan/stages/block.hpp"
#include "plan/stages/fold.hpp"
#include "plan/dependencies/relations.hpp"

namespace trickle::plan {

int tuning_seed = 0;

namespace {

/// With less in every source, any plan is quick.
constexpr int min_pages = 32;
/// Each stage has a fixed cost, and the stored choices are smallints.
constexpr int max_tuned_stages = 200, max_places = 10'000;

pg::Vector<Oid> tables_behind(const Input &input) {
    pg::Vector<Oid> tables = {input.table};
    for (const Stage *stage : stages_behind({Block{{input}}}))
        for (const Block &block : stage->input)
            for (const Input &read : block.inputs)
                tables.intern(read.table);
    return tables;
}

} // namespace

bool Tuner::has_room() const {
    return circuit.stages.size() + planner_.stage_count < max_tuned_stages && places_ < max_places;
}

bool Tuner::record(bool pays) {
    if (workload_ && tuning_seed)
        pays =
            has_room() && (places_ == 0 ||
                           core::hash_bytes(core::bytes_of(places_), tuning_seed + workload_->changes.size()) % 3 != 0);
    places_++;
    if (pays)
        tuning_.choices = bms_add_member(tuning_.choices, places_);
    return bms_is_member(places_, tuning_.choices);
}

double Tuner::estimate(const Block &block, bool is_distinct) const {
    Bitmapset *tables = nullptr;
    for (int i = 0; i < block.inputs.size(); i++)
        if (!block.inputs[i].stage)
            tables = bms_add_member(tables, i + 1);
    Part part(block, tables);
    List *outputs = NIL;
    for (Node *output : pg::each<Node>(block.outputs))
        if (part.covers(output))
            outputs = lappend(outputs, output);
    return workload_->estimate(circuit, part.select(outputs), is_distinct);
}

int64 Tuner::pages(const Input &input) const {
    int64 pages = 0;
    for (const Source &source : circuit.sources)
        if (source.table == input.table && source.with_children == input.with_children)
            pages += pages_of(source.tables.span());
    return pages;
}

double Tuner::rows(const Input &input) const {
    Input plain = {.kind = Input::Kind::Table, .table = input.table, .with_children = input.with_children};
    // The server takes a table that was never vacuumed for ten pages at least.
    auto most = static_cast<double>(pages(input) * MaxHeapTuplesPerPage);
    return most > 0 ? std::min(most, rows(Block{{plain}})) : 0;
}

double Tuner::changes(const Input &input) const {
    int64 rows = 0;
    for (pg::Vector<Oid> tables = tables_behind(input); const Workload::Change &change : workload_->changes)
        rows += tables.contains(change.table) ? change.rows : 0;
    return static_cast<double>(rows);
}

bool Tuner::is_costly(const Input &input) const {
    return std::ranges::any_of(tables_behind(input), [&](Oid table) { return tuning_.costly_tables.contains(table); });
}

void Tuner::mark_costly(const Input &input) {
    for (pg::Vector<Oid> tables = tables_behind(input); const Workload::Change &change : workload_->changes)
        if (tables.contains(change.table))
            tuning_.costly_tables.intern(change.table);
}

const Stage *Tuner::store(const Block &rows, const char *purpose) {
    auto has_same_rows = [&](const Stage *stage) {
        const Block &own = stage->input[0];
        return is_same_block({own.inputs, own.conditions}, {rows.inputs, rows.conditions}) &&
               can_store(pg::types_of(list_concat_copy(own.outputs, rows.outputs)).span());
    };
    Stage **found = std::ranges::find_if(stored_, has_same_rows);
    Stage *stage =
        found != stored_.end()
            ? *found
            : stored_.push_back(Frame{planner_}.add_stage(Stage::Kind::Linear, {{rows.inputs, rows.conditions}}, {}));
    stage->purpose = purpose;
    for (Node *output : pg::each<Node>(rows.outputs))
        if (pg::intern(stage->input[0].outputs, output) == stage->columns.size()) {
            stage->columns.push_back(pg::ColumnType::of(output));
            stage->names.push_back(psprintf("c%d", stage->columns.size()));
        }
    return stage;
}

Stage *Tuner::fold(const Block &rows, List *keys, const pg::Vector<Measure> &measures, const char *purpose) {
    pg::Vector<SortGroupClause *> clauses;
    for (Node *key : pg::each<Node>(keys))
        clauses.push_back(pg::default_clause(exprType(key)));
    Stage *stage = fold_stage(Frame{planner_}, {rows}, keys, clauses, measures);
    stage->purpose = purpose;
    return stage;
}

bool is_tunable(const Stage &stage) {
    using enum Stage::Kind;
    return (stage.kind == Linear || stage.kind == Fold || stage.kind == Window || stage.kind == Tree) &&
           std::ranges::none_of(stage.input,
                                [](const Block &block) { return checkExprHasSubLink(pg::node(block.expressions())); });
}

bool is_large(const Circuit &circuit) {
    return tuning_seed || std::ranges::any_of(circuit.sources, [](const Source &source) {
               return pages_of(source.tables.span()) >= min_pages;
           });
}

bool may_be_tuned(const Circuit &circuit) {
    bool has_choice =
        circuit.stages.size() > 2 || std::ranges::any_of(circuit.stages, [](const Stage *stage) {
            return std::ranges::any_of(stage->input, [](const Block &block) {
                return block.inputs.size() > 1 || (block.conditions && !block.inputs.empty() && block.inputs[0].stage);
            });
        });
    return has_choice && is_large(circuit);
}

void tune(Circuit &circuit, Tuning &tuning, const Workload *workload) {
    Tuner tuner(circuit, tuning, workload);
    if (circuit.root().kind == Stage::Kind::Recompute || !tuner.choose([&] { return may_be_tuned(circuit); }))
        return;
    // Readers come first, so that what one stage takes on can go on to its own inputs.
    auto each_stage = [&](auto rewrite) {
        for (int i = circuit.stages.size() - 1; i >= 0; i--)
            if (is_tunable(*circuit.stages[i]))
                rewrite(*circuit.stages[i]);
        circuit.relist();
    };
    // Blocks may be shared with other stages.
    each_stage([](Stage &stage) { stage.input = project(stage.input, vars_for(types_of(stage.input).span())); });
    merge_equal_stages(circuit);
    circuit.relist();
    each_stage([&](Stage &stage) {
        push_conditions(circuit, stage);
        simplify_joins(stage);
    });
    each_stage([&](Stage &stage) { reduce_by_partner(tuner, stage); });
    each_stage([&](Stage &stage) { aggregate_early(tuner, stage); });
    each_stage([&](Stage &stage) { store_partners(tuner, stage); });
    merge_equal_stages(circuit);
    circuit.relist();
    circuit.is_tuned = true;
    // The first choice was to tune at all.
    circuit.has_tuning_stages = bms_num_members(tuning.choices) > 1;
}

} // namespace trickle::plan
