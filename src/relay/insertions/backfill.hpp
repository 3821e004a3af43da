// Copying a table for a running group, a few pieces at a time.
//
// A piece has the rows exactly as the transactions before its position have left them, so it never undoes a change, and
// no snapshot is held between pieces. They follow the key, which only a change that the group gets can move a row in.
#pragma once

#include "relay/insertions/insertions.hpp"
#include "relay/log/log.hpp"

namespace trickle::relay {

/// Stores the next pieces of the insertion's leaf, and notes in it how far they go. Returns whether they end the leaf.
bool copy_pieces(Insertion &insertion, const Standing &standing, const Table &table, Snapshot snapshot, LogWriter &log);

} // namespace trickle::relay
