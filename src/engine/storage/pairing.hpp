// Telling which row that goes is the same as one that comes, so that it is updated and keeps what refers to it.
//
// A delta has only deletions and insertions. Where the table has keys besides the query's own, the rows are paired by
// each in turn. If those disagree, as when values shift from row to row, the order that deletes the fewest wins.
#pragma once

#include "engine/storage/locator.hpp"

namespace trickle::engine {

class Pairing {
  public:
    /// `coming` will have the changes that insert, and `slot` is for reading them.
    Pairing(const Locator &locator, Writer &writer, Tuplestorestate *coming, TupleTableSlot *slot);

    /// Whether two rows with the same bytes in the locator's columns can be taken for one at once.
    bool is_by_locator() const { return is_by_locator_; }

    /// Deletes the stored row, or leaves it to write() if another may yet take its place.
    void remove(TupleTableSlot *stored);
    /// Once all the changes are known: deletes the rows that go, and updates those that stay.
    void write();
    /// Whether write() has dealt with the coming row of this number.
    bool is_update(int number) const { return !pairs_.empty() && pairs_[number]; }

  private:
    struct Leaving {
        int64 place;
        bool is_paired = false;
        bool is_written = false;
        /// Its new row, while it waits for another to give up a value.
        MinimalTuple change = nullptr;
        /// Those that wait for it.
        pg::Vector<Leaving *> waiters = {};
    };
    /// For each coming row, the one that it updates, or null.
    using Pairs = pg::Vector<Leaving *>;

    template <class IsWanted>
    Leaving *find(const Locator &key, Lookup &lookup, IsWanted is_wanted);
    Pairs pair_first_by(const Locator &first);
    void choose_pairs();
    void write_row(Leaving &old, std::optional<Row> coming);
    bool update_unless_blocked(Leaving &old, std::span<Lookup> lookups);
    void update_in_order();
    Row coming_row() const { return Row::of(slot_).after(1); }

    const Locator &locator_;
    Writer &writer_;
    Tuplestorestate *coming_;
    TupleTableSlot *slot_;
    MemoryContext context_ = CurrentMemoryContext;
    /// The keys to pair by, those that a foreign key refers to first. Empty if the locator's bytes tell all.
    pg::Vector<Locator> keys_;
    /// Those whose values an update can change, with a foreign key following.
    pg::Vector<Locator> cascading_;
    bool is_by_locator_ = true;
    pg::Vector<Leaving> leaving_;
    Pairs pairs_;
    MemoryContext row_context_ = nullptr;
    TupleTableSlot *stored_ = nullptr;
};

} // namespace trickle::engine
