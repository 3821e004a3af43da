// What the feed has told of a graph query's tables, as far as a requery by key needs it. The values in it only narrow
// a query that the subscriber runs, and are never sent.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::live {

/// A route that changed rows have taken.
struct Hit {
    uint64 route;
    bool has_new_row = false;
    bool has_old_row = false;
    /// An old row with no new one.
    bool has_deletion = false;

    void operator|=(const Hit &other) {
        has_new_row |= other.has_new_row;
        has_old_row |= other.has_old_row;
        has_deletion |= other.has_deletion;
    }
};

/// The rows that have come to one source, by those of its captured columns that are small or that an index has.
struct Arrivals {
    struct Column {
        AttrNumber number;
        /// Its place among the captured ones.
        int position;
        pg::Vector<NullableDatum> values;
    };

    Oid table;
    bool with_children;
    pg::Vector<Column> columns;
};

class RecentChanges {
  public:
    static constexpr int max_rows = 1000;
    static constexpr int64 max_bytes = int64{1024} * 1024;

    explicit RecentChanges(MemoryContext parent) : context_(pg::make_context("trickle live changes", parent)) {}

    /// Hits are allocated here too, and go with clear().
    MemoryContext context() const { return context_; }
    void clear();

    /// The values are those of the source's columns.
    void add(const plan::Source &source, std::span<const Form_pg_attribute> columns, const Datum *values,
             const bool *nulls);
    bool is_complete() const { return rows_ <= max_rows && bytes_ <= max_bytes; }
    /// Null if there are none.
    const Arrivals *arrivals(Oid table, bool with_children) const;

  private:
    MemoryContext context_;
    pg::Vector<Arrivals> sources_;
    int64 rows_ = 0;
    int64 bytes_ = 0;
};

} // namespace trickle::live
