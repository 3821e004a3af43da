#include "engine/run.hpp"

#include "engine/apply.hpp"
#include "engine/fold.hpp"
#include "pg/locks.hpp"

namespace trickle::engine {

namespace {

using Kind = plan::Stage::Kind;

int64 pages_of(Oid table_oid) {
    Relation table = table_open(table_oid, AccessShareLock);
    int64 pages = RelationGetNumberOfBlocks(table);
    table_close(table, NoLock);
    return pages;
}

/// The indexes, in the bindings, of all that a stage reads.
pg::Vector<int> inputs_of(const plan::Stage &stage, const Bindings &bindings) {
    pg::Vector<int> indexes;
    for (const plan::Source &source : stage.recompute.sources)
        indexes.intern(bindings.index_of_table(source.table));
    for (const plan::Block &block : stage.input)
        for (const plan::Input &input : block.inputs)
            if (int index = bindings.index_of(input); index >= 0)
                indexes.intern(index);
    return indexes;
}

} // namespace

Run::Run(Program &program)
    : program_(program), pool_(pg::make_context("trickle deltas")), bindings_{&program.circuit, {}} {
    for (const plan::Source &source : program.circuit.sources)
        bindings_.inputs.push_back({.table = source.table, .columns = pg::members(source.columns)});
    for (const plan::Stage *stage : program.circuit.stages) {
        Bitmapset *columns = bms_add_range(nullptr, 1, stage->columns.size());
        bindings_.inputs.push_back({.table = program.storage[stage->number].table, .columns = pg::members(columns)});
        activity_.push_back({});
    }
}

Delta *Run::new_delta(std::span<const pg::ColumnType> columns) const {
    return Delta::create(RowShape(columns), pool_);
}

const char *Run::read_changes(int source, const feed::Reader &reader) {
    DeltaInput &input = bindings_.inputs[source];
    pg::Vector<pg::ColumnType> types;
    Relation table = table_open(input.table, AccessShareLock);
    for (int column : input.columns)
        types.push_back(pg::ColumnType::of(TupleDescAttr(RelationGetDescr(table), column - 1)));
    table_close(table, NoLock);

    input.delta = new_delta(types.span());
    auto add = [](void *delta, const Datum *values, const bool *nulls, int weight) {
        static_cast<Delta *>(delta)->add({values, nulls}, weight);
    };
    const char *problem = reader.read(program_.circuit.sources[source].columns, add, input.delta);
    input.delta->finish();
    return problem;
}

int64 Run::changes_into(const plan::Stage &stage) const {
    int64 changes = 0;
    for (int index : inputs_of(stage, bindings_))
        if (const Delta *delta = bindings_.inputs[index].delta)
            changes += delta->size();
    return changes;
}

PlanCache::Sizes Run::sizes_for(const plan::Stage &stage) const {
    PlanCache::Sizes sizes;
    bool joins =
        std::any_of(stage.input.begin(), stage.input.end(), [](const plan::Block &b) { return b.inputs.size() > 1; });
    for (int index : inputs_of(stage, bindings_)) {
        const DeltaInput &input = bindings_.inputs[index];
        sizes.push_back(input.has_changes() ? input.delta->size() : 0);
        sizes.push_back(input.has_changes() && !input.delta->is_in_memory());
        sizes.push_back(joins ? pages_of(input.table) + 1 : 0);
    }
    return sizes;
}

void Run::run_changes(const plan::Stage &stage, RowSink sink) {
    PlanCache &cache = program_.plans[stage.number];
    PlanCache::Sizes sizes = sizes_for(stage);
    PlannedStmt *plan = cache.find(sizes);
    if (plan == nullptr) {
        Query *query = changed_rows(stage.input, bindings_);
        plan = plan_with_deltas(stage.kind == Kind::Fold ? grouped(stage, query) : query, bindings_.inputs);
        cache.add(sizes, plan, program_.context);
    }
    run_with_deltas(plan, bindings_.inputs, sink);
}

/// Passes `sink` the rows that the stage's table should hold.
void Run::evaluate(const plan::Stage &stage, bool allow_parallel, RowSink sink) const {
    if (stage.kind == Kind::Recompute) {
        run_whole(pg::copy(stage.recompute.query), allow_parallel, sink);
    } else if (stage.kind == Kind::Linear) {
        run_whole(current_rows(stage.input, bindings_), allow_parallel, [&](Row row) { sink(row.after(1)); });
    } else {
        GroupCodec codec(stage);
        run_whole(grouped(stage, current_rows(stage.input, bindings_)), allow_parallel,
                  [&](Row group) { sink(codec.combine(group, codec.hash(group), nullptr).row); });
    }
}

Delta *Run::apply_difference(const plan::Stage &stage) {
    const Locator &locator = program_.storage[stage.number];
    Delta *difference = new_delta(arrangement_columns(stage).span());
    evaluate(stage, true, [&](Row row) { difference->add(row, 1); });
    scan_table(locator.table, [&](Row row) { difference->add(row, -1); });
    difference->finish();
    activity_[stage.number].rows = apply(*difference, locator);
    return difference;
}

Delta *Run::propagate_linear(const plan::Stage &stage) {
    Delta *change = new_delta(stage.columns.span());
    run_changes(stage, [&](Row row) { change->add(row.after(1), DatumGetInt64(row.values[0])); });
    change->finish();
    activity_[stage.number].rows = apply(*change, program_.storage[stage.number]);
    return change;
}

Delta *Run::propagate_fold(const plan::Stage &stage) {
    Delta *change = new_delta(stage.columns.span());
    FoldWriter writer(stage, program_.storage[stage.number], *change, pool_);
    run_changes(stage, [&](Row group) { writer.add_change(group); });

    for (const FoldWriter::UnknownGroups &unknown : writer.unknown_groups()) {
        unknown.keys->finish();
        bindings_.inputs.push_back({.delta = unknown.keys});
        Query *rows = rows_of_groups(stage, bindings_, bindings_.inputs.size() - 1, unknown.null_keys);
        run_with_deltas(plan_with_deltas(grouped(stage, rows), bindings_.inputs), bindings_.inputs,
                        [&](Row group) { writer.replace(group); });
    }
    activity_[stage.number].rows = writer.finish();
    change->finish();
    return change;
}

void Run::propagate() {
    for (const plan::Stage *stage : program_.circuit.stages) {
        int64 changes = activity_[stage->number].changes_in = changes_into(*stage);
        if (changes == 0 && !stage->recompute.is_polled)
            continue;
        if (stage->kind == Kind::Recompute && recomputed_ == nullptr)
            recomputed_ = stage;
        Delta *change = stage->kind == Kind::Recompute ? apply_difference(*stage)
                        : stage->kind == Kind::Fold    ? propagate_fold(*stage)
                                                       : propagate_linear(*stage);
        bindings_.inputs[bindings_.index_of(*stage)].delta = change;
    }
}

void Run::recompute() {
    for (const plan::Stage *stage : program_.circuit.stages)
        recompute(*stage);
}

void Run::recompute(const plan::Stage &stage) {
    apply_difference(stage)->release();
}

void Run::fill(const plan::Stage &stage) {
    Writer writer(program_.storage[stage.number].table);
    writer.clear();
    evaluate(stage, writer.is_bare(), [&](Row row) { writer.insert(row); });
    activity_[stage.number].rows = writer.finish();
}

pg::Vector<StageActivity> Run::finish() {
    for (const DeltaInput &input : bindings_.inputs)
        if (input.delta)
            input.delta->release();
    MemoryContextDelete(pool_);
    return activity_;
}

RowCounts compare(const Query *query, Oid table, std::span<const pg::ColumnType> columns) {
    Delta *difference = Delta::create(RowShape(columns), CurrentMemoryContext);
    run_whole(pg::copy(query), true, [&](Row row) { difference->add(row, 1); });
    scan_table(table, [&](Row row) { difference->add(row, -1); });
    difference->finish();
    RowCounts counts;
    for (Delta::Cursor cursor(*difference); cursor.next();)
        (cursor.weight() > 0 ? counts.inserted : counts.deleted) += std::abs(cursor.weight());
    difference->release();
    return counts;
}

} // namespace trickle::engine
