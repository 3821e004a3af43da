#pragma once

#include "core/changes/zset.hpp"
#include "engine/rows.hpp"

extern "C" {
#include "storage/dsm.h"
#include "utils/tuplestore.h"
}

namespace trickle::engine {

/// What the deltas of one refresh may hold in memory together, in kilobytes (trickle.refresh_memory).
extern int refresh_memory;

/// Rows with signed weights, in which identical rows are merged and those that cancel are dropped.
/// Its tuples are the weight, then the row.
class Delta {
  public:
    /// The deltas under one `pool` share the memory limit.
    static Delta *create(const RowShape &shape, MemoryContext pool);

    /// Allocates in the current context, which the caller should reset now and then.
    void add(Row row, int64 weight);
    /// Takes the weight, then the row.
    void add_weighted(Row tuple) { add(tuple.after(1), tuple.weight()); }
    /// Ends the adding. What follows needs it.
    void finish();

    /// The number of distinct rows.
    int64 size() const { return size_; }
    /// False if it is sure that only additions were added, or only removals.
    bool has_both_signs() const { return has_sign_[0] && has_sign_[1]; }
    bool is_in_memory() const { return spilled_ == nullptr; }
    const RowShape &shape() const { return shape_; }
    MemoryContext pool() const { return pool_; }
    /// Calls `visit(row, weight)` for each row, in a memory context that is reset after each.
    template <class Visit>
    void each(Visit visit) const {
        MemoryContext scratch = pg::make_context("trickle row");
        for (Cursor cursor(*this); cursor.next(); MemoryContextReset(scratch)) {
            CHECK_FOR_INTERRUPTS();
            pg::in_context(scratch, [&] { visit(cursor.row(), cursor.weight()); });
        }
        MemoryContextDelete(scratch);
    }
    /// A finished delta with a row of weight 1 for each copy that this one adds. A last column numbers those.
    Delta *copies() const;
    /// For parallel workers: a copy of one that is in memory, and the delta that such a copy holds.
    dsm_segment *share() const;
    static Delta *attach(const RowShape &shape, dsm_handle handle);
    /// Frees its memory and files.
    void release();

    class Cursor {
      public:
        explicit Cursor(const Delta &delta);
        bool next();
        /// Only for a delta that is in memory.
        void move_to(std::size_t index);
        void rewind();

        /// The weight, then the row.
        Row tuple() const { return Row::of(slot_); }
        int64 weight() const { return tuple().weight(); }
        Row row() const { return tuple().after(1); }

      private:
        const Delta &delta_;
        TupleTableSlot *slot_;
        std::size_t position_ = 0;
        int read_pointer_ = 0;
    };

  private:
    static constexpr int partition_bits = 5;
    using Partitions = std::array<Tuplestorestate *, 1 << partition_bits>;

    Delta(const RowShape &shape, MemoryContext pool, int depth);
    void add_tuple(MinimalTuple tuple, int64 weight);
    void start_table();
    bool is_over_limit() const;
    void spill();
    void merge_into(Tuplestorestate *output);

    RowShape shape_;
    MemoryContext pool_;
    /// Holds the delta itself.
    MemoryContext context_;
    MemoryContext table_context_;
    /// Of its files, so that they outlast a subtransaction that adds to it.
    ResourceOwner owner_ = CurrentResourceOwner;
    TupleDesc descriptor_;
    TupleTableSlot *slot_;
    RowBuffer scratch_;
    /// How many times its rows have been partitioned already.
    int depth_;
    core::ZSet *table_ = nullptr;
    /// Once it is finished, if it is in memory.
    std::span<const core::ZSet::Entry> entries_;
    std::size_t unchecked_bytes_ = 0;
    Partitions *partitions_ = nullptr;
    Tuplestorestate *spilled_ = nullptr;
    int64 size_ = 0;
    std::array<bool, 2> has_sign_ = {};
};

} // namespace trickle::engine
