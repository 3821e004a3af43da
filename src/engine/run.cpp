#include "engine/run.hpp"

#include "engine/storage/apply.hpp"
#include "engine/storage/arrangement.hpp"
#include "engine/fixpoint.hpp"
#include "engine/aggregates/fold.hpp"
#include "engine/keyed.hpp"
#include "engine/joins/render.hpp"
#include "engine/joins/prefilter.hpp"
#include "pg/session/progress.hpp"
#include "engine/windows/window.hpp"
#include "engine/aggregates/sorted_groups.hpp"
#include "engine/nearest/nearest.hpp"
#include "feed/capture/pending.hpp"
#include "pg/trees/formula.hpp"
#include "pg/ddl/ddl.hpp"
#include "plan/explain.hpp"

namespace trickle::engine {

using Kind = plan::Stage::Kind;

Run::Run(Program &program, Caution caution) : program_(program), evaluator_(program, caution) {
    for (int stage = 0; stage < program.circuit.stages.size(); stage++)
        activity_.push_back({});
}

const char *Run::read_changes(int source, std::span<const TableChanges> tables, PreviewInput preview) {
    DeltaInput &input = evaluator_.bindings.inputs[source];
    pg::Vector<pg::ColumnType> types;
    pg::Vector<Form_pg_attribute> columns;
    Relation table = table_open(input.table, AccessShareLock);
    TupleDesc all_columns = CreateTupleDescCopy(RelationGetDescr(table));
    for (int column : input.columns)
        types.push_back(pg::ColumnType::of(columns.push_back(TupleDescAttr(all_columns, column - 1))));
    table_close(table, NoLock);

    input.delta = evaluator_.new_delta(types.span());
    // A row that came and went between two refreshes may be one that the prefilter fails on.
    Prefilter prefilter =
        evaluator_.caution() == Caution::Usual ? Prefilter(program_, source, input.delta->shape()) : Prefilter();
    input.is_prefiltered = prefilter.is_active();
    std::optional<pg::Formula> is_wanted;
    if (preview.conditions != NIL)
        is_wanted.emplace(pg::all_of(preview.conditions), types.span());
    auto add = [&](Row row, int64 weight) {
        if (prefilter.passes(row) && (!is_wanted || is_wanted->holds(row.values, row.nulls)))
            input.delta->add(row, weight);
    };
    auto pass_on = [](void *to, const Datum *values, const bool *nulls, int weight) {
        (*static_cast<decltype(add) *>(to))({values, nulls}, weight);
    };
    for (const TableChanges &changes : tables) {
        for (int i = 0; i < changes.columns.size(); i++)
            columns[i]->attnum = static_cast<AttrNumber>(changes.columns[i]);
        if (const char *problem = changes.captured ? changes.captured->read(columns.span(), pass_on, &add) : nullptr)
            return psprintf("table \"%s\" %s", get_rel_name(pg::exists(changes.table) ? changes.table : input.table),
                            problem);
        for (std::string_view batch :
             changes.has_unwritten ? feed::unwritten_batches(changes.table) : pg::Vector<std::string_view>())
            if (const char *problem = feed::read_batch(batch, columns.span(), pass_on, &add))
                return problem;
        if (changes.contents_weight != 0)
            scan_table(
                changes.table, [&](Row row) { add(row, changes.contents_weight); }, changes.columns.span());
    }
    if (preview.overlay) {
        input.applied = tables.empty() ? DeltaInput::Applied::None : DeltaInput::Applied::Some;
        pg::Vector<int> places;
        for (int place = 0; Form_pg_attribute column : pg::live_columns(input.table))
            if (place++; input.columns.contains(column->attnum))
                places.push_back(place - 1);
        RowBuffer captured(places.size());
        preview.overlay->each([&](Row row, int64 weight) {
            for (int i = 0; i < places.size(); i++)
                captured.set(i, row.values[places[i]], row.nulls[places[i]]);
            add(captured, weight);
        });
    }
    input.delta->finish();
    return nullptr;
}

void Run::evaluate(const plan::Stage &stage, bool allow_parallel, RowSink sink) const {
    const Bindings &bindings = evaluator_.bindings;
    if (stage.kind == Kind::Linear) {
        run_whole(current_rows(stage.input, bindings), allow_parallel, [&](Row row) { sink(row.after(1)); });
    } else if (stage.kind == Kind::Nearest) {
        run_whole(all_answers(stage, bindings), allow_parallel, sink);
    } else if (stage.kind == Kind::Window) {
        evaluate_window(stage, bindings, allow_parallel, sink);
    } else if (stage.fold.is_shown_whole && stage.number == 0 && program_.circuit.query) {
        // No state is wanted, and the server's own aggregates are quicker than ours.
        run_whole(program_.circuit.rewritten ? program_.circuit.rewritten : program_.circuit.query, allow_parallel,
                  sink);
    } else if (stage.kind == Kind::Fold) {
        GroupCodec codec(stage);
        run_whole(grouped(stage, current_rows(stage.input, bindings)), allow_parallel,
                  [&](Row group) { sink(codec.combine(group, codec.keys().hash(group), nullptr).row); });
    } else {
        run_whole(stage.kind == Kind::Keyed ? keyed_rows(stage, bindings) : stage.recompute.query, allow_parallel,
                  sink);
    }
}

template <class Work>
void Run::work_on(const plan::Stage &stage, Work work) {
    pg::own_progress->step = stage.number + 1;
    pg::own_progress->steps = program_.circuit.stages.size();
    TimestampTz start = GetCurrentTimestamp();
    work();
    activity_[stage.number].microseconds += GetCurrentTimestamp() - start;
}

Delta *Run::write_to_target(Delta &change) {
    Delta *followed = program_.target->followed(change);
    activity_.back().rows = program_.target->write(*followed);
    return followed;
}

Delta *Run::difference_of(const plan::Stage &stage) {
    Delta *difference = evaluator_.new_delta(arrangement_columns(stage).span());
    evaluate(stage, true, [&](Row row) { difference->add(row, 1); });
    auto subtract = [&](Row row) { difference->add(row, -1); };
    has_target(stage) ? program_.target->scan(subtract) : scan_table(program_.storage[stage.number].table, subtract);
    difference->finish();
    return difference;
}

Delta *Run::apply_difference(const plan::Stage &stage) {
    const Locator &locator = program_.storage[stage.number];
    Delta *difference = difference_of(stage);
    if (has_target(stage))
        return write_to_target(*difference);
    activity_[stage.number].rows =
        stage.kind == Kind::Window ? apply_to_window(stage, *difference, locator.table) : apply(*difference, locator);
    return difference;
}

Delta *Run::propagate_fold(const plan::Stage &stage, Writer::Access access) {
    Bindings &bindings = evaluator_.bindings;
    Delta *change = evaluator_.new_delta(stage.columns.span());
    FoldWriter writer(stage, bindings, program_.storage[stage.number], *change, evaluator_.pool(), access);
    evaluator_.run_changes(stage, stage.input, [&](Row group) { writer.add_change(group); });
    // The caller's subtransaction is rolled back, which closes what is open.
    if (!writer.unknown_groups().empty() && bindings.is_behind(stage.input))
        return nullptr;

    for (const FoldWriter::UnknownGroups &unknown : writer.unknown_groups()) {
        unknown.keys->finish();
        bindings.inputs.push_back({.delta = unknown.keys});
        Query *rows = rows_of_groups(stage, bindings, bindings.inputs.size() - 1, unknown.null_keys);
        evaluator_.run_once(grouped(stage, rows), [&](Row group) { writer.replace(group); });
        bindings.inputs.truncate(bindings.inputs.size() - 1);
    }
    activity_[stage.number].rows = writer.finish();
    return change;
}

Delta *Run::propagate(const plan::Stage &stage) {
    if (stage.kind == Kind::Recompute || stage.kind == Kind::Clock)
        return apply_difference(stage);
    if (stage.kind == Kind::Fold)
        return propagate_fold(stage);
    const Locator &locator = program_.storage[stage.number];
    RowCounts &counts = activity_[stage.number].rows;
    Delta *change = evaluator_.new_delta(stage.columns.span());
    auto add = [&](Row row) { change->add_weighted(row); };
    if (stage.kind == Kind::Fixpoint)
        counts = propagate_fixpoint(stage, locator, evaluator_, *change);
    else if (stage.kind == Kind::Tree)
        counts = propagate_trees(stage, locator, evaluator_, *change);
    else if (stage.kind == Kind::Window)
        counts = propagate_window(stage, evaluator_, *change);
    else if (stage.kind == Kind::Nearest)
        change_answers(stage, locator, evaluator_, *change);
    else if (stage.kind == Kind::Keyed)
        evaluator_.run_keyed(stage, add);
    else
        evaluator_.run_changes(stage, stage.input, add);
    change->finish();
    if (has_target(stage))
        return write_to_target(*change);
    if (stage.kind == Kind::Linear || stage.kind == Kind::Keyed || stage.kind == Kind::Nearest)
        counts = apply(*change, locator);
    return change;
}

void Run::propagate(bool moves_clock) {
    for (const plan::Stage *stage : program_.circuit.stages) {
        int64 changes = activity_[stage->number].changes_in = evaluator_.changes_into(*stage);
        if (stage->kind == Kind::Clock ? !moves_clock : changes == 0 && !stage->recompute.is_polled)
            continue;
        if (stage->kind == Kind::Recompute && recomputed_ == nullptr)
            recomputed_ = stage;
        Delta *change = nullptr;
        work_on(*stage, [&] { change = propagate(*stage); });
        evaluator_.bindings.of(*stage).delta = change;
    }
}

Delta *Run::preview(const plan::Stage &stage) {
    if (stage.kind == Kind::Clock)
        return difference_of(stage);
    if (stage.kind == Kind::Fold)
        return propagate_fold(stage, Writer::Access::ReadOnly);
    if (stage.kind != Kind::Linear && stage.kind != Kind::Keyed)
        return nullptr;
    Delta *change = evaluator_.new_delta(stage.columns.span());
    if (stage.kind == Kind::Keyed)
        evaluator_.preview_keyed(stage, *change);
    else
        evaluator_.run_changes(stage, stage.input, [&](Row row) { change->add_weighted(row); });
    change->finish();
    return change;
}

const char *Run::preview() {
    for (const plan::Stage *stage : program_.circuit.stages) {
        if (evaluator_.changes_into(*stage) == 0 && !stage->recompute.is_polled)
            continue;
        Delta *change = preview(*stage);
        if (change == nullptr)
            return psprintf("its %s stage cannot follow these changes without writing", plan::kind_name(*stage));
        DeltaInput &output = evaluator_.bindings.of(*stage);
        output.delta = change;
        output.applied = DeltaInput::Applied::None;
    }
    return nullptr;
}

void Run::recompute() {
    for (const plan::Stage *stage : program_.circuit.stages)
        recompute(*stage);
}

void Run::recompute(const plan::Stage &stage) {
    work_on(stage, [&] {
        if (reads_itself(stage))
            write_all_rows(stage);
        else if (&stage == &program_.circuit.root())
            evaluator_.bindings.of(stage).delta = apply_difference(stage);
        else
            apply_difference(stage)->release();
    });
}

void Run::fill(const plan::Stage &stage) {
    work_on(stage, [&] { write_all_rows(stage); });
}

void Run::write_all_rows(const plan::Stage &stage) {
    Oid table = program_.storage[stage.number].table;
    Writer writer(table);
    writer.remove_if([](TupleTableSlot *) { return true; });
    // Else a snapshot from before it has taken over would find the table empty.
    if (OidIsValid(pg::replaced_by(table)))
        writer.freeze();
    if (!reads_itself(stage))
        evaluate(stage, writer.is_bare(), [&](Row row) { writer.insert(row); });
    RowCounts &counts = activity_[stage.number].rows = writer.finish();
    if (std::optional<Locator> locator = reads_itself(stage) ? locate_arrangement(stage, table) : std::nullopt) {
        RowCounts filled = (stage.kind == Kind::Tree ? fill_trees : fill_fixpoint)(stage, *locator, evaluator_);
        counts.inserted = filled.inserted - filled.deleted;
    }
}

const Delta *Run::output() const {
    return evaluator_.bindings.of(program_.circuit.root()).delta;
}

pg::Vector<StageActivity> Run::finish() {
    evaluator_.finish();
    return activity_;
}

} // namespace trickle::engine
