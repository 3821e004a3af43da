#include "engine/windows/slices.hpp"

#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"

namespace trickle::engine {

namespace {

/// Walks away from a place: first over the rows whose frames hold it, then over the rest of the last one's frame.
class Walk {
  public:
    explicit Walk(const Pass &pass)
        : pass_(pass), anchor_(pass.shape().descriptor()), last_(pass.shape().descriptor()) {}

    void start(Row place, ScanDirection direction) {
        is_forward_ = ScanDirectionIsForward(direction);
        is_affected_ = true;
        rows_ = groups_ = 0;
        anchor_.hold(place);
        last_.hold(place);
    }
    /// False if the row is past all that.
    bool takes(Row row);
    /// Of the last row that it took.
    bool is_affected() const { return is_affected_; }

  private:
    bool reaches(Row base, Row other, bool looks_back) const;

    const Pass &pass_;
    /// The place, and then the last affected row.
    HeldRow anchor_;
    HeldRow last_;
    /// Since the anchor.
    int64 rows_ = 0, groups_ = 0;
    bool is_forward_ = true, is_affected_ = true;
};

bool Walk::reaches(Row base, Row other, bool looks_back) const {
    const plan::Reach &reach = looks_back ? pass_.window.before : pass_.window.after;
    if (rows_ <= reach.rows || groups_ <= reach.groups)
        return true;
    if (reach.ranges.empty())
        return false;
    const auto *clause = list_nth_node(SortGroupClause, pass_.stage.ordering.clauses, pass_.stage.ordering.keys);
    int column = plan::column_of(clause);
    pg::ColumnType type = pass_.stage.columns[column];
    bool subtracts = looks_back == (clause->sortop == lookup_type_cache(type.type, TYPECACHE_LT_OPR)->lt_opr);
    return !base.nulls[column] && !other.nulls[column] &&
           std::ranges::any_of(reach.ranges, [&](const plan::Reach::Range &range) {
               return DatumGetBool(OidFunctionCall5Coll(range.in_range, type.collation, other.values[column],
                                                        base.values[column], range.offset, BoolGetDatum(subtracts),
                                                        BoolGetDatum(!subtracts)));
           });
}

bool Walk::takes(Row row) {
    int agreement = pass_.order().agreement(last_, row);
    bool starts_group = agreement < pass_.window.peer_columns;
    rows_ += agreement < pass_.order().size();
    groups_ += starts_group;
    if (is_affected_ && !reaches(row, anchor_, is_forward_)) {
        is_affected_ = false;
        anchor_.hold(last_);
        rows_ = 1;
        groups_ = starts_group;
    }
    last_.hold(row);
    return is_affected_ || reaches(anchor_, row, !is_forward_);
}

/// A slice's rows are numbered from its first place, backwards below zero.
struct Affected {
    int64 first = 0, last = -1;
};

/// What follows the stage's inputs in a row of a slice.
enum { slice_column, number_column, address_column, added_columns };

pg::Vector<Affected> cut_slices(SortedRows &places, Pass &pass, Delta &rows) {
    pg::Vector<Affected> slices;
    int inputs = pass.window.inputs;
    RowBuffer sliced(inputs + added_columns);
    Bitmapset *read = bms_copy(pass.window.arguments);
    for (const SortGroupClause *clause : pg::each<SortGroupClause>(pass.stage.ordering.clauses))
        read = bms_add_member(read, plan::column_of(clause));
    Walk walk(pass);

    // Adds the next row to the slice, unless that is complete.
    auto take = [&](TupleTableSlot *stored, int64 number) {
        Row row = Row::of(stored);
        for (std::optional<Row> place;
             number >= 0 && (place = places.current()) && pass.order().compare(*place, row) <= 0; places.advance()) {
            walk.start(*place, ForwardScanDirection);
            slices.back().last = number - 1;
        }
        if (!walk.takes(row))
            return false;
        if (walk.is_affected())
            (number < 0 ? slices.back().first : slices.back().last) = number;
        for (int column = 0; column < inputs; column++)
            sliced.set(column, row.values[column], row.nulls[column] || !bms_is_member(column, read));
        sliced.set(inputs + slice_column, Int64GetDatum(slices.size() - 1));
        sliced.set(inputs + number_column, Int64GetDatum(number));
        sliced.set(inputs + address_column, Int64GetDatum(address_of(stored)));
        rows.add(sliced, 1);
        return true;
    };

    HeldRow start(pass.shape().descriptor());
    MemoryContext row_context = pg::make_context("trickle row");
    for (places.rewind(); std::optional<Row> place = places.current();) {
        start.hold(*place);
        places.advance();
        slices.push_back({});
        for (ScanDirection direction : {BackwardScanDirection, ForwardScanDirection}) {
            walk.start(start, direction);
            pass.scan.seek(start, pass.order().size(), direction, ScanDirectionIsForward(direction));
            TupleTableSlot *stored;
            for (int64 number = std::min<int>(direction, 0);
                 (stored = pass.scan.next()) && pg::in_context(row_context, [&] { return take(stored, number); });
                 number += direction)
                MemoryContextReset(row_context);
            // Rows have gone from the end of the partition, and one walk back from there does for them all.
            if (stored == nullptr && ScanDirectionIsForward(direction))
                for (; (place = places.current()) && pass.order().compare(*place, start, pass.stage.ordering.keys) == 0;
                     places.advance())
                    slices.back().last = INT64_MAX;
        }
    }
    MemoryContextDelete(row_context);
    return slices;
}

} // namespace

Query *with_framed_values(const plan::Stage &stage, Query *rows, List *partition) {
    Query *query = pg::select_from(rows);
    for (Node *column : pg::each<Node>(plan::vars_for(pg::types_of(pg::outputs_of(rows)).span())))
        pg::add_output(query, column);
    for (TargetEntry *output : pg::each<TargetEntry>(query->targetList))
        output->ressortgroupref = output->resno;
    List *whole_order = list_copy_tail(stage.ordering.clauses, stage.ordering.keys);
    query->sortClause = list_concat_copy(partition, whole_order);

    bool settles_ties = stage.window.peer_columns == list_length(stage.ordering.clauses);
    auto add = [&](const WindowClause *frame, const WindowFunc *function, bool reads_peers) {
        WindowClause *clause = pg::copy(frame);
        clause->partitionClause = partition;
        clause->orderClause = reads_peers ? clause->orderClause : whole_order;
        auto is_same = [&](WindowClause *other) {
            clause->winref = other->winref;
            return equal(clause, other);
        };
        if (std::ranges::none_of(pg::each<WindowClause>(query->windowClause), is_same)) {
            clause->winref = list_length(query->windowClause) + 1;
            query->windowClause = lappend(query->windowClause, clause);
        }
        WindowFunc *call = pg::copy(function);
        call->winref = clause->winref;
        settles_ties |= !reads_peers;
        query->hasWindowFuncs = true;
        return pg::add_output(query, pg::node(call));
    };
    for (const auto &[clause, function] : stage.window.framed)
        add(clause, function,
            (clause->frameOptions & FRAMEOPTION_ROWS)
                ? clause->frameOptions & (FRAMEOPTION_EXCLUDE_GROUP | FRAMEOPTION_EXCLUDE_TIES)
                : (clause->frameOptions & FRAMEOPTION_NONDEFAULT) || function->winagg ||
                      function->winfnoid == F_LAST_VALUE);
    // The server sorts once, for the window that has the longest ORDER BY.
    if (query->hasWindowFuncs && !settles_ties) {
        WindowClause *clause = makeNode(WindowClause);
        clause->frameOptions = FRAMEOPTION_DEFAULTS;
        add(clause, plan::call_window(F_ROW_NUMBER), false);
    }
    return query;
}

void evaluate_around(SortedRows &places, Pass &pass, Evaluator &evaluator) {
    int inputs = pass.window.inputs;
    pg::Vector<pg::ColumnType> types;
    types.append(pass.stage.columns.span().first(inputs));
    for (int i = 0; i < added_columns; i++)
        types.push_back({INT8OID});
    Delta *rows = evaluator.new_delta(types.span());
    pg::Vector<Affected> slices = cut_slices(places, pass, *rows);
    rows->finish();

    auto evaluate = [&](Query *sliced) {
        return with_framed_values(pass.stage, sliced, list_make1(by_number(inputs + slice_column)));
    };
    evaluator.run_over(pass.stage, *rows, evaluate, [&](Row row) {
        auto added = [&](int column) { return DatumGetInt64(row.values[inputs + column]); };
        if (const Affected &slice = slices[static_cast<int>(added(slice_column))];
            added(number_column) >= slice.first && added(number_column) <= slice.last)
            pass.set_columns(added(address_column), inputs, pass.window.framed.size(), row.after(types.size()));
    });
    rows->release();
}

} // namespace trickle::engine
