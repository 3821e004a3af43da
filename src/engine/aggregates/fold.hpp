// A fold's arrangement: one row for each group, with the stage's columns, a hash of the keys, and the state
// of the accumulators. A fold that is shown whole has only the columns, and they are the stream table's.
#pragma once

#include "engine/aggregates/accumulator.hpp"
#include "engine/delta.hpp"
#include "engine/storage/key_hash.hpp"
#include "engine/storage/locator.hpp"
#include "engine/joins/bindings.hpp"

namespace trickle::engine {

/// Reads the first values of large groups whose min or max has run out.
class Refill {
  public:
    Refill(const plan::Stage &stage, const Bindings &bindings) : stage_(stage), bindings_(bindings) {}

    /// False if it is better to read the group whole, together with others.
    bool read(Row keys, int64 size, const plan::Accumulator &wanted, Accumulator &accumulator);

  private:
    const plan::Stage &stage_;
    const Bindings &bindings_;
    int scans_ = 0;
};

/// Turns the rows of grouped() into rows of the arrangement.
class GroupCodec {
  public:
    explicit GroupCodec(const plan::Stage &stage);

    int hash_column() const { return stage_.columns.size(); }
    const KeyColumns &keys() const { return keys_; }

    struct Group {
        /// Valid until the next call, and only if `is_known`.
        Row row;
        int64 size;
        bool is_known;
    };
    /// The group that `change` makes of its stored row, or of nothing.
    Group combine(Row change, int64 hash, const Row *stored, Refill *refill = nullptr) const;

  private:
    bool resume(int accumulator, Row stored) const;

    const plan::Stage &stage_;
    KeyColumns keys_;
    pg::Vector<AccumulatorType> types_;
    Accumulator **accumulators_;
    RowBuffer row_;
};

/// Applies changed groups to the arrangement, and adds the change in the stage's rows to `output`.
class FoldWriter {
  public:
    /// The keys of the groups that have to be read again, which all have nulls in the same places.
    struct UnknownGroups {
        Bitmapset *null_keys;
        Delta *keys;
    };

    FoldWriter(const plan::Stage &stage, const Bindings &bindings, const Locator &locator, Delta &output,
               MemoryContext pool, Writer::Access access);

    /// Each takes a row of grouped(), for a group that it has not been given before.
    void add_change(Row change);
    void replace(Row group);

    /// Final once the last change is added.
    const pg::Vector<UnknownGroups> &unknown_groups() const { return unknown_; }
    /// Finishes `output` too.
    RowCounts finish();

  private:
    TupleTableSlot *find(Row keys, int64 hash);
    void write(Row change, bool adds_to_stored);
    void mark_unknown(Row keys);

    const plan::Stage &stage_;
    const Locator &locator_;
    GroupCodec codec_;
    Refill refill_;
    Writer writer_;
    Lookup lookup_;
    /// Users' triggers and unique indexes need the order in which apply() writes.
    bool writes_at_once_;
    bool writes_at_end_;
    Delta &output_;
    MemoryContext pool_;
    MemoryContext context_;
    RowShape key_shape_;
    RowBuffer probe_;
    pg::Vector<UnknownGroups> unknown_;
    int64 unknown_count_ = 0;
};

} // namespace trickle::engine
