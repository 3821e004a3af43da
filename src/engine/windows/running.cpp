#include "engine/windows/running.hpp"

namespace trickle::engine {

Runner::Runner(const plan::Stage &stage, RowSink sink)
    : stage_(stage), sink_(sink), order_(stage.columns.span(), stage.ordering.clauses), width_(stage.columns.size()),
      first_(width_ - stage.window.running.size()),
      holds_peers_(std::ranges::any_of(stage.window.running, &plan::Window::Running::waits_for_peers)),
      context_(CreateStandaloneExprContext()), last_(RowShape(stage.columns.span()).descriptor()), row_(width_ + 1),
      peers_(tuplestore_begin_heap(false, false, refresh_memory / 4)),
      peer_(MakeSingleTupleTableSlot(RowShape(stage.columns.span()).descriptor(0, 1), &TTSOpsMinimalTuple)) {
    for (const plan::Window::Running &running : stage.window.running)
        steps_.push_back(ExecInitExpr(expression_planner(pg::expr(running.step)), nullptr));
    pg::Vector<pg::ColumnType> columns = stage.columns.copy();
    columns.append(std::array{pg::ColumnType{BOOLOID}, pg::ColumnType{INT8OID}});
    context_->ecxt_scantuple = MakeSingleTupleTableSlot(RowShape(columns.span()).descriptor(), &TTSOpsVirtual);
}

void Runner::resume(TupleTableSlot *before) {
    last_.clear();
    if (before)
        last_.hold(Row::of(before));
}

bool Runner::continues_group(Row row) const {
    return goes_by_peers() && !last_.is_empty() && order_.compare(last_, row, stage_.window.peer_columns) == 0;
}

void Runner::add(Row row, int64 number) {
    const plan::Window &window = stage_.window;
    int agreement = last_.is_empty() ? -1 : order_.agreement(last_, row);
    bool starts_partition = agreement < stage_.ordering.keys, starts_group = agreement < window.peer_columns;
    if (starts_group)
        flush();
    rows_ = starts_partition ? 0 : rows_;

    TupleTableSlot *slot = ExecClearTuple(context_->ecxt_scantuple);
    auto set = [&](int column, Datum value, bool is_null) {
        slot->tts_values[column] = value;
        slot->tts_isnull[column] = is_null;
    };
    row.copy_to(slot->tts_values, slot->tts_isnull, first_);
    for (int i = 0; i < steps_.size(); i++)
        if (const Const *initial = window.running[i].initial; starts_partition)
            set(first_ + i, initial->constvalue, initial->constisnull);
        else
            set(first_ + i, Row(last_).values[first_ + i], Row(last_).nulls[first_ + i]);
    set(width_, BoolGetDatum(starts_group), false);
    set(width_ + 1, Int64GetDatum(rows_++), false);
    ExecStoreVirtualTuple(slot);

    ResetExprContext(context_);
    row.copy_to(row_.values, row_.nulls, first_);
    for (int i = 0; i < steps_.size(); i++)
        row_.values[first_ + i] = ExecEvalExprSwitchContext(steps_[i], context_, &row_.nulls[first_ + i]);
    row_.set(width_, Int64GetDatum(number));
    if (holds_peers_)
        tuplestore_putvalues(peers_, peer_->tts_tupleDescriptor, row_.values, row_.nulls);
    else
        sink_(row_);
    last_.hold(row_);
}

void Runner::flush() {
    if (!holds_peers_)
        return;
    auto next = [&] {
        return pg::in_context(peer_->tts_mcxt, [&] { return tuplestore_gettupleslot(peers_, true, false, peer_); });
    };
    while (next()) {
        CHECK_FOR_INTERRUPTS();
        Row::of(peer_).copy_to(row_.values, row_.nulls, width_ + 1);
        for (int column = first_; column < width_; column++)
            if (stage_.window.running[column - first_].waits_for_peers)
                row_.set(column, Row(last_).values[column], Row(last_).nulls[column]);
        ResetExprContext(context_);
        pg::in_context(context_->ecxt_per_tuple_memory, [&] { sink_(row_); });
    }
    tuplestore_clear(peers_);
}

void Runner::end() {
    flush();
    tuplestore_end(peers_);
}

namespace {

/// Has the runner go on from the stored row before the place, and the scan from the place.
void resume_at(Row place, Runner &runner, Pass &pass) {
    int count = runner.goes_by_peers() ? pass.window.peer_columns : pass.order().size();
    pass.scan.seek(place, count, BackwardScanDirection, false);
    TupleTableSlot *before = pass.scan.next();
    runner.resume(before);

    // A rank counts the rows before its group, so the rows of that group are left to count.
    if (before && pass.window.rank >= 0) {
        int column = pass.shape().size() - pass.window.running.size() + pass.window.rank;
        int64 rows = DatumGetInt64(Row::of(before).values[column]);
        while ((before = pass.scan.next()) && runner.continues_group(Row::of(before)))
            rows++;
        runner.count_rows(rows);
    }
    pass.scan.seek(place, count, ForwardScanDirection, true);
}

} // namespace

void run_on_from(SortedRows &places, Pass &pass) {
    int width = pass.shape().size(), count = pass.window.running.size();
    // Whether what follows the last row, or its group, may be wrong.
    bool is_unsettled = false;
    auto write = [&](Row row) {
        is_unsettled |=
            pass.set_columns(DatumGetInt64(row.values[width]), width - count, count, row.after(width - count));
    };
    Runner runner(pass.stage, write);
    int unit = runner.goes_by_peers() ? pass.window.peer_columns : pass.order().size();
    HeldRow start(pass.shape().descriptor());

    // False once the stored values agree again.
    auto visit = [&](TupleTableSlot *stored) {
        Row row = Row::of(stored);
        if (!runner.continues_group(row)) {
            runner.flush();
            if (!std::exchange(is_unsettled, false))
                return false;
        }
        // The values of a row that has just come say nothing of the next one's.
        for (std::optional<Row> place; (place = places.current()) && pass.order().compare(*place, row, unit) <= 0;
             places.advance())
            is_unsettled |= pass.order().compare(*place, row, unit) == 0;
        runner.add(row, address_of(stored));
        return true;
    };

    MemoryContext row_context = pg::make_context("trickle row");
    for (places.rewind(); std::optional<Row> place = places.current();) {
        start.hold(*place);
        pg::in_context(row_context, [&] { resume_at(start, runner, pass); });
        is_unsettled = true;
        TupleTableSlot *stored;
        while ((stored = pass.scan.next()) && pg::in_context(row_context, [&] { return visit(stored); }))
            MemoryContextReset(row_context);
        runner.flush();
        // Rows have gone from the end of the partition.
        while (!stored && (place = places.current()) &&
               pass.order().compare(*place, start, pass.stage.ordering.keys) == 0)
            places.advance();
        MemoryContextReset(row_context);
    }
    runner.end();
    MemoryContextDelete(row_context);
}

} // namespace trickle::engine
