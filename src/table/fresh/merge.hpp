// Laying a change over rows that go by one at a time.
#pragma once

#include "engine/delta.hpp"

namespace trickle::table {

/// The rows that a change removes.
class Removals {
  public:
    Removals() = default;
    /// Rows are compared in these columns alone.
    Removals(const engine::Delta &change, const pg::Vector<int> &columns);

    bool is_empty() const { return left_ == 0; }
    /// Whether the row is one of them, which then counts as removed once. It allocates.
    bool take(engine::Row row);

  private:
    struct Entry {
        int64 hash;
        engine::Row row;
        int64 copies;
    };
    const engine::RowShape *shape_ = nullptr;
    pg::Vector<int> columns_;
    /// In order of hash.
    pg::Vector<Entry> entries_;
    int64 left_ = 0;
    /// Their fields can be compressed.
    bool has_composites_ = false;
};

/// The rows that a change adds, in the order of the scan.
class Additions {
  public:
    Additions() = default;
    /// `keys` are as the plan node has them.
    Additions(TupleDesc columns, const List *keys) : columns_(columns), keys_(keys) {}

    void add(engine::Row row);
    /// Ends the adding.
    void finish() const;
    /// Null at the end.
    TupleTableSlot *next() const;
    /// Whether the row that next() gave is to come before another.
    bool is_before(TupleTableSlot *added, TupleTableSlot *other) const;
    void release() const;

  private:
    void begin();

    TupleDesc columns_ = nullptr;
    const List *keys_ = NIL;
    SortSupport order_ = nullptr;
    /// One of the two, once there is a row.
    Tuplesortstate *sorted_ = nullptr;
    Tuplestorestate *unsorted_ = nullptr;
    TupleTableSlot *given_ = nullptr, *returned_ = nullptr;
};

/// Finds a delta's rows by the value of one column. The delta is in memory.
class ValueIndex {
  public:
    /// `equality` has the column on its left.
    ValueIndex(const engine::Delta &delta, int column, const OpExpr *equality);

    struct Entry {
        uint32 hash;
        uint32 row;
    };
    /// Those that may equal the value.
    std::span<const Entry> find(Datum value);

  private:
    FmgrInfo hash_value_;
    Oid collation_;
    pg::Vector<Entry> entries_;
};

} // namespace trickle::table
