// Reading an arrangement in the order of its stage, from any place and in either direction.
//
// A B-tree cannot hold long values. Rows that have them are indexed by the hash of their partition instead, and a
// scan sorts those and merges them in.
#pragma once

#include "engine/storage/order.hpp"
#include "plan/circuit.hpp"

namespace trickle::engine {

/// An arrangement's index that the engine scans by itself. The definition is what follows the table in CREATE INDEX.
void create_named_index(Oid table, const char *kind, const char *definition);
Oid named_index(Oid table, const char *kind);

/// The clauses as the list of an index on an arrangement with these columns.
const char *index_order(const pg::Vector<pg::ColumnType> &columns, List *clauses);

/// Whether that index lets the server look up a partition by these columns, which are counted from 1.
bool finds_partition(const plan::Stage &stage, const Bitmapset *columns);
void create_ordered_index(const plan::Stage &stage, Oid table);
bool has_ordered_index(const plan::Stage &stage, Oid table);

class OrderedScan {
  public:
    OrderedScan(const plan::Stage &stage, Relation table);

    const RowOrder &order() const { return order_; }

    /// Starts at the place that the first `count` columns of the ordering give the row, and keeps to its partition.
    void seek(Row place, int count, ScanDirection direction, bool is_inclusive);
    /// Null at the end.
    TupleTableSlot *next();
    void end();

  private:
    /// The rows that equal the place in the columns before this one, and pass one test on it.
    struct Range {
        int column;
        StrategyNumber strategy;
        int flags;
    };
    void add_ranges(int column, bool is_inclusive);
    void start_range(const Range &range);
    TupleTableSlot *next_indexed();
    void sort_long_rows(int count, bool is_inclusive);
    bool is_ahead(Row a, Row b) const { return order_.compare(a, b) * direction_ < 0; }

    const plan::Stage &stage_;
    Relation table_, index_;
    RowOrder order_;
    TupleTableSlot *slot_;
    HeldRow place_;
    ScanDirection direction_ = ForwardScanDirection;
    /// The nearest last.
    pg::Vector<Range> ranges_;
    /// By their number of keys.
    IndexScanDesc *scans_;
    IndexScanDesc scan_ = nullptr;
    /// For each column and strategy.
    FmgrInfo *tests_;

    /// These are used only if there are long rows.
    Relation long_index_ = nullptr;
    MemoryContext long_context_ = nullptr;
    std::optional<SortedRows> long_rows_;
    TupleTableSlot *long_slot_ = nullptr;
    /// `slot_` has a row that next() has yet to return.
    bool is_pending_ = false;
};

/// Where a stored row is, as a number.
int64 address_of(const TupleTableSlot *stored);
/// Fills the slot with that row. False if this transaction has replaced it.
bool fetch_row(Relation table, int64 address, TupleTableSlot *slot);

} // namespace trickle::engine
