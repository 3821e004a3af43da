#pragma once

#include "engine/delta.hpp"
#include "engine/storage/ordered_scan.hpp"
#include "engine/storage/writer.hpp"

namespace trickle::engine {

/// One pass over a window stage's table. Its scan does not see what it writes.
class Pass {
  public:
    /// Each write is added to `output`, unless that is null.
    Pass(const plan::Stage &stage, Oid table, Delta *output)
        : stage(stage), window(stage.window), writer(table), scan(stage, writer.table()), output_(output),
          stored_(writer.make_slot()), row_(stage.columns.size()) {}

    Relation table() const { return writer.table(); }
    const RowShape &shape() const { return writer.shape(); }
    const RowOrder &order() const { return scan.order(); }

    /// Inserts, updates or removes, according to which of the two there are.
    void replace(TupleTableSlot *stored, std::optional<Row> row) {
        if (output_ && stored)
            output_->add(Row::of(stored), -1);
        if (output_ && row)
            output_->add(*row, 1);
        writer.replace(stored, row);
    }

    /// Gives `count` columns of a stored row, from `first` on, these values. Returns whether that changed it.
    bool set_columns(int64 address, int first, int count, Row values) {
        if (!fetch_row(table(), address, stored_))
            return false;
        Row::of(stored_).copy_to(row_.values, row_.nulls, shape().size());
        values.copy_to(row_.values + first, row_.nulls + first, count);
        bool differs = false;
        for (int column = first; column < first + count; column++)
            differs = differs || !shape().same_value(column, Row::of(stored_), row_);
        if (differs)
            replace(stored_, row_);
        return differs;
    }

    RowCounts finish() {
        scan.end();
        return writer.finish();
    }

    const plan::Stage &stage;
    const plan::Window &window;
    Writer writer;
    OrderedScan scan;

  private:
    Delta *output_;
    TupleTableSlot *stored_;
    RowBuffer row_;
};

} // namespace trickle::engine
