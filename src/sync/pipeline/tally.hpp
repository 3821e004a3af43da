// Which rows a log has of a table that it gets in pieces of a stored snapshot, between the later changes.
//
// Those changes come whole and in order, so one may be of a row whose piece is yet to come. That piece must then leave
// the row out. With no key, a DELETE is preceded by its row, or it could take an equal one that is to stay. Rows are
// known by a hash, and what is known is stored for each place, so that a batch is the same whenever it is made.
#pragma once

#include "sync/definition/generation.hpp"

namespace trickle::sync {

/// A row of the table `tally`. Until it is over, it is written under the group's lock.
struct Tally {
    feed::ConsumerId group;
    int64 id;
    Oid table;
    int64 since;
    int64 through;
    int64 until = PG_INT64_MAX;
    bool is_void = false;

    bool is_over() const { return until == 0; }
};

/// A row of the table `tally_count`.
struct RowCount {
    int64 tally;
    uint64 hash;
    relay::Place place;
    int64 held;
    int64 early;
};

/// For the changes after the snapshot that the generation has just been given.
void begin_tally(const Generation &generation, Oid table);
/// Leaves the table's tallies only the changes before that snapshot. `replaced` is the position of one that the log had
/// yet to get, or zero.
void bound_tallies(const Generation &generation, Oid table, int64 replaced);
/// A task removes their counts.
void end_tallies(feed::ConsumerId group);
/// Ends those that have nothing more to count. Returns the tables of the others.
pg::Vector<Oid> settle_tallies(const Generation &generation);
/// The same for a caller that lacks the group's lock.
void tidy_tallies(const Generation &generation);
/// Before a batch is written.
void store_counts(const Generation &generation, std::span<const RowCount> counts, int64 through);
/// Whether its destination has changes up to this position that were counted only on another server.
bool lacks_counts(const Generation &generation, int64 position);
void install_tallies();

/// For one batch. What it keeps goes in the current context.
class Counter {
  public:
    Counter(const Generation &generation, relay::Place start);

    bool has_tallies() const { return !tallies_.empty(); }
    /// Null unless the change is to be counted.
    const Tally *tally_of(Oid table, const relay::Change &change);

    /// Each of these counts a row. This one returns whether the row is still to be sent.
    bool take_stored(const Tally &tally, const relay::Change &change, uint64 hash, bool is_keyed);
    void take_key(const Tally &tally, const relay::Change &change, uint64 hash);
    void take_insert(const Tally &tally, const relay::Change &change, uint64 hash);
    /// Returns whether the log lacks the row.
    bool take_delete(const Tally &tally, const relay::Change &change, uint64 hash);
    /// No stored row is sent after it.
    void take_truncate(const Tally &tally, const relay::Change &change);
    bool needs_no_pieces(const Tally &tally) { return tally.is_void || count_of(tally, 0).early > 0; }

    /// In order of place.
    pg::Vector<RowCount> counts;

  private:
    RowCount &count_of(const Tally &tally, uint64 hash);
    void note(RowCount &count, const relay::Change &change);

    relay::Place start_;
    pg::Vector<Tally> tallies_;
    MemoryContext context_ = CurrentMemoryContext;
    HTAB *latest_ = nullptr;
};

} // namespace trickle::sync
