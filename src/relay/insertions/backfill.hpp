// Copying a table for a running group, a few pieces at a time.
#pragma once

#include "relay/insertions/insertions.hpp"
#include "relay/log/log.hpp"

namespace trickle::relay {

/// Stores the next pieces of the insertion's leaf, and notes in it how far they go. Returns whether they end the leaf.
///
/// A piece has the rows exactly as the transactions before its position have left them, so it never undoes a change,
/// and no snapshot is held between pieces. They follow the key, which only a change that the group gets can move a row
/// in.
bool copy_pieces(Insertion &insertion, const Standing &standing, const Table &table, Snapshot snapshot, LogWriter &log);

/// The same from the insertion's snapshot, for a sync's table that has no such index. These rows are as they were at
/// the snapshot's position, and the sync leaves out those that have changed since. Returns whether they end the table.
bool copy_stored_pieces(Insertion &insertion, const Standing &standing, const Table &table, LogWriter &log);

} // namespace trickle::relay
