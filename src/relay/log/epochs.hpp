// A stream's epochs. One ends wherever a position or a transaction id may have been given out before, as after a
// failover. What is on record of it tells whether this server has all that its readers have seen.
#pragma once

#include "relay/delivery/change_ids.hpp"
#include "relay/streams/stream.hpp"

namespace trickle::relay {

/// Whether the present epoch began on another server, timeline or database.
bool has_moved(const Progress &progress);
/// The caller holds the Order lock, and stores the progress.
void begin_epoch(Progress &progress);

/// Whether every change that was delivered, from when the database had this identity on, is known to be here.
bool has_all_delivered_since(const Progress &progress, const feed::Identity &identity);

/// Whether the change is in this server's stream, or was. Then so is every one before it.
bool has_change(const Progress &progress, const ChangeName &name);
/// Of its transaction, if that is kept, and follows `after`.
std::optional<int64> position_of(const Progress &progress, const ChangeName &name, int64 after = 0);

} // namespace trickle::relay
