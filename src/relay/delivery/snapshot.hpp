// The rows that a stream's tables had at one moment, stored so that they can be read in pages by any session.
#pragma once

#include "relay/log/runs.hpp"
#include "relay/groups/selection.hpp"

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
};

/// Of the selected tables as they are now. It keeps no writer waiting, and returns one that is stored already if
/// nothing has changed since. The caller holds the Retain lock.
StoredSnapshot take_snapshot(const Stream &stream, const Selection &selection);

struct PlacedSnapshot {
    int64 id;
    int64 position;
};

/// The same, but of the rows exactly as the transactions before some new position have left them, with nothing of the
/// present transaction's. So it can follow a backlog, and no change has to be skipped for it.
PlacedSnapshot take_placed_snapshot(const Stream &stream, const Selection &selection);

std::optional<StoredSnapshot> find_snapshot(Oid stream, int64 id);

struct SnapshotBatch {
    /// Rows count from 1.
    int64 first_row;
    pg::Vector<Entry> rows;
};

/// The one that has this row.
std::optional<SnapshotBatch> find_snapshot_batch(const StoredSnapshot &snapshot, int64 row);

void remove_snapshots_except(Oid stream, std::span<const int64> ids);

} // namespace trickle::relay
