#include "engine/nearest/search.hpp"

#include "engine/storage/ordered_scan.hpp"
#include "plan/rewrites/ranges.hpp"
#include "plan/stages/block.hpp"

namespace trickle::engine {

namespace {

bool is_full(const plan::Stage &stage, Row answer) {
    return DatumGetBool(answer.values[stage.columns.size() - 2]);
}

bool is_last(const plan::Stage &stage, Row answer) {
    return DatumGetBool(answer.values[stage.columns.size() - 1]);
}

/// An outer row that is further from a changed row has an answer that ends no nearer to it. So the first full answer
/// that ends short of the changed row ends the search.
void search_as_of(const plan::Stage &stage, Relation table, const Delta &changes, RowSink sink) {
    const plan::Nearest &nearest = stage.nearest;
    TupleDesc columns = RowShape(stage.columns.span()).descriptor();
    SortedRows places(columns, stage.ordering.clauses);
    RowBuffer row(columns->natts);
    std::fill_n(row.nulls, columns->natts, true);
    for (Delta::Cursor cursor(changes); cursor.next();) {
        for (int i = 0; const SortGroupClause *clause : pg::each<SortGroupClause>(stage.ordering.clauses))
            row.set(plan::column_of(clause), cursor.row().values[i++]);
        places.add(row);
    }

    OrderedScan scan(stage, table);
    const RowOrder &order = scan.order();
    // The last changed row that the scan has passed.
    HeldRow latest(columns);
    auto visit = [&](Row answer) {
        for (std::optional<Row> place; (place = places.current()) && order.compare(*place, answer) <= 0;
             places.advance())
            latest.hold(*place);
        if (!is_last(stage, answer))
            return true;
        answer.copy_to(row.values, row.nulls, columns->natts);
        row.set(nearest.point, answer.values[nearest.bound]);
        if (answer.nulls[nearest.point] || (is_full(stage, answer) && order.compare(latest, row) < 0))
            return false;
        sink(answer);
        return true;
    };

    MemoryContext row_context = pg::make_context("trickle row");
    for (places.rewind(); std::optional<Row> place = places.current();) {
        latest.hold(*place);
        places.advance();
        scan.seek(latest, order.size(), ForwardScanDirection, true);
        TupleTableSlot *stored;
        while ((stored = scan.next()) && pg::in_context(row_context, [&] { return visit(Row::of(stored)); }))
            MemoryContextReset(row_context);
    }
    scan.end();
    places.end();
}

/// The outer rows are read in the order of their distance from a changed row, as far as any answer reaches. The few
/// that reach furthest are looked at apart, so that one lonely outer row does not make every search long.
class DistanceSearch {
  public:
    DistanceSearch(const plan::Stage &stage, Relation table, RowSink sink)
        : stage_(stage), nearest_(stage.nearest), table_(table), sink_(sink), slot_(table_slot_create(table, nullptr)) {
        fmgr_info(get_opcode(nearest_.distance), &measure_);
    }

    void run(const Delta &changes) {
        double radius = check_furthest(changes);
        if (radius >= 0 || std::isnan(radius))
            check_within(radius, changes);
        ExecDropSingleTupleTableSlot(slot_);
    }

  private:
    Relation open(const char *kind) const {
        return index_open(named_index(RelationGetRelid(table_), kind), AccessShareLock);
    }
    void check(Row answer, Row changed);
    /// Returns how far the others reach. Negative if there are none.
    double check_furthest(const Delta &changes);
    void check_within(double radius, const Delta &changes);

    const plan::Stage &stage_;
    const plan::Nearest &nearest_;
    Relation table_;
    RowSink sink_;
    TupleTableSlot *slot_;
    FmgrInfo measure_;
    MemoryContext row_context_ = pg::make_context("trickle row");
};

void DistanceSearch::check(Row answer, Row changed) {
    CHECK_FOR_INTERRUPTS();
    pg::in_context(row_context_, [&] {
        LOCAL_FCINFO(call, 2);
        InitFunctionCallInfoData(*call, &measure_, 2, stage_.columns[nearest_.point].collation, nullptr, nullptr);
        call->args[0] = {changed.values[0], changed.nulls[0]};
        call->args[1] = {answer.values[nearest_.point], answer.nulls[nearest_.point]};
        if (call->args[0].isnull || call->args[1].isnull)
            return;
        double distance = DatumGetFloat8(FunctionCallInvoke(call));
        if (!call->isnull && !(distance > DatumGetFloat8(answer.values[nearest_.bound])))
            sink_(answer);
    });
    MemoryContextReset(row_context_);
}

double DistanceSearch::check_furthest(const Delta &changes) {
    constexpr int furthest = 32;
    Relation index = open("bound");
    IndexScanDesc scan = pg::begin_index_scan(table_, index, GetActiveSnapshot(), 0);
    index_rescan(scan, nullptr, 0, nullptr, 0);
    double radius = -1;
    Delta::Cursor cursor(changes);
    // Nulls come first: answers that are short of rows, or end at one that has no distance.
    for (int seen = 0; radius < 0 && index_getnext_slot(scan, BackwardScanDirection, slot_);)
        if (Row answer = Row::of(slot_); answer.nulls[nearest_.bound]) {
            CHECK_FOR_INTERRUPTS();
            pg::in_context(row_context_, [&] { sink_(answer); });
            MemoryContextReset(row_context_);
        } else if (++seen > furthest) {
            radius = std::abs(DatumGetFloat8(answer.values[nearest_.bound]));
        } else {
            for (cursor.rewind(); cursor.next();)
                check(answer, cursor.row());
        }
    index_endscan(scan);
    index_close(index, NoLock);
    return radius;
}

void DistanceSearch::check_within(double radius, const Delta &changes) {
    // An index may round its distances otherwise.
    constexpr double margin = 1 + 1e-6;
    Relation index = open("point");
    Oid mirrored = get_commutator(nearest_.distance), left, right;
    int strategy;
    get_op_opfamily_properties(mirrored, index->rd_opfamily[0], true, &strategy, &left, &right);
    IndexScanDesc scan = pg::begin_index_scan(table_, index, GetActiveSnapshot(), 0, 1);
    for (Delta::Cursor cursor(changes); cursor.next();) {
        if (cursor.row().nulls[0])
            continue;
        ScanKeyData from;
        ScanKeyEntryInitialize(&from, SK_ORDER_BY, 1, static_cast<StrategyNumber>(strategy), right,
                               index->rd_indcollation[0], get_opcode(mirrored), cursor.row().values[0]);
        index_rescan(scan, nullptr, 0, &from, 1);
        while (index_getnext_slot(scan, ForwardScanDirection, slot_) &&
               (scan->xs_orderbynulls[0] || !(DatumGetFloat8(scan->xs_orderbyvals[0]) > radius * margin)))
            if (!Row::of(slot_).nulls[nearest_.bound])
                check(Row::of(slot_), cursor.row());
    }
    index_endscan(scan);
    index_close(index, NoLock);
}

} // namespace

void find_doubted_answers(const plan::Stage &stage, Relation table, Evaluator &evaluator, RowSink sink) {
    const plan::Nearest &nearest = stage.nearest;
    if (nearest.search == plan::Nearest::Search::Join) {
        evaluator.run_changes(stage, nearest.probes, [&](Row row) { sink(row.after(1)); });
        return;
    }
    Delta *changes = evaluator.new_delta(plan::types_of(nearest.probes).span());
    evaluator.run_changes(stage, nearest.probes, [&](Row row) { changes->add_weighted(row); });
    changes->finish();
    if (changes->size() > 0 && nearest.search == plan::Nearest::Search::AsOf)
        search_as_of(stage, table, *changes, sink);
    else if (changes->size() > 0)
        DistanceSearch(stage, table, sink).run(*changes);
    changes->release();
}

void create_distance_indexes(const plan::Stage &stage, Oid table) {
    const char *last_rows = psprintf("WHERE c%d", stage.columns.size());
    create_named_index(table, "bound", psprintf("(c%d) %s", stage.nearest.bound + 1, last_rows));
    create_named_index(table, "point", psprintf("USING gist (c%d) %s", stage.nearest.point + 1, last_rows));
}

} // namespace trickle::engine
