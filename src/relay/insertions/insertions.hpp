// What the relay puts between a stream's transactions for one group: the pieces of a backfill, and dead letters that
// are replayed. Each gets a position in the relay's own transaction, so no reader can have passed it.
#pragma once

#include "relay/groups/checkpoint.hpp"

namespace trickle::relay {

/// A row of the table `insertion`. Once it is there, it is written under the group's Cursor lock.
struct Insertion {
    Oid stream;
    feed::ConsumerId group;
    int64 id;
    Oid table = InvalidOid;
    Oid leaf = InvalidOid;
    Oid index = InvalidOid;
    std::string_view last_key = "";
    int64 snapshot = 0;
    int64 copied_rows = 0;
    int64 awaited_position = 0;
};

/// For a backfill of the table, which begins again if there is one; or with none, for the dead letters that are due.
/// With a snapshot, the backfill has the rows that are stored in that. The caller holds the group's Cursor lock.
void ask_for_insertion(const Group &group, Oid table, int64 snapshot = 0);
/// Under that lock too. The pieces that are stored stay.
void cancel_insertion(const Group &group, Oid table);
/// For the tables that have been added to the stream since the last call, under that lock too.
void ask_for_backfills(const Standing &standing);
/// For a group that selects other tables than it did.
void look_for_backfills_again(const Standing &standing);
/// The tables that have yet to be copied whole.
pg::Vector<Oid> backfills_of(const Group &group);
/// With the pieces that are stored. The caller holds that lock, and shares the Retain lock.
void remove_insertions(const Group &group);
bool is_backfilling_from(const Group &group, int64 snapshot);
bool has_insertions(Oid stream, std::optional<feed::ConsumerId> group = {});

/// One round's part of them.
class Inserter {
  public:
    /// Takes the locks for those that can go on. The round's snapshot has to follow that.
    explicit Inserter(const Stream &stream);

    /// The snapshot shows this shape, and exactly the transactions that are in order. Returns whether it has given out
    /// positions.
    bool insert(Snapshot snapshot, const Shape &shape);

  private:
    Oid stream_;
    pg::Vector<Insertion> due_;
};

} // namespace trickle::relay
