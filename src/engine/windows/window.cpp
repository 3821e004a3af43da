#include "engine/windows/window.hpp"

#include "engine/joins/render.hpp"
#include "engine/storage/apply.hpp"
#include "engine/windows/running.hpp"
#include "engine/windows/slices.hpp"
#include "pg/session/snapshots.hpp"
#include "plan/stages/block.hpp"

namespace trickle::engine {

namespace {

int tie_column(const plan::Stage &stage) {
    return plan::column_of(llast(stage.ordering.clauses));
}

/// The first pass. It stores a change in the first columns of the stage's rows: its inputs, or all of them.
class Store {
  public:
    /// `places` gets those of the rows whose coming, going or changing matters to the functions. It may be null.
    Store(Pass &pass, int width, SortedRows *places)
        : pass_(pass), width_(width), places_(places), tie_(tie_column(pass.stage)),
          numbers_copies_(pass.window.numbers_copies && width == pass.window.inputs), row_(pass.shape().size()),
          leaving_(pass.shape().descriptor(0, 1)), last_(pass.shape().descriptor()) {}

    void store(const Delta &change);

  private:
    void take(Row row, int64 weight);
    void seek_last_copy(Row row);
    TupleTableSlot *next_copy(Row row);
    TupleTableSlot *find(Row row);
    void remove_leaving();
    void update(Row row);
    void insert(Row row, int64 copies);
    void note(Row place) {
        if (places_)
            places_->add(place);
    }

    Pass &pass_;
    int width_;
    SortedRows *places_;
    int tie_;
    /// If so, a change has only the hash in its tie column, which all its copies start with.
    bool numbers_copies_;
    RowBuffer row_;
    /// A row to remove, with its weight, that the next change may turn into an update.
    HeldRow leaving_;
    HeldRow last_;
};

void Store::seek_last_copy(Row row) {
    // An earlier change may have had the same place.
    if (numbers_copies_ && !last_.is_empty() && pass_.order().compare(last_, row) == 0)
        pg::see_own_writes();
    last_.hold(row);
    row.copy_to(row_.values, row_.nulls, pass_.shape().size());
    if (numbers_copies_)
        row_.set(tie_, Int64GetDatum(DatumGetInt64(row.values[tie_]) | plan::Window::copy_mask));
    pass_.scan.seek(row_, pass_.order().size(), BackwardScanDirection, true);
}

TupleTableSlot *Store::next_copy(Row row) {
    TupleTableSlot *stored = pass_.scan.next();
    return stored && pass_.order().compare(Row::of(stored), row) >= 0 ? stored : nullptr;
}

TupleTableSlot *Store::find(Row row) {
    while (TupleTableSlot *stored = next_copy(row)) {
        int column = 0;
        while (column < width_ &&
               ((numbers_copies_ && column == tie_) || pass_.shape().same_value(column, Row::of(stored), row)))
            column++;
        if (column == width_)
            return stored;
    }
    raise_diverged(pass_.table());
}

void Store::remove_leaving() {
    if (leaving_.is_empty())
        return;
    seek_last_copy(leaving_);
    for (int64 weight = Row(leaving_).after(pass_.shape().size()).weight(); weight < 0; weight++) {
        TupleTableSlot *stored = find(leaving_);
        note(Row::of(stored));
        pass_.replace(stored, std::nullopt);
    }
    leaving_.clear();
}

void Store::update(Row row) {
    seek_last_copy(leaving_);
    TupleTableSlot *stored = find(leaving_);
    Row old = Row::of(stored);
    old.copy_to(row_.values, row_.nulls, pass_.shape().size());
    row.copy_to(row_.values, row_.nulls, width_);
    if (numbers_copies_)
        row_.set(tie_, old.values[tie_]);
    if (!std::ranges::all_of(pg::members(pass_.window.arguments),
                             [&](int column) { return pass_.shape().same_value(column, old, row_); }))
        note(row_);
    pass_.replace(stored, row_);
    leaving_.clear();
}

void Store::insert(Row row, int64 copies) {
    TupleTableSlot *last = nullptr;
    if (numbers_copies_) {
        seek_last_copy(row);
        last = next_copy(row);
    }
    int64 tie = last ? DatumGetInt64(Row::of(last).values[tie_]) + 1 : DatumGetInt64(row.values[tie_]);
    row.copy_to(row_.values, row_.nulls, pass_.shape().size());
    for (; copies > 0; copies--) {
        CHECK_FOR_INTERRUPTS();
        if (numbers_copies_)
            row_.set(tie_, Int64GetDatum(tie++));
        note(row_);
        pass_.replace(nullptr, row_);
    }
}

void Store::take(Row row, int64 weight) {
    if (weight == 1 && !leaving_.is_empty() && Row(leaving_).after(pass_.shape().size()).weight() == -1 &&
        pass_.order().compare(leaving_, row) == 0) {
        update(row);
        return;
    }
    remove_leaving();
    if (weight < 0)
        leaving_.hold(row);
    else
        insert(row, weight);
}

void Store::store(const Delta &change) {
    int width = pass_.shape().size();
    SortedRows sorted(pass_.shape().descriptor(0, 1),
                      lappend(list_copy(pass_.stage.ordering.clauses), by_number(width)));
    RowBuffer weighted(width + 1);
    std::fill_n(weighted.nulls, width, true);
    for (Delta::Cursor cursor(change); cursor.next();) {
        cursor.row().copy_to(weighted.values, weighted.nulls, width_);
        weighted.set(width, Int64GetDatum(cursor.weight()));
        sorted.add(weighted);
    }

    MemoryContext row_context = pg::make_context("trickle row");
    for (sorted.rewind(); std::optional<Row> row = sorted.current(); sorted.advance()) {
        pg::in_context(row_context, [&] { take(*row, row->after(width).weight()); });
        MemoryContextReset(row_context);
    }
    remove_leaving();
    sorted.end();
    MemoryContextDelete(row_context);
}

} // namespace

void evaluate_window(const plan::Stage &stage, const Bindings &bindings, bool allow_parallel, RowSink sink) {
    const plan::Window &window = stage.window;
    Query *rows = pg::select_from(current_rows(stage.input, bindings));
    for (int column = 0; column < window.inputs; column++)
        pg::add_output(rows, stage.columns[column].var(1, column + 2));

    Runner runner(stage, sink);
    RowOrder order(stage.columns.span(), stage.ordering.clauses);
    int width = stage.columns.size() - window.running.size(), tie = tie_column(stage);
    RowBuffer row(stage.columns.size());
    std::fill_n(row.nulls, stage.columns.size(), true);
    HeldRow last(RowShape(stage.columns.span()).descriptor());
    int64 copy = 0;
    run_whole(with_framed_values(stage, rows, list_copy_head(stage.ordering.clauses, stage.ordering.keys)),
              allow_parallel, [&](Row framed) {
                  framed.copy_to(row.values, row.nulls, width);
                  if (window.numbers_copies) {
                      copy = !last.is_empty() && order.compare(last, row) == 0 ? copy + 1 : 0;
                      last.hold(row);
                      row.set(tie, Int64GetDatum(DatumGetInt64(row.values[tie]) + copy));
                  }
                  window.running.empty() ? sink(row) : runner.add(row, 0);
              });
    runner.end();
}

RowCounts propagate_window(const plan::Stage &stage, Evaluator &evaluator, Delta &output) {
    const plan::Window &window = stage.window;
    Delta *change = evaluator.changes_of(stage);

    SortedRows places(RowShape(stage.columns.span()).descriptor(), stage.ordering.clauses);
    RowCounts counts;
    auto in_pass = [&](auto work) {
        Pass pass(stage, evaluator.bindings.of(stage).table, &output);
        work(pass);
        counts += pass.finish();
    };
    in_pass([&](Pass &pass) { Store(pass, window.inputs, &places).store(*change); });
    change->release();
    places.rewind();
    bool has_places = places.current().has_value();
    if (has_places && !window.framed.empty())
        in_pass([&](Pass &pass) { evaluate_around(places, pass, evaluator); });
    if (has_places && !window.running.empty())
        in_pass([&](Pass &pass) { run_on_from(places, pass); });
    places.end();
    return counts;
}

RowCounts apply_to_window(const plan::Stage &stage, const Delta &change, Oid table) {
    Pass pass(stage, table, nullptr);
    Store(pass, stage.columns.size(), nullptr).store(change);
    return pass.finish();
}

} // namespace trickle::engine
