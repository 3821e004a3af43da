// Which columns a stream has captured. One is left out if the table has groups and none of them selects it.
#pragma once

#include "relay/groups/selection.hpp"
#include "relay/streams/stream.hpp"

namespace trickle::relay {

/// Has what the groups select captured from now on. If that is more than before, writers wait until the commit.
void widen_capture(const Stream &stream);
/// The same, but the relay does it if it can, so that no writer waits for this transaction. The caller shares the
/// Retain lock, which keeps it so.
void have_capture_widened(const Stream &stream);

/// Also stops capturing what no group selects, unless one is being made or changed. It never waits for that.
void fit_capture(const Stream &stream);

/// For the relay, when it is asked to.
void capture_all_columns(const Stream &stream);

/// The leaf's numbers for the table's columns that are not published.
Bitmapset *unpublished_in(const Table &table, const Leaf &leaf);

} // namespace trickle::relay
