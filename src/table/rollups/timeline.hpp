// What a rollup's backlog means for the rows that have frozen since it was last looked at.
//
// A change counts for a key if it was committed before that key froze. So each commit time is turned into a cut: the
// place of the boundary at that time. A change to a divided source has a key of its own, and is either on time or late.
// A change to any other source counts for the keys above its cut.
#pragma once

#include "feed/buffers/dates.hpp"
#include "table/refresh/compiled.hpp"
#include "table/rollups/rollup.hpp"

namespace trickle::table {

class Timeline {
  public:
    /// The boundary is to move from one cut to the other. It adds what is late or in doubt to `rollup`.
    Timeline(const Compiled &compiled, Rollup &rollup, plan::Cut from, plan::Cut to, MemoryContext pool);

    /// Reads the changes from the table's cursor up to the frontier.
    void read(const State &state, const core::Frontier &frontier);
    /// Counts the late rows that new partitions have brought. They are new until a refresh has recorded them.
    void count_arrivals(const State &state);
    /// Says that the sources cannot be shown as they were for any key below the cut. With `is_certain`, changes are
    /// known to be missing.
    void lose(const plan::Cut &below, bool is_certain);
    /// Notes the ranges in the record, and frees the deltas.
    void finish() const;

    /// Below this cut, nothing that counts has changed.
    plan::Cut first_change;
    /// From this one on, the sources can be shown as they were.
    plan::Cut first_known;
    bool has_lost_changes = false;
    /// The cuts between `from` and `to` at which an undivided source was changed, in order.
    pg::Vector<plan::Cut> steps;
    /// By source; null if there are none. The changes that some key must not see: each row, and then the value and the
    /// flag of the cut below which that is so.
    pg::Vector<engine::Delta *> excluded;
    /// When all those that it has read were committed.
    feed::Period period;

  private:
    struct Part {
        int source;
        Oid table;
        feed::Reader reader;
        bool is_new;
    };
    /// The cuts between which one transaction was committed.
    struct Commit {
        plan::Cut earliest, latest;
        /// Whether its late rows are counted otherwise.
        bool is_counted;
    };

    bool moves() const { return scale_.is_before(from_, to_); }
    plan::Cut cut_at(TimestampTz time);
    pg::Vector<Part> parts_since(const State &state, const core::Frontier &cursor, const core::Frontier &frontier);
    void note_departures(const Partitions &before);
    /// The source's key for one of the upstream rollup that it is. Null unless it has no other column.
    Node *key_from_upstream(int source) const;
    bool is_trusted(int source, feed::Period committed) const;
    void inherit_doubts();
    void count_late(Datum key, int weight);
    void read_part(const Part &part, const feed::Dates &dates);
    void take(int source, engine::Row row, int weight, pg::NullableValue key, const Commit &commit);
    void exclude(int source, engine::Row row, int weight, const plan::Cut &below);
    /// Widens a range, which is empty while it has no end.
    void widen(plan::Range &range, const plan::Cut &from, const plan::Cut &to) const;
    plan::Cut kept(const plan::Cut &cut) const;

    const Compiled &compiled_;
    Rollup &rollup_;
    plan::Scale scale_;
    plan::Cut from_, to_;
    MemoryContext pool_;
    MemoryContext context_ = CurrentMemoryContext;
    Boundary boundary_;
    plan::Cut last_cut_;
    /// By source, the keys of the divided ones, of a row of the captured columns.
    pg::Vector<Node *> keys_;
    plan::Range inserted_, deleted_, doubt_;
};

/// The types of the source's captured columns, and its key as an expression of those. That is null unless it is
/// divided.
pg::Vector<pg::ColumnType> captured_types(const plan::Source &source);
Node *captured_key(const plan::Circuit &circuit, const plan::Source &source);

/// Whether the bounds of a source's partition show that all its rows have keys below the cut.
bool is_wholly_below(const Compiled &compiled, Oid partition, const plan::Cut &cut);

} // namespace trickle::table
