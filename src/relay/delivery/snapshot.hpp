// The rows that a stream's tables had at one moment, stored so that they can be read in pages by any session.
#pragma once

#include "relay/log/runs.hpp"
#include "relay/groups/group.hpp"
#include "feed/capture/encode.hpp"

namespace trickle::relay {

/// A row of the table `snapshot`.
struct StoredSnapshot {
    Oid stream;
    int64 id;
    core::Frontier frontier;
    Shape shape;
    int64 rows = 0;
    int64 bytes = 0;
    TimestampTz taken_at = 0;
    feed::ConsumerId group = InvalidOid;

    /// Of a piece of a backfill.
    int64 position() const { return -id; }
};

/// A column that is not selected counts as not published, and is not copied.
Shape selected_part(const Shape &whole, const Selection &selection);

/// Stores rows of one of the snapshot's leaves, and counts them in it.
class RowCopier {
  public:
    RowCopier(StoredSnapshot &stored, Relation leaf);

    void add(TupleTableSlot *row);
    void finish();

  private:
    void write();

    StoredSnapshot &stored_;
    Relation leaf_;
    feed::Layout layout_;
    StringInfoData batch_;
    int header_size_;
    int64 written_;
    MemoryContext row_context_ = pg::make_context("trickle row");
};

/// Adds the batch that follows this many rows of another snapshot. Returns the number that its last row has there.
int64 copy_next_batch(int64 from, int64 after, StoredSnapshot &to);

void store_snapshot_row(const StoredSnapshot &stored);

/// Of the selected tables as they are now. It keeps no writer waiting, and returns one that is stored already if
/// nothing has changed since. The caller holds the Retain lock.
StoredSnapshot take_snapshot(const Stream &stream, const Selection &selection);

struct PlacedSnapshots {
    /// One for each selection.
    pg::Vector<int64> ids;
    int64 position;
};

/// The same, but of the rows exactly as the transactions before some new position have left them, with nothing of the
/// present transaction's. So it can follow a backlog, and no change has to be skipped for it.
PlacedSnapshots take_placed_snapshots(const Stream &stream, std::span<const Selection> selections);

std::optional<StoredSnapshot> find_snapshot(Oid stream, int64 id);
/// Of a backfill for this group.
std::optional<StoredSnapshot> find_piece(const Group &group, int64 position);

struct SnapshotBatch {
    /// Rows count from 1.
    int64 first_row;
    pg::Vector<Entry> rows;
};

/// The one that has this row.
std::optional<SnapshotBatch> find_snapshot_batch(const StoredSnapshot &snapshot, int64 row);

/// With the pieces of backfills.
pg::Vector<StoredSnapshot> snapshots_of(Oid stream);
void remove_snapshot(const StoredSnapshot &stored);

template <class IsOver>
void remove_snapshots_if(Oid stream, IsOver is_over) {
    for (const StoredSnapshot &stored : snapshots_of(stream))
        if (is_over(stored))
            remove_snapshot(stored);
}

} // namespace trickle::relay
