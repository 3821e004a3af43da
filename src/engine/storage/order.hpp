// Comparing and sorting rows by SortGroupClauses that refer to their columns.
#pragma once

#include "engine/rows.hpp"

namespace trickle::engine {

class RowOrder {
  public:
    RowOrder(std::span<const pg::ColumnType> columns, List *clauses);

    int size() const { return keys_.size(); }
    /// So many of the first clauses find the rows equal.
    int agreement(Row a, Row b) const;
    /// By the first `count` clauses.
    int compare(Row a, Row b, int count) const;
    int compare(Row a, Row b) const { return compare(a, b, size()); }

  private:
    int compare_at(int key, Row a, Row b) const;

    pg::Vector<SortSupport> keys_;
};

/// Rows that are added, and then read in order. They spill to disk.
class SortedRows {
  public:
    SortedRows(TupleDesc columns, List *clauses);

    void add(Row row);
    /// Ends the adding, or starts the reading again.
    void rewind();
    /// Empty at the end. It is valid until advance().
    std::optional<Row> current() const { return TTS_EMPTY(out_) ? std::nullopt : std::optional(Row::of(out_)); }
    void advance();
    void end() { tuplesort_end(sort_); }

  private:
    TupleTableSlot *in_, *out_;
    Tuplesortstate *sort_;
    bool is_sorted_ = false;
};

/// A copy of a row.
class HeldRow {
  public:
    explicit HeldRow(TupleDesc columns) : slot_(MakeSingleTupleTableSlot(columns, &TTSOpsMinimalTuple)) {}

    /// The row may be made of this one's own values.
    void hold(Row row);
    void clear() { ExecClearTuple(slot_); }
    bool is_empty() const { return TTS_EMPTY(slot_); }
    operator Row() const { return Row::of(slot_); }

  private:
    TupleTableSlot *slot_;
};

/// An ascending clause for a bigint column, which is counted from 0.
SortGroupClause *by_number(int column);

} // namespace trickle::engine
